"""Tiny models, and rollouts that follow a script, so that a test knows every response and reward."""

import random
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from datasets import Dataset
from transformers import AutoConfig, AutoModelForCausalLM, PrinterCallback

from benchmarks.characters import character_tokenizer
from trl_zvp import ZVPConfig, ZVPTrainer

ROOT = Path(__file__).parents[1]
TOKENIZER = character_tokenizer()
EOS = TOKENIZER.eos_token_id
G = 4
RIGHT, WRONG, MIXED = [1, 1, 1, 1], [0, 0, 0, 0], [1, 0, 0, 1]
ALL_KINDS = [RIGHT, WRONG, MIXED, WRONG]
# Large initial weights make entropies differ from token to token.
TINY = {
    "vocab_size": len(TOKENIZER),
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.3,
    "pad_token_id": 0,
    "eos_token_id": EOS,
    "bos_token_id": None,
}


def tiny_model(model_type="qwen3", **changes):
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **{**TINY, **changes}))


@dataclass
class Response:
    prompt: str
    tokens: list
    trained: list
    correctness: float | None
    format: float


class Script:
    """Each prompt always gets the same responses and rewards. Keeps the prompts that it was asked for."""

    def __init__(self, correctness=ALL_KINDS, formats=None, tool_mask=False, lengths=(2, 9), cut_off=()):
        rng = random.Random(0)
        self.tool_mask, self.groups, self.generated, self.graded = tool_mask, {}, [], []
        for index, rewards in enumerate(correctness):
            prompt = f"Problem number {index} is {'very ' * (index % 3)}hard:"
            self.groups[prompt] = []
            for slot, reward in enumerate(rewards):
                tokens = [rng.randrange(3, len(TOKENIZER)) for _ in range(rng.randint(*lengths))]
                tokens += [] if (index, slot) in cut_off else [EOS]
                trained = [int(not tool_mask or t == 0 or rng.random() < 0.6) for t in range(len(tokens))]
                bonus = formats[index][slot] if formats else 0.0
                self.groups[prompt].append(Response(prompt, tokens, trained, reward, bonus))
        self.prompts = list(self.groups)
        self.size = len(correctness[0])

    def rollout(self, prompts, trainer):
        first = trainer.accelerator.process_index * len(prompts)
        slots = [(first + i) % self.size for i in range(len(prompts))]
        responses = [self.groups[prompt][slot] for prompt, slot in zip(prompts, slots, strict=True)]
        self.generated += [self.prompts.index(p) for p, slot in zip(prompts, slots, strict=True) if slot == 0]
        output = {
            "prompt_ids": TOKENIZER(prompts)["input_ids"],
            "completion_ids": [r.tokens for r in responses],
            "logprobs": None,
            "slot": slots,
        }
        return output | ({"env_mask": [r.trained for r in responses]} if self.tool_mask else {})

    def correctness(self, prompts, slot, log_extra, **_):
        self.graded += [self.prompts.index(p) for p, s in zip(prompts, slot, strict=True) if s == 0]
        log_extra("asked", prompts)
        return [self.groups[p][s].correctness for p, s in zip(prompts, slot, strict=True)]

    def format(self, prompts, slot, **_):
        return [self.groups[p][s].format for p, s in zip(prompts, slot, strict=True)]


def settings(folder, **changes):
    """One step of plain SGD on four groups, so that the weight change is the gradient."""
    return {
        "output_dir": str(folder),
        "use_cpu": True,
        "bf16": False,
        "optim": "sgd",
        "learning_rate": 0.1,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0.0,
        "max_steps": 1,
        "num_generations": G,
        "per_device_train_batch_size": 4 * G,
        "max_completion_length": 10,
        "shuffle_dataset": False,
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
    } | changes


def flags(folder, model, data, **changes):
    """`settings` for the command line."""
    values = settings(folder, model_name_or_path=model, dataset_name=data, **changes)
    return [str(part) for name, value in values.items() for part in (f"--{name}", *np.atleast_1d(value))]


def make_trainer(folder, script=None, trainer_class=ZVPTrainer, config_class=None, model=None, extra=None, **changes):
    """A trainer on a script. Without one, the model samples and `parity` grades."""
    config_class = config_class or getattr(trainer_class, "config_class", ZVPConfig)
    arguments = {"reward_funcs": parity, "train_dataset": prompts_dataset(), "processing_class": TOKENIZER}
    if script is not None:
        arguments["reward_funcs"] = script.correctness
        arguments["train_dataset"] = Dataset.from_dict({"prompt": script.prompts})
        arguments["rollout_func"] = script.rollout
    trainer = trainer_class(
        model=tiny_model() if model is None else model,
        args=config_class(**settings(folder, **changes)),
        **arguments | (extra or {}),
    )
    trainer.remove_callback(PrinterCallback)
    return trainer


def prompts_dataset(size=8):
    return Dataset.from_dict({"prompt": [f"What comes after {i}?" for i in range(size)], "row": list(range(size))})


def parity(completion_ids, row, **_):
    """Ties on half of the prompts, and depends on the sampled tokens on the others."""
    return [float([0, 1, ids[0] % 2, ids[0] % 2][r % 4]) for ids, r in zip(completion_ids, row, strict=True)]


def even_first_token(completion_ids, **_):
    return [float(ids[0] % 2 == 0) for ids in completion_ids]


def weights(model):
    parameters = [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters() if p.requires_grad]
    return torch.cat([p.detach().cpu().double().flatten() for p in parameters])


def weight_change(trainer):
    before = weights(trainer.model)
    trainer.train()
    return weights(trainer.model) - before


def relative_error(actual, expected):
    assert expected.norm() > 0
    return ((actual - expected).norm() / expected.norm()).item()


def step_logs(trainer):
    return [log for log in trainer.state.log_history if "loss" in log]
