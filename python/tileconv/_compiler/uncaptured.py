"""Puts the convolutions of code that is in no graph on our kernels, for one call on one thread."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tileconv import _torch_internals as internals
from tileconv._compiler.nodes import CONVOLUTION_NAMES, FLOAT_TYPES
from tileconv._convolution import functions
from tileconv._convolution.algorithm import algorithm as with_algorithm

_OURS = {getattr(torch, name): getattr(functions, name) for name in CONVOLUTION_NAMES}


def _is_ordinary(tensor: Tensor) -> bool:
    plain = type(tensor) in (Tensor, torch.nn.Parameter) and not tensor.is_nested
    return plain and tensor.layout == torch.strided and tensor.dtype in FLOAT_TYPES


class OurConvolutions(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **(kwargs or {}))
        return self.call(func, args, kwargs or {})

    def call(self, function: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
        return self.choose(function, arguments, keywords)(*arguments, **keywords)

    def choose(self, function: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
        # A checkpoint runs its code again after this mode has ended, and must then save the same.
        if function not in _OURS or internals.saved_tensors_are_hooked():
            return function
        tensors = [value for value in (*arguments, *keywords.values()) if isinstance(value, Tensor)]
        return _OURS[function] if all(map(_is_ordinary, tensors)) else function


@contextmanager
def our_convolutions(
    algorithm: str, mode: Callable[[], OurConvolutions] = OurConvolutions
) -> Iterator[None]:
    with nullcontext() if algorithm == "auto" else with_algorithm(algorithm), mode():
        yield
