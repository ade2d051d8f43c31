"""Puts our kernels behind torch's own convolutions, in the whole process."""

import threading

import torch

from tileconv import _C
from tileconv._algorithm import checked

_OPERATORS = torch.ops.aten._convolution.default, torch.ops.aten.convolution_backward.default


class Scope:
    """One call of `enable`. The latest that is still open decides; None stands for torch."""

    def __init__(self, algorithm: str | None) -> None:
        self.algorithm = algorithm

    def __enter__(self) -> None:
        with _lock:
            if self not in _open:
                _open.append(self)
                _apply_latest()

    def __exit__(self, *exception: object) -> None:
        with _lock:
            if self in _open:  # Not always the last: the blocks of two threads may overlap.
                _open.remove(self)
                _apply_latest()


_open: list[Scope] = []
_lock = threading.RLock()


def _apply_latest() -> None:
    _C.take_over(_open[-1].algorithm if _open else None)
    for operator in _OPERATORS:
        # torch's Python dispatcher remembers whether an operator has a CPU kernel.
        operator._dispatch_cache.clear()


def enable(algorithm: str = "auto") -> Scope:
    """Runs torch's own CPU convolutions on our kernels, on every thread, until `disable`.

    Models, graphs and exported files stay stock. In a `with` statement, it lasts for the block.
    Calls nest: when one ends, the one before it holds again.
    """
    scope = Scope(checked(algorithm))
    scope.__enter__()
    return scope


def disable() -> None:
    """Ends the latest `enable` that still holds. With none, it does nothing."""
    with _lock:
        if _open:
            _open[-1].__exit__()
