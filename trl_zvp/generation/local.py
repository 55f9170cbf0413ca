"""Sample with transformers' `generate`, in as many passes as the memory needs."""

import copy
import functools
import logging
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from accelerate.utils import is_peft_model
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedModel, StoppingCriteria, StoppingCriteriaList

from trl_zvp.generation.cache import CacheBudget, Request, free_bytes
from trl_zvp.generation.limits import Limits, Tokens
from trl_zvp.generation.live_rows import LiveRows, can_drop_rows, is_plain
from trl_zvp.patching import patched
from trl_zvp.store.loading import token_list

logger = logging.getLogger(__name__)

# These count from the start of a call of `generate`, so a response can't go on in another call.
_ONE_CALL_SETTINGS = (
    *("min_new_tokens", "min_length", "begin_suppress_tokens", "forced_bos_token_id", "forced_eos_token_id"),
    *("exponential_decay_length_penalty", "guidance_scale", "max_time", "stop_strings", "cache_implementation"),
)
_STEPS_BETWEEN_READS = 8  # looking for a stop string waits for the device


def without_adapter(model: nn.Module) -> PreTrainedModel:
    """The transformers model inside PEFT's wrapper. Its layers keep their adapters."""
    return model.get_base_model() if is_peft_model(model) else model  # type: ignore[operator]


class _Stops(StoppingCriteria):
    """Stops a row at its own limit or at a stop string, and all rows when the cache is full."""

    def __init__(self, rows: list[Request], limits: Limits, live: LiveRows, budget: CacheBudget | None) -> None:
        self._limits, self._live, self._budget = limits, live, budget
        self._rooms = torch.tensor([row.room for row in rows], device=live.stopped.device)
        self._steps = 0
        self.filled_up = False

    def __call__(self, input_ids: Tensor, scores: object, **_: object) -> Tensor:
        self._steps += 1
        rows, width = input_ids.shape
        stopped = self._live.stopped
        stopped |= self._rooms <= self._steps
        if self._limits.stop_strings and self._steps % _STEPS_BETWEEN_READS == 0:
            # A token holds a byte or more.
            recent = _STEPS_BETWEEN_READS + max(len(stop.encode()) for stop in self._limits.stop_strings)
            tails = input_ids[:, -min(recent, self._steps) :].tolist()
            stopped |= stopped.new_tensor([self._limits.has_stop(tail) for tail in tails])
        if self._budget and self._budget.is_full(rows, len(self._live.cached), width):
            self.filled_up = True
            stopped.fill_(True)
        return stopped


@dataclass
class LocalEngine:
    model: nn.Module
    drops_rows: bool  # whether repeated prompts and finished responses may be left out of the forward pass
    share: float = 1.0  # of the free memory. It is halved whenever a pass runs out all the same

    def __call__(
        self,
        prompts: Tokens,
        limits: Limits,
        config: GenerationConfig,
        generate: Callable[[Tokens, int], Tokens],
        at_once: bool = False,
        has_images: bool = False,
    ) -> Tokens:
        """A response to each prompt. `generate` is TRL's, with `config`. `at_once` allows only one call of it."""
        model = without_adapter(self.model)
        config = copy.deepcopy(config)
        config.update(**model.generation_config.to_dict(), defaults_only=True)  # as `generate` does
        rows = [Request(prompt, limits.room_after(prompt)) for prompt in prompts]
        drops_rows = self.drops_rows and not has_images and can_drop_rows(model, config)
        if at_once or has_images:
            self._run(rows, max(row.room for row in rows), limits, config, generate, drops_rows, None)
            return [row.response for row in rows]

        is_resumable = is_plain(config) and not any(getattr(config, name) for name in _ONE_CALL_SETTINGS)
        while any(row.room for row in rows):
            free = int(self.share * free_bytes(model.device)) // (config.num_beams or 1)
            budget = CacheBudget.of(model.config, model.dtype.itemsize, free, drops_rows)
            batch = budget.admit(rows, reserve_all=not is_resumable)
            steps = max(row.room for row in batch)
            if limits.context:  # a row that has ended may still run, at ever later positions
                steps = min(steps, max(limits.context - max(row.length for row in batch), 1))
            try:
                self._run(batch, steps, limits, config, generate, drops_rows, budget if is_resumable else None)
            except torch.OutOfMemoryError:
                if len(batch) == 1:
                    raise
                self.share /= 2
                logger.warning("Sampling ran out of memory, and goes on with half as much of it.")
        return [row.response for row in rows]

    def _run(
        self,
        rows: list[Request],
        steps: int,
        limits: Limits,
        config: GenerationConfig,
        generate: Callable[[Tokens, int], Tokens],
        drops_rows: bool,
        budget: CacheBudget | None,
    ) -> None:
        """One pass, which adds to the rows' responses."""
        model = without_adapter(self.model)
        live = LiveRows(len(rows), token_list(config.eos_token_id), model.device)
        stops = _Stops(rows, limits, live, budget)
        with ExitStack() as stack:
            if is_plain(config):
                watched = functools.partial(model.generate, stopping_criteria=StoppingCriteriaList([stops]))
                stack.enter_context(patched(model, generate=watched))
            if drops_rows:
                stack.enter_context(model.register_forward_pre_hook(live.narrow, with_kwargs=True))
                stack.enter_context(model.register_forward_hook(live.widen))
            additions = generate([row.prompt + row.response for row in rows], steps)
        for row, added in zip(rows, additions, strict=True):
            row.response += added[: row.room]
            was_interrupted = stops.filled_up or len(added) == steps
            row.ended = limits.has_ended(row.response) or not was_interrupted
