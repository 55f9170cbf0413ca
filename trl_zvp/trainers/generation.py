"""What happens around TRL's call of `generate`."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from accelerate.utils import is_peft_model

from trl_zvp.heads import adapters
from trl_zvp.heads.live_rows import live_rows_only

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
