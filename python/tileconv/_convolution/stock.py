"""torch's own way to make each of our calls. The tensors may be torch.fx proxies."""

import torch.nn.functional as F
from torch import Tensor

from tileconv._convolution.arguments import (
    Padding,
    Sizes,
    is_same,
    last_axis_first,
    per_axis,
    same_padding_for_kernel,
)


def pad_to_same(
    input: Tensor, weight: Tensor, stride: list[int], dilation: list[int], mode: str = "constant"
) -> Tensor:
    kernel = [weight.shape[2 + axis] for axis in range(len(stride))]
    pairs = same_padding_for_kernel(input, kernel, stride, dilation)
    return F.pad(input, last_axis_first(pairs), mode=mode)


def convolve(
    rank: int,
    transposed: bool,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Padding,
    dilation: Sizes,
    output_padding: Sizes,
    groups: int,
) -> Tensor:
    if transposed:
        function = getattr(F, f"conv_transpose{rank}d")
        return function(input, weight, bias, stride, padding, output_padding, groups, dilation)
    if is_same(padding) and max(strides := per_axis("stride", stride, rank)) > 1:
        input = pad_to_same(input, weight, strides, per_axis("dilation", dilation, rank))
        padding = 0
    return getattr(F, f"conv{rank}d")(input, weight, bias, stride, padding, dilation, groups)


def padded_evenly(batch: Tensor, pairs: list[int]) -> tuple[Tensor, list[int]]:
    """The input, and padding with one entry for each axis, that stand for these pairs."""
    if all(type(amount) is int for amount in pairs) and pairs[::2] == pairs[1::2]:
        return batch, pairs[::2]
    return F.pad(batch, last_axis_first(pairs)), [0] * (len(pairs) // 2)
