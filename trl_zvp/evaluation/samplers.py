"""Sample responses for evaluation, with transformers or vLLM."""

import itertools
import os
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from peft import PeftConfig, PeftModel
from transformers import BitsAndBytesConfig, GenerationConfig, set_seed

from trl_zvp.errors import InputError
from trl_zvp.store.loading import keep_4_bit_layout, load_model, saved_vocabulary
from trl_zvp.store.saved_models import adapter_base


@dataclass(frozen=True)
class Sampling:
    """Temperature 0 is greedy. Nothing else shapes the samples, whatever the model's generation config says."""

    temperature: float
    top_p: float
    max_completion_length: int
    stop_ids: list[int]
    context: int | None = None

    def limit(self, prompt: list[int]) -> int:
        """The most tokens that a response to `prompt` may have."""
        return (
            min(self.max_completion_length, self.context - len(prompt)) if self.context else self.max_completion_length
        )


def stop_ids(tokenizer: Any, chat: bool) -> list[int]:
    """The tokenizer's end token and, as in training, the chat template's end of turn."""
    ids = [tokenizer.eos_token_id]
    if chat:
        turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "\N{SECTION SIGN}"}]
        ending = tokenizer.apply_chat_template(turns, tokenize=False).rpartition("\N{SECTION SIGN}")[2]
        ids += [
            t for t in tokenizer.encode(ending, add_special_tokens=False)[:1] if t in tokenizer.added_tokens_decoder
        ]
    return [token for token in ids if token is not None]


class TransformersSampler:
    """Calls `generate` on at most `batch_size` responses at a time."""

    def __init__(
        self,
        model: str,
        sampling: Sampling,
        loading: dict[str, Any],
        quantization: Any,
        tokenizer: Any,
        batch_size: int,
    ) -> None:
        if quantization:
            half = {"bnb_4bit_compute_dtype": "bfloat16" if loading["dtype"] == "auto" else loading["dtype"]}
            loading = loading | {"quantization_config": BitsAndBytesConfig.from_dict(half | quantization)}
        self._model, self._tokenizer = load_model(model, **loading).eval(), tokenizer
        keep_4_bit_layout(self._model)
        self._sampling, self._batch_size = sampling, batch_size
        own = self._model.generation_config.eos_token_id
        self._stops = {*sampling.stop_ids, *([own] if isinstance(own, int) else own or [])}
        random = {"do_sample": True, "temperature": sampling.temperature, "top_p": sampling.top_p, "top_k": 0}
        # Replaced and not passed, since `generate` fills unset values from the model's config.
        base = self._model.get_base_model() if isinstance(self._model, PeftModel) else self._model
        base.generation_config = self._model.generation_config = GenerationConfig(
            eos_token_id=sorted(self._stops),
            pad_token_id=tokenizer.pad_token_id,
            **(random if sampling.temperature > 0 else {}),
        )

    def sample(self, prompts: list[list[int]], seed: int) -> list[tuple[list[int], bool]]:
        """For each prompt, one response's tokens and whether it was cut off."""
        set_seed(seed)
        responses = []
        for limit, alike in itertools.groupby(prompts, self._sampling.limit):
            while some := list(itertools.islice(alike, self._batch_size)):
                batch = self._tokenizer.pad({"input_ids": some}, return_tensors="pt")
                output = self._model.generate(**batch.to(self._model.device), max_new_tokens=limit)
                for tokens in output[:, batch["input_ids"].size(1) :].tolist():
                    end = next((i + 1 for i, token in enumerate(tokens) if token in self._stops), None)
                    responses.append((tokens[:end], end is None))
        return responses


class VLLMSampler:
    """Leaves the batching to vLLM. An adapter must be a LoRA."""

    def __init__(
        self, model: str, sampling: Sampling, loading: dict[str, Any], quantization: Any, longest: int, memory: float
    ) -> None:
        if find_spec("vllm") is None:
            raise InputError("vLLM is not installed. Install this package with its `vllm` extra, or drop --use_vllm.")
        base = adapter_base(model, loading["revision"])
        if quantization or (base and saved_vocabulary(model, loading["revision"])):
            raise InputError(
                "For vLLM, first merge a 4-bit adapter, or one with its own embeddings, with `trl-zvp export`."
            )
        # A forked worker fails if the caller has used CUDA, and a spawned one would run an unguarded script again.
        os.environ.setdefault("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
        from vllm import LLM
        from vllm.lora.request import LoRARequest

        self._sampling, self._adapter = sampling, None
        if base:
            folder = model if Path(model).is_dir() else snapshot_download(model, revision=loading["revision"])
            config = PeftConfig.from_pretrained(folder)
            rank = max(8, config.r, *config.rank_pattern.values())
            loading = loading | {"revision": None, "enable_lora": True, "max_lora_rank": 1 << (rank - 1).bit_length()}
            self._adapter = LoRARequest("adapter", 1, folder)
        length = longest + sampling.max_completion_length
        self._llm = LLM(
            base or model,
            max_model_len=min(length, sampling.context or length),
            gpu_memory_utilization=memory,
            **loading,
        )

    def sample(self, prompts: list[list[int]], seed: int) -> list[tuple[list[int], bool]]:
        """For each prompt, one response's tokens and whether it was cut off."""
        from vllm import SamplingParams

        s = self._sampling
        shared = {"temperature": s.temperature, "top_p": s.top_p, "stop_token_ids": s.stop_ids}
        outputs = self._llm.generate(
            [{"prompt_token_ids": prompt} for prompt in prompts],
            [SamplingParams(**shared, max_tokens=s.limit(prompt), seed=seed + i) for i, prompt in enumerate(prompts)],
            lora_request=self._adapter,
            use_tqdm=False,
        )
        return [(list(o.outputs[0].token_ids), o.outputs[0].finish_reason == "length") for o in outputs]
