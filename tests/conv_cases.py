"""Random convolutions, and the float64 results that ours are held to."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from hypothesis import assume
from hypothesis import strategies as st

import tileconv

REAL_DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
ERROR_BOUNDS = {
    torch.float32: 1e-5,
    torch.float64: 1e-13,
    torch.bfloat16: 4e-3,
    torch.float16: 5e-4,
}
LAYOUTS = ["contiguous", "channels_last", "reversed", "sliced", "expanded"]
RESULTS = ["output", "input gradient", "weight gradient", "bias gradient"]


def laid_out(tensor, layout):
    """A view with the shape of `tensor`. Only "expanded" changes the values."""
    dims = list(range(tensor.dim()))
    if layout == "channels_last" and tensor.dim() > 2:
        return tensor.movedim(1, -1).contiguous().movedim(-1, 1)
    if layout == "reversed":
        return tensor.permute(dims[::-1]).contiguous().permute(dims[::-1])
    if layout == "sliced":  # NaN in the gaps shows any read that strays.
        wide = tensor.new_full([2 * size + 1 for size in tensor.shape], torch.nan)
        return wide[(slice(1, None, 2),) * tensor.dim()].copy_(tensor)
    if layout == "expanded":
        return tensor[..., :1].expand(tensor.shape)
    return tensor


@dataclass(frozen=True)
class Case:
    input: tuple[int, ...]
    weight: tuple[int, ...]
    stride: int | tuple[int, ...] = 1
    padding: int | tuple[int, ...] | str = 0
    dilation: int | tuple[int, ...] = 1
    groups: int = 1
    transposed: bool = False
    output_padding: int | tuple[int, ...] = 0
    bias: bool = True
    layouts: tuple[str, str, str] = ("contiguous",) * 3  # Input, weight, upstream gradient.

    @property
    def rank(self):
        return len(self.weight) - 2

    @property
    def name(self):
        return f"conv{'_transpose' if self.transposed else ''}{self.rank}d"

    def per_axis(self, value):
        return [value] * self.rank if isinstance(value, int) else list(value)

    @property
    def keywords(self):
        names = ["stride", "padding", "dilation", "groups"] + ["output_padding"] * self.transposed
        return {name: getattr(self, name) for name in names}

    @property
    def operator_arguments(self):
        lists = self.stride, self.padding, self.dilation
        extra = self.per_axis(self.output_padding)
        return *map(self.per_axis, lists), self.transposed, extra, self.groups

    def ours(self, *tensors):
        return getattr(tileconv, self.name)(*tensors, **self.keywords)

    def stock(self, input, *others):
        if self.padding != "same":
            return getattr(F, self.name)(input, *others, **self.keywords)
        lengths, kernels = input.shape[-self.rank :], self.weight[2:]
        strides, dilations = self.per_axis(self.stride), self.per_axis(self.dilation)
        pads = []
        for length, kernel, stride, dilation in zip(
            lengths, kernels, strides, dilations, strict=True
        ):
            outputs = -(-length // stride)
            total = max((outputs - 1) * stride + (kernel - 1) * dilation + 1 - length, 0)
            pads = [total // 2, total - total // 2, *pads]
        return replace(self, padding=0).stock(F.pad(input, pads), *others)

    def tensors(self, dtype=torch.float32, device="cpu"):
        """The input, the weight and perhaps a bias, as leaves that want gradients."""
        shapes = [self.input, self.weight]
        if self.bias:
            shapes.append([self.weight[1] * self.groups if self.transposed else self.weight[0]])
        return [
            laid_out(torch.randn(shape, dtype=dtype).to(device), layout).requires_grad_()
            for shape, layout in zip(shapes, self.layouts, strict=False)
        ]


@st.composite
def cases(draw, *, channels=20, length=12, string_padding=True, empty=True):
    """Any valid convolution, with up to so many channels in a group and positions on an axis."""
    rank, transposed = draw(st.integers(1, 3)), draw(st.booleans())

    def per_axis(least, most):
        return draw(st.tuples(*[st.integers(least, most)] * rank))

    groups = draw(st.sampled_from([1, 1, 2, 3, min(channels, 9)]))
    inputs, outputs = (draw(st.integers(1, max(2, channels // groups))) for _ in range(2))
    kernel = per_axis(1, 6 - rank)
    stride, dilation, padding = per_axis(1, 3), per_axis(1, 2), per_axis(0, 3)
    lengths = per_axis(1, max(3, 2 * length // rank))
    spans = [d * (k - 1) + 1 for k, d in zip(kernel, dilation, strict=True)]
    output_padding = 0
    if transposed:
        output_padding = tuple(
            draw(st.integers(0, max(s, d) - 1)) for s, d in zip(stride, dilation, strict=True)
        )
        axes = zip(lengths, stride, spans, padding, strict=True)
        padding = tuple(min(p, ((n - 1) * s + span - 1) // 2) for n, s, span, p in axes)
    else:
        axes = zip(lengths, spans, padding, strict=True)
        lengths = tuple(max(n, span - 2 * p) for n, span, p in axes)
        if string_padding:
            padding = draw(st.sampled_from([padding, padding, "same", "valid"]))
            assume(padding != "valid" or all(map(int.__ge__, lengths, spans)))
    batch = draw(st.sampled_from([(1,), (2,), (3,)] + [(), (0,)] * empty))
    leading = (inputs * groups, outputs) if transposed else (outputs * groups, inputs)
    return Case(
        input=(*batch, inputs * groups, *lengths),
        weight=(*leading, *kernel),
        stride=stride,
        padding=padding,
        dilation=dilation,
        groups=groups,
        transposed=transposed,
        output_padding=output_padding,
        bias=draw(st.booleans()),
        layouts=draw(st.tuples(*[st.sampled_from(LAYOUTS)] * 3)),
    )


def widened(tensor):
    wide = torch.complex128 if tensor.is_complex() else torch.float64
    return tensor.detach().to("cpu", wide).clone(memory_format=torch.contiguous_format)


def output_and_gradients(function, tensors, upstream):
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    output = function(*leaves)
    return [output, *torch.autograd.grad(output, leaves, upstream)]


def assert_match_float64(results, stock, tensors, upstream):
    """Holds an output and its gradients to the documented bound of their dtype.

    Small sums cancel, so the error is measured against the convolution of absolute values.
    """
    wide, wide_upstream = [widened(tensor) for tensor in tensors], widened(upstream)
    exact = output_and_gradients(stock, wide, wide_upstream)
    scales = output_and_gradients(stock, [tensor.abs() for tensor in wide], wide_upstream.abs())
    dtype = tensors[0].dtype
    spacing_at_zero = torch.finfo(dtype).tiny * torch.finfo(dtype).eps
    for name, ours, theirs, scale in zip(RESULTS, results, exact, scales, strict=False):
        assert (ours.shape, ours.dtype) == (theirs.shape, dtype), name
        bound = ERROR_BOUNDS[dtype.to_real()] * scale.norm() + spacing_at_zero * ours.numel()
        assert (widened(ours) - theirs).norm() <= bound, name


def check(case, dtype=torch.float32, device="cpu"):
    """Runs the case through the public function and autograd, and compares it with float64."""
    tensors = case.tensors(dtype, device)
    output = case.ours(*tensors)
    upstream = laid_out(torch.randn_like(output), case.layouts[2])
    results = [output, *torch.autograd.grad(output, tensors, upstream)]
    assert_match_float64(results, case.stock, tensors, upstream)
    return results
