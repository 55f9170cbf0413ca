"""When responses with no advantage may be left out of the update, and their old log-probabilities with them."""

from collections.abc import Callable
from importlib.metadata import version
from typing import Any

import torch
from accelerate.utils import gather_object
from packaging.version import Version
from torch import Tensor, nn
from trl import GRPOTrainer

from trl_zvp.config import MonitoredGRPOConfig
from trl_zvp.heads.micro_batches import chunks
from trl_zvp.method.rollouts import Rollouts
from trl_zvp.trainers.dropout import drops_out

Batch = dict[str, Any]
# Losses that divide by their micro-batch's number of rows. The others divide by tokens.
BY_ROWS = ("grpo", "dr_grpo", "sapo", "luspo")
_LOSSES = (*BY_ROWS, "bnpo", "dapo", "cispo", "vespo")
# The tensors of a batch of text that have an entry for each row, and what each is padded with.
PADDING = dict.fromkeys(
    ["prompt_ids", "prompt_mask", "completion_ids", "completion_mask", "tool_mask", "advantages"], 0
)
PADDING |= {f"{policy}_per_token_logps": 0 for policy in ("old", "ref", "sampling")}
PADDING |= {"importance_sampling_ratio": 0, "sampling_mask": -1}


def has_other_inputs(batch: Batch) -> bool:
    """Images, or anything else that we don't know how to cut."""
    return not batch.keys() <= {*PADDING, "num_items_in_batch", "row", "rollouts", "runs"}


def mixes_rows(args: MonitoredGRPOConfig) -> str | None:
    """Why the loss may not be a weighted sum over rows."""
    if args.loss_type not in _LOSSES:
        return f"loss_type={args.loss_type!r} is unknown to trl-zvp"
    if args.top_entropy_quantile < 1:
        return "top_entropy_quantile is taken over all rows"
    if args.entropy_coef or args.use_adaptive_entropy:
        return "the entropy bonus gives every row a gradient"
    return None


def obstacle(trainer: GRPOTrainer, row_wise: bool) -> str | None:
    """Why skipping would change the update, or `None`. It is the same on every process."""
    args = trainer.args
    if not args.skip_zero_advantages:
        return "skip_zero_advantages is off"
    if not row_wise:
        return "the advantage rule isn't marked as row-wise, or a subclass changes the batch or the loss"
    if trainer.beta != 0:
        return "the KL term gives every row a gradient"
    if trainer.aux_loss_enabled:
        return "the mixture of experts has an auxiliary loss"
    for name, module in trainer.model.named_modules():
        if name.endswith("experts") and isinstance(module, nn.ModuleList | nn.ModuleDict):
            return "an expert that gets no token would get no optimiser step"
    # Packed tokens already draw other dropout masks than GRPOTrainer's.
    if not trainer.path.packed and (args.neftune_noise_alpha is not None or drops_out(trainer.model)):
        return "dropout or NEFTune would draw other random numbers"
    return mixes_rows(args)


def needs_old_at_once(trainer: GRPOTrainer) -> bool:
    """Older TRLs work out vLLM's correction from the old log-probabilities before they return the batch."""
    corrects = trainer.use_vllm and trainer.vllm_importance_sampling_correction
    return corrects and Version(version("trl")).release < (1, 20)


def metrics(runs: list[bool], rollouts: Rollouts) -> dict[str, float]:
    """From whether each response of all processes runs."""
    skipped, lengths = ~torch.tensor(runs), rollouts.lengths.flatten()
    return {
        "skipped/frac_responses": skipped.double().mean().item(),
        "skipped/frac_tokens": int(lengths[skipped].sum()) / max(int(lengths.sum()), 1),
    }


def old_passes(lengths: list[int], runs: list[bool], size: int, processes: int) -> list[list[int]]:
    """The rows of each pass. Neighbours share a prompt. The longest go first, as sharded processes meet at each."""
    parts = chunks([row for row, wanted in enumerate(runs) if wanted], size)
    return parts if processes == 1 else sorted(parts, key=lambda part: -sum(lengths[row] for row in part))


class OldLogProbs:
    """Holds back TRL's call for the old log-probabilities, to make it later on the rows that run."""

    def __init__(self, score: Callable[..., tuple[Any, ...]], at_once: bool) -> None:
        self._score, self._at_once = score, at_once
        self._call: tuple[Any, ...] = ()

    @property
    def is_due(self) -> bool:
        return bool(self._call)

    def put_off(self, model: nn.Module, ids: Tensor, mask: Tensor, width: int, **options: Any) -> tuple[Any, ...]:
        """Takes the place of TRL's method. Given `None`, TRL leaves the key out of its batch."""
        given = {name for name, value in options.items() if value is not None}
        if any(gather_object([self._at_once or not given <= {"batch_size", "sampling_mask"}])):  # such as images
            return self._score(model, ids, mask, width, **options)
        self._call = model, ids, mask, width, options
        return None, None, None

    def take(self, runs: list[bool], processes: int) -> Tensor:
        """`(rows, tokens)`, and 0 in the rows that don't run."""
        model, ids, mask, width, options = self._call
        log_probs = torch.zeros(len(ids), width, device=ids.device)
        passes = old_passes(mask.sum(dim=1).tolist(), runs, options["batch_size"], processes)
        # Sharded weights are gathered in every pass, so a process with fewer goes on with a row that has no response.
        for part in passes + [[]] * (max(gather_object([len(passes)])) - len(passes)):
            rows = part or [0]
            visible = mask[rows]
            visible[:, -width:] *= bool(part)
            per_row = {name: value[rows] for name, value in options.items() if torch.is_tensor(value)}
            scores = self._score(model, ids[rows], visible, width, **options | per_row)[0]
            log_probs[part] = scores[: len(part)].to(log_probs)
        return log_probs
