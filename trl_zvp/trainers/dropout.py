"""Find a model's dropout, and turn it off."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch import nn
from transformers import PreTrainedModel

from trl_zvp.patching import patched


def _rates(model: PreTrainedModel) -> list[tuple[object, str]]:
    """What holds each rate above 0, and its name there. TRL finds only those of torch's own layer."""
    modules = list(model.modules())
    rates: list[tuple[object, str]] = [(each, "p") for each in modules if isinstance(each, nn.Dropout) and each.p > 0]
    for holder in [model.config.get_text_config(), *modules]:
        for name, value in vars(holder).items():
            if isinstance(value, float) and value > 0 and re.search("drop|jitter", name):
                rates.append((holder, name))
    return rates


def drops_out(model: PreTrainedModel) -> bool:
    return bool(_rates(model))


@contextmanager
def without_dropout(model: PreTrainedModel) -> Iterator[None]:
    with ExitStack() as stack:
        for holder, name in _rates(model):
            stack.enter_context(patched(holder, **{name: 0.0}))
        yield
