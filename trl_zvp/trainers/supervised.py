"""The supervised stage before RL: TRL's `SFTTrainer`, on the model that an RL trainer holds."""

import math
import tempfile
from unittest.mock import patch

from accelerate.utils import is_peft_model
from datasets import Dataset
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from trl import SFTConfig, SFTTrainer

from trl_zvp.callbacks.console import shorten_output
from trl_zvp.config import MonitoredGRPOConfig
from trl_zvp.generation.local import without_adapter
from trl_zvp.heads.packing import IGNORED
from trl_zvp.trainers import master_weights

# RL needs varied responses, so the stage stays short however many worked responses there are.
_ROWS_AN_UPDATE, _PASSES, _FEWEST_STEPS, _MOST_STEPS = 8, 3, 16, 64
_ADAPTER_RATE, _FULL_RATE, _WIDTH = 5e-4, 3e-5, 2048  # the rates for a model of that width
# The settings that describe the machine, and so hold for both stages.
_SHARED = ("seed", "use_cpu", "bf16", "fp16", "tf32", "activation_checkpointing", "disable_tqdm", "ddp_backend")


def planned_steps(args: MonitoredGRPOConfig, examples: int) -> int:
    if args.sft_steps is not None:
        return args.sft_steps
    return min(max(math.ceil(_PASSES * examples / _ROWS_AN_UPDATE), _FEWEST_STEPS), _MOST_STEPS)


def as_examples(prompts: list[list[int]], responses: list[list[int]]) -> Dataset:
    """Only a response's tokens are trained on."""
    pairs = zip(prompts, responses, strict=True)
    rows = [{"input_ids": prompt + reply, "labels": [IGNORED] * len(prompt) + reply} for prompt, reply in pairs]
    return Dataset.from_list(rows)


def train_supervised(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, examples: Dataset, args: MonitoredGRPOConfig
) -> None:
    """Train the model's own trainable weights in place. Nothing is saved."""
    steps, rate = planned_steps(args, len(examples)), args.sft_learning_rate
    if rate is None:
        rate = _ADAPTER_RATE if is_peft_model(model) else _FULL_RATE
        rate *= math.sqrt(_WIDTH / model.get_input_embeddings().weight.size(1))  # a narrow model needs more
    rows = math.ceil(_ROWS_AN_UPDATE / args.world_size)
    micro_batch = math.gcd(rows, args.per_device_train_batch_size)
    # A trainer replaces the model's forward with its own head and its own autocast, and tags the model.
    with tempfile.TemporaryDirectory() as scratch, patch.dict(vars(model)), patch.dict(vars(without_adapter(model))):
        config = SFTConfig(
            scratch,
            max_steps=steps,
            learning_rate=rate,
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=rows // micro_batch,
            optim=args.optim if "adam" in args.optim else "adamw_torch",
            max_length=None,
            dataset_kwargs={"skip_prepare_dataset": True},
            dataloader_pin_memory=False,
            logging_steps=max(steps // 4, 1),
            save_strategy="no",
            report_to=[],
            **{name: getattr(args, name) for name in _SHARED},
        )
        before = master_weights.trained_weights(model)
        trainer = SFTTrainer(model, config, train_dataset=examples, processing_class=tokenizer)
        if args.master_weights:
            master_weights.widen(model, None, before)
        shorten_output(trainer)
        trainer.train()
