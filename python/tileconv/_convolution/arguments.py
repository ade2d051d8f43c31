"""Turns the loose arguments of torch.nn.functional into the operator's lists.

TorchScript compiles this file, but for what stands under `not torch.jit.is_scripting()`.
"""

import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Union

import torch
from torch import Tensor

if TYPE_CHECKING:
    Sizes = int | Sequence[int]
    Padding = str | Sizes
else:  # TorchScript has no Sequence, and no tuple of unknown length.
    Sizes = Union[int, tuple[int], tuple[int, int], tuple[int, int, int], list[int]]  # noqa: UP007
    Padding = Union[str, Sizes]  # noqa: UP007


def integer(name: str, value: Any) -> Any:
    """`value` as an int. A symbolic one stays as it is."""
    if isinstance(value, (int, torch.SymInt)):
        return value
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} takes integers, but got {value!r}") from None


def _integers(name: str, value: Any) -> list[int]:
    listed = isinstance(value, (tuple, list))
    return [integer(name, entry) for entry in (value if listed else [value])]


def _as_list(name: str, value: Sizes) -> list[int]:
    if not torch.jit.is_scripting():
        return _integers(name, value)
    if isinstance(value, int):
        return [value]
    # Each branch is compiled for one type, so they can't be merged.
    if torch.jit.isinstance(value, tuple[int]):
        return list(value)
    if torch.jit.isinstance(value, tuple[int, int]):
        return list(value)
    if torch.jit.isinstance(value, tuple[int, int, int]):
        return list(value)
    return list(value)


def per_axis(name: str, value: Sizes, rank: int) -> list[int]:
    values = _as_list(name, value)
    if len(values) == 1:
        return values * rank
    if len(values) != rank:
        raise RuntimeError(
            f"{name} must have one entry, or one for each of the {rank} spatial axes, "
            f"but got {name}={values}"
        )
    return values


def is_same(padding: Padding) -> bool:
    if not isinstance(padding, str):
        return False
    return padding == "same"


def _at_least_zero(number: int) -> int:
    # `max` would branch, and so fix a trace or a compiled graph to one side.
    return (number + abs(number)) // 2


def same_padding(
    input: Tensor, weight: Tensor, stride: list[int], dilation: list[int]
) -> list[int]:
    """The zeros before and after each axis that give an output of ceil(input / stride)."""
    kernel = _as_list("kernel_size", weight.shape[-len(stride) :])  # Constants, even in a trace.
    return same_padding_for_kernel(input, kernel, stride, dilation)


def same_padding_for_kernel(
    input: Tensor, kernel: list[int], stride: list[int], dilation: list[int]
) -> list[int]:
    rank = len(stride)
    padding: list[int] = []
    for axis in range(rank):
        total = dilation[axis] * (kernel[axis] - 1)
        if stride[axis] > 1:
            total = _at_least_zero(total - (input.size(axis - rank) - 1) % stride[axis])
        padding += [total // 2, total - total // 2]
    return padding


def padding_list(
    padding: Padding,
    input: Tensor,
    weight: Tensor,
    stride: list[int],
    dilation: list[int],
    transposed: bool,
) -> list[int]:
    """One entry for each axis, or two for "same"."""
    if not isinstance(padding, str):
        return per_axis("padding", padding, len(stride))
    if transposed:
        raise TypeError(f"a transposed convolution's padding takes integers, but got '{padding}'")
    if padding == "valid":
        return [0] * len(stride)
    if padding != "same":
        raise RuntimeError(f"padding must be 'same', 'valid' or integers, but got '{padding}'")
    return same_padding(input, weight, stride, dilation)


def last_axis_first(pairs: list[int]) -> list[int]:
    """Pairs of padding in the order that torch.nn.functional.pad takes."""
    result: list[int] = []
    for axis in range(len(pairs) // 2):
        result = pairs[2 * axis : 2 * axis + 2] + result
    return result


def batched(input: Tensor, weight: Tensor, rank: int) -> Tensor:
    """`input` with a batch dimension, which is added if it has none."""
    if input.dim() != rank + 1 and input.dim() != rank + 2:
        raise RuntimeError(
            f"input must have {rank + 1} (unbatched) or {rank + 2} (batched) dimensions, "
            f"but got input of size {list(input.shape)}"
        )
    if weight.dim() != rank + 2:
        raise RuntimeError(
            f"weight must have {rank + 2} dimensions, but got weight of size {list(weight.shape)}"
        )
    return input if input.dim() == rank + 2 else input.unsqueeze(0)


def check_tensors(input: object, weight: object, bias: object) -> None:
    for name, value in ("input", input), ("weight", weight), ("bias", bias):
        if not isinstance(value, Tensor) and not (name == "bias" and value is None):
            raise TypeError(f"{name} must be a Tensor, but got {type(value).__name__}")
