"""The planner's choices, in words."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec

import torch
from torch import Tensor

from tileconv import _C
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

PASSES = ("forward", "input_gradient", "weight_gradient")

Arguments = ParamSpec("Arguments")


def _as_autocast_would(tensor: Tensor) -> Tensor:
    device = tensor.device.type
    eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
    if eligible and torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
        return torch.empty_like(tensor, dtype=torch.get_autocast_dtype(device))
    return tensor


def _in_words(plan: Any) -> str:
    if isinstance(plan, str):
        return f"handed over to torch: {plan}"
    return (
        f"{plan.family}: {plan.reason}\n    tiles: {plan.tiles}\n    tasks: {plan.tasks}; scratch: "
        f"{plan.thread_bytes / 1024:.0f} KiB a thread and {plan.shared_bytes / 1024:.0f} KiB shared"
    )


def _pointing_to_report(function: Callable[Arguments, str]) -> Callable[Arguments, str]:
    """It looks first, since Python would refuse `explain(model)` for its missing weight."""

    @functools.wraps(function)
    def checked(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> str:
        first = arguments[0] if arguments else keywords.get("input", keywords.get("model"))
        if isinstance(first, torch.nn.Module):
            raise TypeError(
                f"explain takes the tensors of one convolution, but got a {type(first).__name__}. "
                "For a model, call tileconv.report(model, *inputs)"
            )
        return function(*arguments, **keywords)

    return checked


@_pointing_to_report
def explain(
    input: Tensor,
    weight: Tensor,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    transposed: bool = False,
    output_padding: Sizes = 0,
) -> str:
    """Says how each pass of this convolution would run here, and why. Runs nothing.

    It heeds `tileconv.algorithm` and autocast. The text is for people, and its form may change.
    """
    check_tensors(input, weight, None)
    rank = min(max(weight.dim() - 2, 1), 3)
    input, weight = _as_autocast_would(batched(input, weight, rank)), _as_autocast_would(weight)
    strides, dilations = per_axis("stride", stride, rank), per_axis("dilation", dilation, rank)
    pads = padding_list(padding, input, weight, strides, dilations, transposed)
    algorithm = resolved("auto")
    extra = per_axis("output_padding", output_padding, rank)
    settings = strides, pads, dilations, transposed, extra, integer("groups", groups), algorithm

    place = f"cpu ({_C.default_isa()})" if input.is_cpu else str(input.device)
    lines = [
        f"conv{'_transpose' if transposed else ''}{rank}d of input {list(input.shape)} and weight "
        f"{list(weight.shape)}, {input.dtype} on {place}, algorithm {algorithm!r}"
    ]
    if input.is_complex():
        lines.append("  each complex pass is four real ones")
    for name in PASSES:
        plan = _C.plan(name, input, weight, *settings)
        lines.append(f"  {name.replace('_', ' ')}: {_in_words(plan)}")
    return "\n".join(lines)
