"""From a prompt to the text that the rewards read, with vLLM or without."""

import functools
import inspect
import os
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, TypeAlias

import torch
from accelerate.utils import is_peft_model
from transformers import GenerationConfig, PreTrainedTokenizerBase
from trl import GRPOTrainer
from trl.generation import vllm_generation

from trl_zvp.data.context import context_size
from trl_zvp.data.conversations import rendered_text
from trl_zvp.generation import adapters, vllm_training
from trl_zvp.generation.limits import Limits, Tokens, next_problem
from trl_zvp.generation.local import LocalEngine, without_adapter
from trl_zvp.generation.prompts import Prompt, continuing, with_one_bos
from trl_zvp.generation.reasoning import ReasoningReader
from trl_zvp.grading.extract import opens_think
from trl_zvp.heads.choice import is_partitioned, sharing_obstacle
from trl_zvp.method.rollouts import Episode
from trl_zvp.patching import patched
from trl_zvp.store.loading import token_list
from trl_zvp.task import Task

_HAS_SAMPLING_MASK = "sampling_mask" in inspect.signature(GRPOTrainer._get_per_token_logps_and_entropies).parameters
_Fields: TypeAlias = dict[str, torch.Tensor | Tokens]  # what a processor gives beside the tokens
_Images = list[list[object] | None] | None


class GenerationHooks(GRPOTrainer):
    """`GRPOTrainer` as far as responses. Whoever builds it hands it the `task`.

    Attributes:
        context: Where it is set, a response ends when the model's context is full.
        engine: Where it is set, it writes the responses in the model's place.
    """

    task: Task
    model: Any  # TRL's base class has no types
    context: int | None = None
    engine: Callable[[Tokens, Limits], Tokens] | None = None

    def __init__(self, *args: object, **kwargs: object) -> None:
        self._launch_variables = vllm_training.unset_launch_variables()
        start = functools.partial(self._start_vllm, getattr(vllm_generation, "LLM", None))
        with patched(vllm_generation, LLM=start):  # TRL has no setting for the engine's arguments
            super().__init__(*args, **kwargs)
        self.reasoning = ReasoningReader(self._tokenizer)
        self._local_engine = LocalEngine(self.model, drops_rows=not sharing_obstacle(self))
        if self.use_vllm and is_peft_model(self.model):
            weights = self.vllm_generation._iter_named_params
            merged = functools.partial(vllm_training.with_adapter_merged, self.model, weights, self._vllm_dtype())
            self.vllm_generation._iter_named_params = merged

    def sample_from(self, model: torch.nn.Module) -> None:
        """Keep the task and the sampling settings, and score another model by them."""
        self.model = self.model_wrapped = model.eval()
        self._local_engine = LocalEngine(model, drops_rows=not sharing_obstacle(self))

    @property
    def text_tokenizer(self) -> PreTrainedTokenizerBase:
        return self._tokenizer

    @property
    def end_tokens(self) -> list[int]:
        """TRL's list lacks those that `generation_kwargs` gives."""
        given = self.args.generation_kwargs or {}
        return token_list(self.eos_token_ids, given.get("eos_token_id"), given.get("stop_token_ids"))

    @property
    def stop_strings(self) -> list[str]:
        stops = self.task.stop_strings or (self.args.generation_kwargs or {}).get("stop") or []
        return [stops] if isinstance(stops, str) else list(stops)

    @property
    def model_revision(self) -> str | None:
        """Of the model, or of an adapter's base."""
        of_adapter = self.model.active_peft_config.revision if is_peft_model(self.model) else None
        return of_adapter or (self.args.model_init_kwargs or {}).get("revision")

    @property
    def is_sharded(self) -> bool:
        """Whether every process must make the same calls of the model."""
        return self.is_fsdp_enabled or is_partitioned(self)

    # vLLM

    def _start_vllm(self, start: Callable[..., object] | None, **arguments: Any) -> object:
        assert start  # TRL has checked that vLLM is installed
        arguments.pop("quantization", None)  # the weights that it is sent are dequantised
        arguments["seed"] += self.args.seed  # vLLM seeds the global generators with it
        arguments |= {"dtype": self._compute_dtype, "generation_config": "vllm"}
        return start(**arguments | {"revision": self.model_revision} | (self.args.vllm_engine_kwargs or {}))

    @property
    def _compute_dtype(self) -> torch.dtype:
        if self.args.bf16:
            return torch.bfloat16
        return torch.float16 if self.args.fp16 else self.model.dtype

    def _vllm_dtype(self) -> torch.dtype:
        """The precision in which the engine holds its weights. Only the main process talks to a server."""
        if self.vllm_mode == "server" and self.accelerator.is_main_process:
            name = self.vllm_generation.vllm_client.get_server_info()["model_config"]["dtype"]
            return getattr(torch, name.removeprefix("torch."))
        if self.vllm_mode == "colocate" and "dtype" in (self.args.vllm_engine_kwargs or {}):
            return self.vllm_generation.llm.llm_engine.model_config.dtype
        return self._compute_dtype

    def weights_changed(self) -> None:
        """Call this after loading other weights. TRL sends them to vLLM only when the number of updates changes."""
        self._last_loaded_step = -1

    def close(self) -> None:
        """Shut vLLM down, so that its memory and the model's can be freed. The trainer can't sample after this."""
        # vLLM would also destroy the group that several processes share. They end with their command anyway.
        if self.accelerator.num_processes > 1 or not (generation := getattr(self, "vllm_generation", None)):
            return
        del self.vllm_generation
        if self.vllm_mode == "server":
            generation.vllm_client.close_communicator()
            return
        vllm_training.shut_down(generation.llm)
        for name in self._launch_variables:
            os.environ.pop(name, None)

    # Prompts

    def prompt_ids(self, prompts: list[Prompt]) -> Tokens:
        """The tokens that the model goes on from."""
        return self._tokenize_prompts(prompts)[0]

    def _tokenize_prompts(self, prompts: list[Prompt]) -> tuple[Tokens, _Images, _Fields]:
        if not self.tools and all(texts := [rendered_text(prompt) or "" for prompt in prompts]):
            prompts = list(texts)  # the chat template has been applied already
        with patched(self.processing_class, apply_chat_template=continuing(self.processing_class.apply_chat_template)):
            ids, images, fields = super()._tokenize_prompts(prompts)
        return [with_one_bos(*pair, self._tokenizer) for pair in zip(ids, prompts, strict=True)], images, fields

    # Responses

    @property
    def _next_problem(self) -> str | None:
        return None if self.rollout_func or self.tools else next_problem(self.task.template)

    def _limits(self) -> Limits:
        stops = self.stop_strings
        if self._next_problem:
            stops.append(self._next_problem)
        tokens = self.max_completion_length if self.use_vllm else self.generation_config.max_new_tokens
        if tokens is None:  # `generate` would stop after 20
            context = context_size(self.model.config)
            return Limits(self._tokenizer, context or 4096, context, self.end_tokens, stops)
        return Limits(self._tokenizer, tokens, self.context, self.end_tokens, stops)

    def response_text(self, episode: Episode) -> str:
        """All that the response says, its reasoning and its calls of tools included."""
        return episode.completion if isinstance(episode.completion, str) else self.reasoning.text(episode.token_ids)

    def _generate(self, prompts: list[Prompt]) -> tuple[Any, ...]:
        prompt_ids, responses, masks, completions, *rest = super()._generate(prompts)
        if self.reasoning.is_needed and not self.tools:
            completions = list(map(self._read, prompt_ids, responses, completions))
        if self._next_problem and isinstance(prompts[0], str):
            # The end token of a response that ran on isn't the model's, so it isn't trained.
            is_own = (self._next_problem not in text for text in completions)
            masks = [[1] * (len(ids) - 1) + [int(own)] for ids, own in zip(responses, is_own, strict=True)]
            completions = [text.partition(self._next_problem)[0] for text in completions]
        return prompt_ids, responses, masks, completions, *rest

    def _read(self, prompt: list[int], response: list[int], completion: Prompt) -> Prompt:
        """The completion with its reasoning told apart, unless the tokenizer's own parser has done that."""
        if isinstance(completion, str):
            return self.reasoning.text(response)
        if completion[0].keys() - {"role", "content"}:
            return completion
        return [self.reasoning.message(response, opens_think(self.reasoning.with_special_tokens(prompt)))]

    def _generate_single_turn(
        self, prompt_ids: Tokens, images: _Images, multimodal_fields: _Fields, *args: object, **kwargs: object
    ) -> tuple[Any, ...]:
        limits = self._limits()
        trl_turn = super()._generate_single_turn
        per_token = [None, None] if _HAS_SAMPLING_MASK else [None]
        with ExitStack() as stack:
            if not self.args.use_model_generation_config:  # `generate` fills every unset value from it
                models = self.model, without_adapter(self.model)
                stack.enter_context(patched(*models, generation_config=GenerationConfig()))
            if self.engine:
                responses = self.engine(prompt_ids, limits)
            elif self.use_vllm or self.args.use_transformers_continuous_batching:
                self._enter_trl_engine(stack, limits)
                responses, *per_token = trl_turn(prompt_ids, images, multimodal_fields, *args, **kwargs)
            else:
                has_images = any(images or ()) or bool(kwargs.get("has_tool_images"))

                def generate(prompts: Tokens, steps: int) -> Tokens:
                    # For text alone, a processor adds only token types, which are all 0.
                    zeros = {name: [[0] * len(ids) for ids in prompts] for name in multimodal_fields}
                    fields = multimodal_fields if has_images else zeros
                    with patched(self.generation_config, max_new_tokens=steps):
                        return trl_turn(prompts, images, fields, *args, **kwargs)[0]

                is_wrapped = self.is_fsdp_enabled or self.is_deepspeed_enabled
                if self.args.merge_adapter_for_sampling and self.model.training and not is_wrapped:
                    stack.enter_context(adapters.merged(self.model, tf32=bool(self.args.tf32)))
                config = self.generation_config
                responses = self._local_engine(prompt_ids, limits, config, generate, self.is_sharded, has_images)
        return self._ended(limits, responses, *per_token)

    def _enter_trl_engine(self, stack: ExitStack, limits: Limits) -> None:
        if not self.use_vllm:  # TRL casts the model to half precision, and leaves it in training mode
            stack.enter_context(adapters.restoring_tensors(self.model))
            stack.callback(self.model.train, self.model.training)
        elif limits.stop_strings and self.vllm_mode == "colocate":
            options = self.vllm_generation.generation_kwargs | {"stop": limits.stop_strings}
            stack.enter_context(patched(self.vllm_generation, generation_kwargs=options))

    def _ended(
        self,
        limits: Limits,
        responses: Tokens,
        log_probs: list[list[float]] | None,
        candidates: list[Tokens] | None = None,
    ) -> tuple[Any, ...]:
        """Cut each response at its stop string. One that ran on gets an end token, so that it counts as finished."""
        for row, response in enumerate(responses):
            kept = limits.up_to_a_stop(list(response))
            ran_on = self._next_problem and self._next_problem in self._tokenizer.decode(kept)
            ending = self.eos_token_ids[:1] if ran_on else []
            responses[row] = kept + ending
            if log_probs:
                log_probs[row] = log_probs[row][: len(kept)] + [0.0 for _ in ending]
            if candidates:
                candidates[row] = candidates[row][: len(kept)] + [[token] for token in ending]
        return (responses, log_probs, candidates) if _HAS_SAMPLING_MASK else (responses, log_probs)
