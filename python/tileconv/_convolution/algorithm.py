"""What "auto" means on each thread."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from tileconv import _C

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


def _choose(name: str) -> None:
    _choice.name = name
    if not torch.compiler.is_dynamo_compiling():
        _C.set_thread_algorithm(name)  # For torch's own operators, under `enable`.


@contextmanager
def algorithm(name: str) -> Iterator[None]:
    """Makes "auto" mean `name` in the eager calls that this thread makes inside the block.

    "auto" picks the fastest way, "tiled" never hands over to torch, and "direct" does not use
    Winograd either. A backward pass uses its forward's choice, wherever it runs. To make a choice
    that lasts through scripting and checkpoint recomputation, pass it to `convert` or a module.

    Under `enable` it also holds for torch's own convolutions, but for a backward pass of theirs
    only if that runs inside the block.
    """
    previous = _choice.name
    _choose(checked(name))
    try:
        yield
    finally:
        _choose(previous)
