"""Write an evaluation's responses with vLLM. TRL's own code does all that comes before and after."""

import os
import random
from importlib.util import find_spec

from packaging.version import Version
from peft import PeftConfig

from trl_zvp.errors import InputError
from trl_zvp.generation.limits import Limits, Tokens
from trl_zvp.generation.vllm_training import shut_down
from trl_zvp.store.loading import SavedModel
from trl_zvp.store.sampling import Sampling


class VLLMEngine:
    """Applies a LoRA adapter as it is. TRL's own use of vLLM would load the model twice, and merge the adapter."""

    def __init__(self, model: SavedModel, sampling: Sampling, loading: dict[str, object]) -> None:
        """`loading` has the engine's own arguments."""
        if find_spec("vllm") is None:
            raise InputError("vLLM is not installed. Install this package with its `vllm` extra, or drop --use_vllm.")
        config = model.base and PeftConfig.from_pretrained(model.adapter_folder)
        if "quantization_config" in loading or (config and (config.peft_type != "LORA" or model.saved_vocabulary())):
            raise InputError("vLLM takes only a plain LoRA adapter on unquantised weights. Use `trl-zvp export` first.")
        if config and model.fits_only_the_text_model:
            raise InputError(
                f"vLLM would ignore the adapter {model.name}. Use `trl-zvp export` first, or drop --use_vllm."
            )
        if config and model.setup.get("fingerprint"):
            model.load(dtype="auto", device_map="cpu")  # only to check that this is the base that it trained on
        # A forked worker fails if the caller has used CUDA, and a spawned one would run an unguarded script again.
        os.environ.setdefault("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
        from vllm import LLM, __version__
        from vllm.lora.request import LoRARequest

        if config and (config.rank_pattern or config.alpha_pattern) and Version(__version__) < Version("0.32"):
            raise InputError(
                f"vLLM {__version__} would ignore the adapter's rank_pattern and alpha_pattern. Upgrade it."
            )
        self._adapter = None
        self._options = {name: getattr(sampling, name) for name in ("temperature", "top_p", "top_k")}
        self._options |= {"min_p": sampling.min_p or 0.0, "repetition_penalty": sampling.repetition_penalty}
        self._options |= sampling.generation_kwargs or {}
        weights = model.base or model
        loading = loading | {"revision": weights.revision, "trust_remote_code": model.trust_remote_code}
        if config:
            rank = max(8, config.r, *config.rank_pattern.values())
            loading |= {"enable_lora": True, "max_lora_rank": 1 << (rank - 1).bit_length()}
            self._adapter = LoRARequest("adapter", 1, model.adapter_folder)
        self._llm = LLM(weights.name, **loading)

    def close(self) -> None:
        shut_down(self._llm)

    def __call__(self, prompts: Tokens, limits: Limits) -> Tokens:
        from vllm import SamplingParams

        own = ({"max_tokens": limits.room_after(ids), "seed": random.getrandbits(31)} for ids in prompts)
        shared = self._options | {"stop_token_ids": limits.end_tokens, "stop": limits.stop_strings}
        outputs = self._llm.generate(
            [{"prompt_token_ids": ids} for ids in prompts],
            [SamplingParams(**shared | each) for each in own],
            lora_request=self._adapter,
            use_tqdm=False,
        )
        return [list(output.outputs[0].token_ids) for output in outputs]
