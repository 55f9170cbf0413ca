"""Replace attributes of a library's objects for one call, where it has no hook."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def patched(*instances: object, **values: object) -> Iterator[None]:
    """Give each instance these attributes for the length of the block. Its other attributes may change meanwhile."""
    spaces = [vars(instance) for instance in instances]
    earlier = [{name: space[name] for name in values if name in space} for space in spaces]
    for space in spaces:
        space.update(values)
    try:
        yield
    finally:
        for space, own in zip(spaces, earlier, strict=True):
            for name in values:
                space.pop(name, None)
            space.update(own)
