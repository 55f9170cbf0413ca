"""Replace attributes of one of TRL's objects for one call, where TRL has no hook."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def patched(instance: object, **values: object) -> Iterator[None]:
    """Give the instance these attributes for the length of one call of TRL's, which offers no other way in."""
    own = {name: vars(instance)[name] for name in values if name in vars(instance)}
    vars(instance).update(values)
    try:
        yield
    finally:
        for name in values:
            delattr(instance, name)
        vars(instance).update(own)
