"""Send TRL's scoring calls down a path: packed or padded, and through one of our heads or TRL's."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from transformers import PretrainedConfig, PreTrainedModel
from transformers.utils import ModelOutput
from trl.trainer.utils import FusedCausalLMOutput

from trl_zvp.heads.layers import hold_packed
from trl_zvp.heads.packing import IGNORED, pack
from trl_zvp.heads.table import Head

_PACKABLE_INPUTS = {"input_ids", "attention_mask", "support_ids"}
Scorer = Callable[..., FusedCausalLMOutput]


@dataclass(frozen=True)
class ScoringPath:
    """How tokens are scored. A `head` of `None` is TRL's. `compiled` is for a model under `torch.compile`."""

    head: Head | None
    packed: bool
    temperature: float
    compiled: bool = False

    def bind(self, model: torch.nn.Module, with_entropy: bool = True) -> Scorer:
        """`model`, for TRL to call. The path travels through every wrapper to the forward of `route_forward`."""
        return functools.partial(model, scoring=functools.partial(self._score, with_entropy))

    def _score(
        self, with_entropy: bool, model: PreTrainedModel, trl_head: Scorer, labels: Tensor, **inputs: Tensor
    ) -> FusedCausalLMOutput:
        """Outputs are `(B, S - 1)`, and 0 where the next token has no label."""
        laid_out = self._lay_out(labels, inputs)
        if laid_out is None:
            return trl_head(labels=labels, **inputs)
        given, targets, places = laid_out
        if held := self.compiled and "packed_rows" in given:
            hold_packed(model, True)
        try:
            if self.head is None:
                output = trl_head(shift_labels=targets, **given)
            else:
                output = model.base_model(**given | {"use_cache": False})
        finally:
            if held:
                hold_packed(model, False)
        return self._read_off(model, output, labels, targets, places, with_entropy)

    # The sizes in these two depend on the values of the batch, so each batch would be compiled anew.

    @torch.compiler.disable
    def _lay_out(self, labels: Tensor, inputs: dict[str, Tensor]) -> tuple[dict[str, Any], Tensor, Tensor] | None:
        """The backbone's inputs, and each position's target and place in the flattened batch. `None` is TRL's way."""
        given: dict[str, Any] = {name: value for name, value in inputs.items() if value is not None}
        packed = None
        if self.packed and given.keys() <= _PACKABLE_INPUTS:
            # Each number of buckets would be a graph of its own.
            packed = pack(given["input_ids"], given["attention_mask"], labels, one_bucket=self.compiled)
        if packed is None and self.head is None:
            return None

        targets = labels.roll(-1, dims=1)
        targets[:, -1] = IGNORED
        if packed is None:
            return given, targets, torch.arange(labels.numel(), device=labels.device).view_as(labels)
        places = packed.source[None]
        if "support_ids" in given:
            given["support_ids"] = given["support_ids"].roll(-1, dims=1).flatten(0, 1)[places]
        given |= packed.inputs(given["input_ids"])
        return given, targets.take(places).masked_fill(~packed.predicts, IGNORED), places

    @torch.compiler.disable
    def _read_off(
        self, model: PreTrainedModel, output: Any, labels: Tensor, targets: Tensor, places: Tensor, with_entropy: bool
    ) -> FusedCausalLMOutput:
        """From the output of TRL's head, or of the backbone if the head is ours, to the layout of `labels`."""
        scored = (targets != IGNORED).nonzero(as_tuple=True)
        if self.head is None:
            values = [None if x is None else x.to(labels.device)[scored] for x in (output.log_probs, output.entropy)]
        else:
            hidden = output.last_hidden_state.to(labels.device)[scored]
            # Only now: FSDP2 gathers the head with the final norm, and reduces the gradient of that copy alone.
            weight = model.get_output_embeddings().weight
            if isinstance(weight, DTensor):
                weight = weight.full_tensor()
            where = weight.device
            temperature = self.temperature / _logit_scale(model.config.get_text_config())
            values = [*self.head(hidden.to(where), weight, targets[scored].to(where), temperature, with_entropy)]

        def spread(x: Tensor) -> Tensor:
            x = x.to(labels.device)
            return x.new_zeros(labels.numel()).index_put((places[scored],), x).view_as(labels)[:, :-1]

        log_probs, entropy = (None if x is None else spread(x) for x in values)
        return FusedCausalLMOutput(log_probs=log_probs, entropy=entropy)


def _logit_scale(config: PretrainedConfig) -> float:
    """Each family has its own name for it. The check at the start finds one that means something else by the name."""
    for name in ("logit_scale", "output_multiplier", "lm_head_multiplier"):
        if scale := getattr(config, name, None):
            return scale
    return 1 / (getattr(config, "logits_scaling", None) or 1)


def route_forward(model: PreTrainedModel) -> None:
    """Let this instance's forward take the calls of `ScoringPath.bind`, so that DDP's and FSDP's hooks run."""
    trl_forward = model.forward

    @functools.wraps(type(model).forward)  # `generate` checks its arguments against the signature
    def forward(self: PreTrainedModel, *args: object, scoring: Scorer | None = None, **kwargs: object) -> ModelOutput:
        if kwargs.pop("fused_lm_head", False):
            trl_head = functools.partial(trl_forward.__func__, self, *args, fused_lm_head=True)
            return trl_head(**kwargs) if scoring is None else scoring(self, trl_head, **kwargs)
        # TRL's forward stays bound to the model that it patched: a deep copy would run the original's weights.
        return trl_forward(*args, **kwargs) if self is model else type(self).forward(self, *args, **kwargs)

    model.forward = MethodType(forward, model)
