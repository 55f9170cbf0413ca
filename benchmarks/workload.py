"""The ordinary workload: several prompts a step, gradient accumulation, and responses of uneven length."""

import functools
import random
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback, Qwen3Config
from transformers.utils.logging import disable_progress_bar

from benchmarks.characters import character_tokenizer
from trl_zvp import load_problems
from trl_zvp.precision import emulates_bf16

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
QWEN3_1_7B = {
    "vocab_size": 151_936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "tie_word_embeddings": True,
}
TINY_QWEN3 = QWEN3_1_7B | {"vocab_size": 1024, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
TINY_QWEN3 |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
GROUP = 8


@dataclass(frozen=True)
class Work:
    """SmolLM2 on GSM8K in float32, or with a `shape`, random weights in half precision on prompts of 128 tokens."""

    device: str
    median: int  # tokens in a response
    shape: dict[str, Any] | None = None
    data: str | None = None
    lora: bool = True
    sampled: bool = False  # whether the model writes the responses, or `rollout_func` hands them in
    prompts: int = 4  # in an update
    updates: int = 1  # on a rollout batch

    def lengths(self, step: int) -> list[int]:
        """Quantiles of a log-normal, the longest of 32 four times the median. The first batch only warms up."""
        size = self.updates * self.prompts * GROUP
        spread = [
            NormalDist().inv_cdf((i % 32 + 0.5) / min(size, 32)) / NormalDist().inv_cdf(63 / 64) for i in range(size)
        ]
        lengths = [max(round(self.median * 4**z), 1) for z in spread]
        random.Random(step).shuffle(lengths)
        if step:
            return lengths
        return [length // 8 + 1 for length in lengths] if self.device == "cuda" else [2] * size


def make_trainer(work: Work, trainer_class: Any, config_class: Any, folder: str, **settings: Any) -> Any:
    """A trainer for two rollout batches, in which every response has its length from `work`."""
    disable_progress_bar()
    torch.manual_seed(0)
    micro_batch = settings.setdefault("per_device_train_batch_size", GROUP)
    args = config_class(
        folder,
        use_cpu=work.device == "cpu",
        bf16=work.shape is not None and not emulates_bf16(),
        fp16=work.shape is not None and emulates_bf16(),
        max_steps=2 * work.updates,
        generation_batch_size=work.updates * work.prompts * GROUP,
        num_generations=GROUP,
        gradient_accumulation_steps=work.prompts * GROUP // micro_batch,
        max_completion_length=max(work.lengths(1)),
        shuffle_dataset=False,
        dataloader_pin_memory=False,
        save_strategy="no",
        disable_tqdm=True,
        **settings,
    )
    model, tokenizer, data = _load(work)

    def rollout(prompts: list[Any], trainer: Any) -> dict[str, Any]:
        lengths = work.lengths(trainer.state.global_step)
        responses = [[*torch.randint(3, len(tokenizer), (n - 1,)).tolist(), tokenizer.eos_token_id] for n in lengths]
        return {"prompt_ids": trainer._tokenize_prompts(prompts)[0], "completion_ids": responses, "logprobs": None}

    def end_on_time(start: int, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        due = torch.tensor(work.lengths(trainer.state.global_step), device=ids.device) == ids.size(1) - start + 1
        scores[:, tokenizer.eos_token_id] = torch.where(due, 1e4, -1e4)
        return scores

    def generate(**inputs: Any) -> Any:
        processor = functools.partial(end_on_time, inputs["input_ids"].size(1))
        return type(model).generate(model, **inputs, logits_processor=[processor])

    def is_right(completions: list[Any], **_: Any) -> list[float]:
        """Every second group is mixed, and the others are all wrong."""
        return [float(i % (2 * GROUP) < 3) for i in range(len(completions))]

    model.generate = generate
    trainer = trainer_class(
        model,
        is_right,
        args,
        data,
        processing_class=tokenizer,
        peft_config=LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM") if work.lora else None,
        rollout_func=None if work.sampled else rollout,
    )
    trainer.remove_callback(PrinterCallback)
    return trainer


def _load(work: Work) -> tuple[Any, Any, Dataset]:
    prompts_a_batch = work.updates * work.prompts
    size = 2 * prompts_a_batch
    if work.shape is None:
        data = load_problems(work.data or "openai/gsm8k", config_name=None if work.data else "main")
        model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32).to(work.device)
        brief = [[{"role": "system", "content": ""}, {"role": "user", "content": "?"}]] * prompts_a_batch  # for step 0
        prompts = Dataset.from_dict({"prompt": brief + data["prompt"][prompts_a_batch:size]})
        return model, AutoTokenizer.from_pretrained(SMOLLM2, padding_side="left"), prompts
    tokenizer = character_tokenizer()
    with torch.device(work.device):
        half = torch.float16 if emulates_bf16() else torch.bfloat16
        model = AutoModelForCausalLM.from_config(Qwen3Config(**work.shape), dtype=half if work.lora else torch.float32)
    return model, tokenizer, Dataset.from_dict({"prompt": [f"{row:04}" * 32 for row in range(size)]})
