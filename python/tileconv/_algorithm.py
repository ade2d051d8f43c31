"""What "auto" means on each thread."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

_NAMES = ("auto", "tiled", "direct")


class _Choice(threading.local):
    def __init__(self) -> None:
        self.name = "auto"


_choice = _Choice()


def checked(name: str) -> str:
    if name not in _NAMES:
        raise ValueError(f"algorithm must be one of {_NAMES}, but got {name!r}")
    return name


def resolved(name: str) -> str:
    return _choice.name if name == "auto" else name


@contextmanager
def algorithm(name: str) -> Iterator[None]:
    """Makes "auto" mean `name` in the eager calls that this thread makes inside the block.

    "auto" picks the fastest way, "tiled" never hands over to torch, and "direct" does not use
    Winograd either. A backward pass uses its forward's choice, wherever it runs. To make a choice
    that lasts through scripting and checkpoint recomputation, pass it to `convert` or a module.
    """
    previous, _choice.name = _choice.name, checked(name)
    try:
        yield
    finally:
        _choice.name = previous
