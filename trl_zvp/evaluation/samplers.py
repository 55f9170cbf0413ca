"""The engines that write an evaluation's responses. TRL's own code does all that comes before and after."""

import bisect
import itertools
import os
import random
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from peft import PeftConfig

from trl_zvp.errors import InputError
from trl_zvp.store.loading import saved_vocabulary
from trl_zvp.store.sampling import Sampling
from trl_zvp.store.saved_models import adapter_base
from trl_zvp.trainers.generation import Tokens


@dataclass(frozen=True)
class Limits:
    """Where a response ends."""

    tokens: int
    context: int | None
    end_tokens: list[int]
    stop_strings: list[str] | None

    def room_after(self, prompt: list[int]) -> int:
        return max(min(self.tokens, self.context - len(prompt)), 1) if self.context else self.tokens


@dataclass(frozen=True)
class InBatches:
    """TRL's generation with transformers, on at most `batch_size` responses at a time."""

    limits: Limits
    batch_size: int
    tokenizer: Any

    def __call__(self, prompts: Tokens, generate: Any) -> Tokens:
        responses = []
        for room, alike in itertools.groupby(prompts, self.limits.room_after):
            while some := list(itertools.islice(alike, self.batch_size)):
                responses += generate(some, room)
        return [self._up_to_a_stop(ids) for ids in responses] if self.limits.stop_strings else responses

    def _up_to_a_stop(self, ids: list[int]) -> list[int]:
        """TRL gives stop strings to vLLM only."""

        def has_stopped(length: int) -> bool:
            return any(map(self.tokenizer.decode(ids[:length]).__contains__, self.limits.stop_strings or ()))

        return ids[: bisect.bisect(range(len(ids)), False, key=has_stopped)]


class VLLMEngine:
    """Applies a LoRA adapter as it is. TRL's own use of vLLM would load the model twice, and merge the adapter."""

    def __init__(
        self, model: str, sampling: Sampling, limits: Limits, loading: dict[str, Any], longest: int, memory: float
    ) -> None:
        if find_spec("vllm") is None:
            raise InputError("vLLM is not installed. Install this package with its `vllm` extra, or drop --use_vllm.")
        base = adapter_base(model, loading["revision"])
        if "quantization_config" in loading or (base and saved_vocabulary(model, loading["revision"])):
            raise InputError(
                "For vLLM, first merge a 4-bit adapter, or one with its own embeddings, with `trl-zvp export`."
            )
        # A forked worker fails if the caller has used CUDA, and a spawned one would run an unguarded script again.
        os.environ.setdefault("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
        from vllm import LLM
        from vllm.lora.request import LoRARequest

        self._limits, self._adapter = limits, None
        self._options = {name: getattr(sampling, name) for name in ("temperature", "top_p", "top_k")}
        self._options |= {"min_p": sampling.min_p or 0.0, "repetition_penalty": sampling.repetition_penalty}
        self._options |= sampling.generation_kwargs or {}
        self._options |= {"stop_token_ids": limits.end_tokens, "stop": limits.stop_strings}
        if base:
            folder = model if Path(model).is_dir() else snapshot_download(model, revision=loading["revision"])
            config = PeftConfig.from_pretrained(folder)
            rank = max(8, config.r, *config.rank_pattern.values())
            loading = loading | {"revision": None, "enable_lora": True, "max_lora_rank": 1 << (rank - 1).bit_length()}
            self._adapter = LoRARequest("adapter", 1, folder)
        length = min(longest, limits.context or longest)
        self._llm = LLM(base or model, max_model_len=length, gpu_memory_utilization=memory, **loading)

    def __call__(self, prompts: Tokens, _generate: Any) -> Tokens:
        from vllm import SamplingParams

        own = ({"max_tokens": self._limits.room_after(ids), "seed": random.getrandbits(31)} for ids in prompts)
        outputs = self._llm.generate(
            [{"prompt_token_ids": ids} for ids in prompts],
            [SamplingParams(**self._options | each) for each in own],
            lora_request=self._adapter,
            use_tqdm=False,
        )
        return [list(output.outputs[0].token_ids) for output in outputs]
