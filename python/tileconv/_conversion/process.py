"""Puts our kernels behind torch's own convolutions, in the whole process."""

import threading

from tileconv import _C
from tileconv import _torch_internals as internals
from tileconv._convolution.algorithm import checked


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
    if not internals.ENABLE.complaint:  # Or else there was nothing for Scope(None) to suspend.
        _C.take_over(_open[-1].algorithm if _open else None)
        internals.forget_convolution_kernels()


def enable(algorithm: str = "auto") -> Scope:
    """Runs torch's own CPU convolutions on our kernels, on every thread, until `disable`.

    Models, graphs and exported files stay stock. In a `with` statement, it lasts for the block.
    Calls nest: when one ends, the one before it holds again.
    """
    internals.ENABLE.require()
    scope = Scope(checked(algorithm))
    scope.__enter__()
    return scope


def disable() -> None:
    """Ends the latest `enable` that still holds. With none, it does nothing."""
    with _lock:
        if _open:
            _open[-1].__exit__()
