"""Find a model's dropout, and turn it off."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn
from transformers import PreTrainedModel


def _rates(model: PreTrainedModel) -> list[tuple[object, str, float]]:
    """Each rate above 0, with what holds it and its name there. TRL finds only those of torch's own layer."""
    modules = list(model.modules())
    rates: list[tuple[object, str, float]] = [(m, "p", m.p) for m in modules if isinstance(m, nn.Dropout) and m.p > 0]
    for holder in [model.config.get_text_config(), *modules]:
        for name, value in vars(holder).items():
            if isinstance(value, float) and value > 0 and re.search("drop|jitter", name):
                rates.append((holder, name, value))
    return rates


def drops_out(model: PreTrainedModel) -> bool:
    return bool(_rates(model))


@contextmanager
def without_dropout(model: PreTrainedModel) -> Iterator[None]:
    rates = _rates(model)
    for holder, name, _ in rates:
        setattr(holder, name, 0.0)
    try:
        yield
    finally:
        for holder, name, rate in rates:
            setattr(holder, name, rate)
