"""What happens around TRL's call of `generate`."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from accelerate.utils import is_peft_model

from trl_zvp.errors import ZVPWarning
from trl_zvp.generation import adapters
from trl_zvp.generation.live_rows import live_rows_only

Tokens = list[list[int]]
# Gives a response for each prompt. It may call its second argument, TRL's generation, with prompts and a length limit.
Engine = Callable[[Tokens, Callable[[Tokens, int], Tokens]], Tokens]


def without_adapter(model: Any) -> Any:
    """The transformers model inside PEFT's wrapper. Its layers keep their adapters."""
    return model.get_base_model() if is_peft_model(model) else model


@dataclass(frozen=True)
class Generation:
    model: Any
    drops_rows: bool = False  # whether repeated prompts and finished responses may be left out
    merges: bool = False  # whether training samples with the adapter merged in
    engine: Engine | None = None

    @contextmanager
    def savings(self, config: Any, training: bool, has_images: bool) -> Iterator[None]:
        with ExitStack() as stack:
            if self.merges and training:
                stack.enter_context(adapters.merged(self.model))
            if self.drops_rows and not has_images:
                stack.enter_context(live_rows_only(without_adapter(self.model), config))
            yield


def merging_is_lossless(model: Any, args: Any) -> bool:
    """The change that RL makes to a weight is about as small as half precision's rounding of it."""
    if is_peft_model(model) and (args.tf32 or any(weight.dtype.itemsize == 2 for weight in model.parameters())):
        warnings.warn(
            "merge_adapter_for_sampling is ignored: rounding the merged weights to half precision would hide much of "
            "the adapter from the sampler. It applies only to float32 weights, without tf32.",
            ZVPWarning,
            stacklevel=4,
        )
        return False
    return True
