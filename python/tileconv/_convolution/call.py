"""The one road from the public functions and modules to the operator."""

import torch
from torch import Tensor

from tileconv import _C
from tileconv._convolution import stock
from tileconv._convolution.algorithm import resolved
from tileconv._convolution.arguments import (
    Padding,
    Sizes,
    batched,
    check_tensors,
    integer,
    padding_list,
    per_axis,
)
from tileconv._torch_internals import PER_SAMPLE

# Found at import, since Dynamo couldn't follow the search.
_PER_SAMPLE_TYPES = (PER_SAMPLE.weight,) if PER_SAMPLE.check() else ()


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
        if isinstance(weight, _PER_SAMPLE_TYPES) or isinstance(bias, _PER_SAMPLE_TYPES):
            _check_hand_over(algorithm)
            return stock.convolve(
                rank, transposed, input, weight, bias,
                stride, padding, dilation, output_padding, groups,
            )  # fmt: skip

    batch = batched(input, weight, rank)
    strides = per_axis("stride", stride, rank)
    dilations = per_axis("dilation", dilation, rank)
    pads = padding_list(padding, input, weight, strides, dilations, transposed)
    extra = per_axis("output_padding", output_padding, rank)
    result: Tensor | None = None
    if not torch.jit.is_scripting():
        to_onnx = _exporting_to_onnx()
        if len(pads) > rank and (to_onnx or _traced_from_sizes(pads)):
            batch, pads = stock.padded_evenly(batch, pads)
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


def _check_hand_over(algorithm: str) -> None:
    if algorithm != "auto":
        raise NotImplementedError(
            f"call_for_per_sample_grads knows torch's functions alone, and algorithm={algorithm!r} "
            f"does not hand over. Call tileconv.revert(model) and tileconv.enable({algorithm!r})"
        )


def _exporting_to_onnx() -> bool:
    # The cheap questions come first, since the last one imports torch.onnx.
    capturing = torch.compiler.is_exporting() or torch.jit.is_tracing()
    return capturing and torch.onnx.is_in_onnx_export()
