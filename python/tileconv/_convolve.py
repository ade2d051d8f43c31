"""The one road from the public functions and modules to the operator."""

import torch
from torch import Tensor

from tileconv import _C
from tileconv._algorithm import resolved
from tileconv._arguments import (
    Padding,
    Sizes,
    batched,
    check_tensors,
    integer,
    last_axis_first,
    padding_list,
    per_axis,
)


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
    algorithm: str,
) -> Tensor:
    """Any of the six convolutions. Pickled torch.fx graphs name it, so keep its signature."""
    if not torch.jit.is_scripting():
        algorithm = resolved(algorithm)
        if not torch.compiler.is_dynamo_compiling():
            output = _C.try_convolution(
                rank, transposed, input, weight, bias,
                stride, padding, dilation, output_padding, groups, algorithm,
            )  # fmt: skip
            if output is not None:
                return output
        check_tensors(input, weight, bias)
        groups = integer("groups", groups)

    batch = batched(input, weight, rank)
    strides = per_axis("stride", stride, rank)
    dilations = per_axis("dilation", dilation, rank)
    pads = padding_list(padding, input, weight, strides, dilations, transposed)
    extra = per_axis("output_padding", output_padding, rank)
    result: Tensor | None = None
    if not torch.jit.is_scripting():
        to_onnx = _exporting_to_onnx()
        if len(pads) > rank and (to_onnx or _traced_from_sizes(pads)):
            batch, pads = _padded_evenly(batch, pads)
        if to_onnx:  # ONNX has no use for our kernels, and its exporters know torch's operator.
            result = torch.convolution(
                batch, weight, bias, strides, pads, dilations, transposed, extra, groups
            )
    if result is None:
        result = torch.ops.tileconv.convolution(
            batch, weight, bias, strides, pads, dilations, transposed, extra, groups, algorithm
        )
    return result if input.dim() == rank + 2 else result.squeeze(0)


def _traced_from_sizes(pads: list[int]) -> bool:
    """torch.jit.trace has sizes as tensors, which it can pass to torch's operators alone."""
    return any(isinstance(amount, Tensor) for amount in pads)


def _padded_evenly(batch: Tensor, pairs: list[int]) -> tuple[Tensor, list[int]]:
    """The input, and padding with one entry for each axis, that stand for these pairs."""
    if all(type(amount) is int for amount in pairs) and pairs[::2] == pairs[1::2]:
        return batch, pairs[::2]
    return torch.nn.functional.pad(batch, last_axis_first(pairs)), [0] * (len(pairs) // 2)


def _exporting_to_onnx() -> bool:
    # The cheap questions come first, since the last one imports torch.onnx.
    capturing = torch.compiler.is_exporting() or torch.jit.is_tracing()
    return capturing and torch.onnx.is_in_onnx_export()
