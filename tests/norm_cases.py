"""The fused norms and activations, each beside the torch expression that it equals."""

from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F

from tileconv import _C

ops = torch.ops.tileconv
KINDS = ["batch", "instance", "group"]
SLOPE = 0.2
ACTIVATIONS = {
    "none": lambda x: x,
    "relu": F.relu,
    "relu6": F.relu6,
    "leaky_relu": partial(F.leaky_relu, negative_slope=SLOPE),
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "hardswish": F.hardswish,
    "sigmoid": torch.sigmoid,
    "hardsigmoid": F.hardsigmoid,
}
assert ACTIVATIONS.keys() >= _C.ACTIVATIONS.keys(), "an activation would go untested"
# Of the largest value of a tensor.
TOLERANCES = {torch.float64: 1e-12, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}


def channels_last(tensor):
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)


def with_gaps(tensor):
    return torch.stack([tensor, tensor], -1)[..., 0]


LAYOUTS = [torch.clone, channels_last, with_gaps]


@dataclass
class Norm:
    kind: str = "batch"
    activation: str = "none"
    groups: int = 1
    training: bool = True
    momentum: float = 0.3
    eps: float = 1e-5

    def arguments(self, x, weight, bias, mean, var):
        settings = self.training, self.momentum, self.eps
        return x, self.kind, self.groups, weight, bias, mean, var, *settings

    def ours(self, x, weight=None, bias=None, residual=None, mean=None, var=None):
        arguments = self.arguments(x, weight, bias, mean, var)
        return ops._norm(*arguments, residual, self.activation, SLOPE)

    def stock(self, x, weight=None, bias=None, residual=None, mean=None, var=None):
        if self.kind == "group":
            y = F.group_norm(x, self.groups, weight, bias, self.eps)
        else:
            norm = F.batch_norm if self.kind == "batch" else F.instance_norm
            y = norm(x, mean, var, weight, bias, self.training, self.momentum, self.eps)
        return ACTIVATIONS[self.activation](y if residual is None else y + residual)


def our_activate(activation, x, scale=None, residual=None):
    return ops._activate(x, scale, residual, activation, SLOPE)


def stock_activate(activation, x, scale=None, residual=None):
    x = x if scale is None else x * scale
    return ACTIVATIONS[activation](x if residual is None else x + residual)


def widened(tensors):
    """Copies for the reference."""
    return [
        None if tensor is None else tensor.to(torch.float64, copy=True).contiguous()
        for tensor in tensors
    ]


def results_of(function, tensors, upstream, frozen=(), **options):
    """The result, and the gradient of each tensor that is neither None nor frozen."""
    leaves = [
        None if tensor is None else tensor.detach().requires_grad_(place not in frozen)
        for place, tensor in enumerate(tensors)
    ]
    result = function(*leaves)
    wanted = [leaf for leaf in leaves if leaf is not None and leaf.requires_grad]
    return [result, *(torch.autograd.grad(result, wanted, upstream, **options) if wanted else ())]


def assert_near(actual, expected, tolerance):
    assert len(actual) == len(expected)
    for ours, reference in zip(actual, expected, strict=True):
        limit = tolerance * max(1.0, reference.detach().nan_to_num(0, 0, 0).abs().max().item())
        torch.testing.assert_close(ours.double(), reference, rtol=0, atol=limit, equal_nan=True)


def assert_equals_stock(ours, stock, tensors, upstream, frozen=(), tolerance=None):
    """Compares with float64, and returns our results."""
    before = widened([*tensors, upstream])
    actual = results_of(ours, tensors, upstream, frozen)
    torch.testing.assert_close(
        widened([*tensors, upstream]), before, rtol=0, atol=0, equal_nan=True
    )
    expected = results_of(stock, before[:-1], before[-1], frozen)
    assert_near(actual, expected, tolerance or TOLERANCES[upstream.dtype])
    return actual


def operands(*shape):
    return torch.randn(shape), torch.randn(shape[1]), torch.randn(shape[1])


def running(channels):
    return {"mean": torch.randn(channels), "var": torch.rand(channels) + 0.5}


def norm_convolution(
    norm,
    x,
    weight,
    bias,
    filters,
    shift=None,
    *,
    stride=1,
    groups=1,
    transposed=False,
    mean=None,
    var=None,
):
    rank, padding = x.dim() - 2, filters.size(-1) // 2
    return ops._norm_convolution(
        *norm.arguments(x, weight, bias, mean, var), norm.activation, SLOPE, filters, shift,
        [stride] * rank, [padding] * rank, [1] * rank, transposed, [0] * rank, groups, "auto",
    )  # fmt: skip


def stock_norm_convolution(
    norm, x, weight, bias, filters, shift=None, *, stride=1, groups=1, transposed=False, **buffers
):
    convolve = getattr(F, f"conv{'_transpose' * transposed}{x.dim() - 2}d")
    activated = norm.stock(x, weight, bias, **buffers)
    return convolve(activated, filters, shift, stride, filters.size(-1) // 2, groups=groups)


def draw_norm(draw, channels):
    groups = draw.choice([count for count in range(1, channels + 1) if channels % count == 0])
    return Norm(draw.choice(KINDS), draw.choice(list(ACTIVATIONS)), groups, draw.random() < 0.7)


def draw_sizes(draw):
    rank = draw.randint(1, 3)
    return [draw.randint(*[(6, 300), (3, 17), (2, 6)][rank - 1]) for _ in range(rank)]
