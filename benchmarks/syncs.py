"""Count on a CPU the calls that would make the host wait for a GPU, in a real trainer with a tiny model."""

import io
import tempfile
from collections.abc import Callable
from contextlib import redirect_stderr
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM, PrinterCallback

from benchmarks.characters import character_tokenizer
from benchmarks.flops import Setup, Shape
from trl_zvp.heads.micro_batches import ResponseSize

TINY = Shape(layers=1, hidden=16, intermediate=32, heads=2, key_heads=1, head_size=8, vocabulary=128, tied=False)
_READS = {"item", "tolist", "numpy", "nonzero", "equal", "unique", "__bool__", "__int__", "__float__", "__index__"}


class Syncs(TorchFunctionMode):
    """Counts reads of a device tensor's values, boolean indexing, and copies to the host.

    All tensors are really on the CPU. One stands for the host's if it was made without a device, or by `.cpu()` or
    `.to("cpu")`, or from such tensors alone. A `torch.device` stands for the GPU.
    """

    count = 0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = function(*args, **kwargs or {}), function.__name__
        given = tree_leaves((args, kwargs))
        on_device = [x for x in given if torch.is_tensor(x) and not hasattr(x, "on_host")]
        leaves = name == "cpu" or (name == "to" and any(isinstance(x, str) and x == "cpu" for x in given))
        masks = name in ("__getitem__", "__setitem__") and any(
            x.dtype == torch.bool for x in tree_leaves(args[1]) if torch.is_tensor(x) and not hasattr(x, "on_host")
        )
        self.count += bool(on_device) and (leaves or masks or name in _READS)
        if name in ("to", "cpu") and result is args[0]:
            result = result.view_as(result)  # a copy to another device is another tensor
        if leaves or not (on_device or any(isinstance(x, torch.device) for x in given)):
            for x in filter(torch.is_tensor, tree_leaves(result)):
                x.on_host = True
        return result


def tiny_trainer(setup: Setup, rows: list[ResponseSize], trainer_class: Any, config_class: Any, **settings: Any) -> Any:
    """Trains on one rollout batch of these lengths, in which the groups that don't run are all wrong."""
    tokenizer, config = character_tokenizer(), setup.shape.config()
    config.eos_token_id = tokenizer.eos_token_id
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config)

    def rollout(prompts: list[Any], trainer: Any) -> dict[str, Any]:
        return {
            "prompt_ids": [[3 + row.group % 90] * row.prompt for row in rows],
            "completion_ids": [[3] * (row.response - 1) + [tokenizer.eos_token_id] for row in rows],
            "logprobs": None,
        }

    def is_right(**_: Any) -> list[float]:
        return [float(row.runs and row.place % 2) for row in rows]

    with tempfile.TemporaryDirectory() as folder:
        args = config_class(
            folder,
            use_cpu=True,
            bf16=False,
            optim="sgd",  # on a CPU, Adam reads its step count once for each weight
            num_generations=setup.group,
            per_device_train_batch_size=setup.size,
            gradient_accumulation_steps=setup.per_update // setup.size,
            generation_batch_size=setup.per_rollout,
            max_steps=setup.per_rollout // setup.per_update,
            max_completion_length=setup.limit,
            save_strategy="no",
            disable_tqdm=True,
            dataloader_pin_memory=False,
            **settings,
        )
        data = Dataset.from_dict({"prompt": ["?"] * (len(rows) // setup.group)})
        lora = LoraConfig(r=setup.lora_rank, target_modules="all-linear") if setup.lora_rank else None
        trainer = trainer_class(
            model, is_right, args, data, processing_class=tokenizer, peft_config=lora, rollout_func=rollout
        )
    trainer.remove_callback(PrinterCallback)
    trainer.write_run_record = trainer.save_state = lambda: None
    return trainer


def syncs_in(trainer: Any, method: str, run: Callable[[], Any]) -> int:
    """Those within the trainer's calls of one method, while `run` runs."""
    counter, inner = Syncs(), getattr(trainer, method)

    def counted(*args: Any, **kwargs: Any) -> Any:
        with counter:
            return inner(*args, **kwargs)

    setattr(trainer, method, counted)
    with tempfile.TemporaryDirectory() as trainer.args.output_dir, redirect_stderr(io.StringIO()):
        run()
    setattr(trainer, method, inner)
    return counter.count


def per_decoding_step(trainer: Any) -> float:
    """From two samplings in which no response can end, one 8 tokens longer than the other."""
    trainer.rollout_func, counts = None, []
    for length in (2, 10):
        trainer.generation_config.max_new_tokens = length
        trainer.generation_config.suppress_tokens = [trainer.processing_class.eos_token_id]
        counts.append(syncs_in(trainer, "_generate_single_turn", lambda: trainer._generate(["?"] * 2)))
    return (counts[1] - counts[0]) / 8
