"""Each kind of graph is fused in each of its spellings."""

import pytest
import torch
import torch.nn.functional as F
from compiled_models import (
    Net,
    assert_same_step,
    check,
    conv,
    forward_operators,
    iadd,
    layers,
    maps,
    twins,
)
from torch import nn


def one_after_another(functions, x):
    """One graph for many cases, since each capture takes a while."""
    return [function(x) for function in functions]


ACTIVATIONS = [
    *(F.relu, torch.relu, torch.Tensor.relu, torch.relu_, torch.Tensor.relu_, F.relu6),
    *(F.silu, F.gelu, F.hardswish, F.hardsigmoid, F.sigmoid, torch.sigmoid, F.leaky_relu),
    lambda x: F.relu(input=x, inplace=True),
    lambda x: F.hardtanh(x, 0, 6, True),
    lambda x: F.hardtanh_(x, min_val=0.0, max_val=6.0),
    lambda x: F.leaky_relu(x, negative_slope=0.3, inplace=True),
    lambda x: F.leaky_relu_(x, 0.3),
    lambda x: F.silu(x, True),
    lambda x: F.gelu(x, approximate="tanh"),
    lambda x: x.sigmoid_(),
    lambda x: x * torch.sigmoid(x),
    lambda x: x.sigmoid().mul(x),
    lambda x: F.dropout(F.relu(F.dropout(x, 0.0), True), 0.5, training=False),
    lambda x: x.contiguous().double().relu(),
]


def test_every_activation_joins_a_norm_and_the_next_convolution():
    model = Net(lambda m, x: [m.a(f(m.norm(x))) for f in ACTIVATIONS], **layers())
    assert check(model) == {"_norm_convolution": len(ACTIVATIONS)}


def with_unused_result(y, x):
    y.add_(x)
    y.relu_()
    return y


RESIDUALS = [
    lambda y, x: F.relu(y + x),
    lambda y, x: F.silu(x + y),
    lambda y, x: torch.add(input=y, other=x),
    lambda y, x: F.relu(iadd(y, x), inplace=True),
    lambda y, x: F.gelu((y + x) / 1.0),
    with_unused_result,
]


def test_every_residual_joins_a_norm():
    model = Net(lambda m, x: [f(m.norm(x), x) for f in RESIDUALS], **layers())
    assert check(model) == {"_norm": len(RESIDUALS)}


def test_torchs_own_spellings_of_the_norms():
    def function(m, x):
        tensors = m.norm.weight, m.norm.bias, m.norm.running_mean, m.norm.running_var
        return (
            torch.batch_norm(x, *tensors, True, 0.3, 1e-3, False).relu(),
            torch.instance_norm(x, *tensors[:2], None, None, True, 0.3, 1e-3, False).relu(),
            torch.group_norm(x, 2, *tensors[:2]).relu(),
            torch.layer_norm(x, [5]),
            F.batch_norm(x, None, None, training=True, bias=tensors[1]).relu(),
        )

    assert check(Net(function, **layers())) == {"_norm": 4, "_layer_norm": 1}


def test_pools_and_means():
    functions = [
        lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
        lambda x: torch.max_pool2d(x, (2, 1), dilation=2),
        lambda x: F.max_pool1d(x[0], kernel_size=2),
        lambda x: F.avg_pool2d(x, 3, 2, 1, True, False),
        lambda x: F.avg_pool3d(x, 2, divisor_override=3),
        lambda x: F.adaptive_avg_pool2d(x, (3, 2)),
        lambda x: x.mean((-2, -1), keepdim=True),
        lambda x: torch.mean(x),
        lambda x: F.adaptive_avg_pool2d(x, (None, 2)),  # These stay torch's.
        lambda x: F.max_pool2d(x, 2, return_indices=True),
        lambda x: x.mean(1, dtype=torch.float64),
    ]
    model = Net(lambda m, x: one_after_another(functions, x))
    assert check(model) == {"_max_pool": 3, "_avg_pool": 2, "_adaptive_avg_pool": 1, "_mean": 2}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_every_kind_of_convolution():
    def function(m, x):
        return (
            m.even(x),
            m.valid(x[0]),
            m.up(x, output_size=(12, 10)),
            m.line(x.flatten(2)),
            m.volume(m.volume(x[:, :, None]).relu()),
            F.conv2d(weight=m.even.weight, input=x, stride=[2]),
        )

    model = Net(
        function,
        even=nn.Conv2d(4, 4, 2, padding="same"),
        valid=nn.Conv2d(4, 2, 3, padding="valid", groups=2),
        up=nn.ConvTranspose2d(4, 2, 3, stride=2, padding=1),
        line=nn.Conv1d(4, 4, 3, dilation=2, padding_mode="circular", padding=1),
        volume=nn.Conv3d(4, 4, 3, padding=1),
    )
    assert check(model) == {"convolution": 7, "_activate": 1}


def test_only_zeros_on_the_spatial_axes_fold_into_a_convolution():
    def padded(m, x):
        return m.a(F.pad(m.norm(x), (0, 1, 2, 0))), m.a(F.pad(x, (1, 1), value=0.0))

    def others(m, x):
        return (
            m.a(F.pad(x, (1, 1), value=1.0)),
            m.a(F.pad(x, (1, 1, 1, 1), mode="replicate")),
            m.a(F.pad(x[:, 1:], (0, 0, 0, 0, 1, 0))),
            m.a(F.pad(x, (-1, 1))),
        )

    for function, copies in (padded, 0), (others, 4):
        stock, compiled = twins(Net(function, **layers()))
        assert_same_step(stock, compiled, maps())
        assert forward_operators(compiled, maps())["aten::pad"] == copies


def test_padding_that_follows_from_the_sizes():
    def function(m, x):
        return m.a(F.pad(x, (x.size(3) % 3 - 1, 1, 0, x.size(2) % 2)))

    stock, compiled = twins(Net(function, a=conv(padding=0)))
    for height, width in (6, 5), (7, 9), (8, 7):
        input = maps(2, 4, height, width)
        assert_same_step(stock, compiled, input)
        assert "aten::pad" not in forward_operators(compiled, input)


def squeeze_and_excite(m, x):
    x = F.silu(m.norm(m.a(x)))
    gate = m.excite(F.relu(m.squeeze(F.adaptive_avg_pool2d(x, 1).flatten(1))))
    return m.b(x * F.hardsigmoid(gate).view(2, 4, 1, 1).expand_as(x))


def convnext(m, x):
    y = m.mix(F.gelu(m.mix(m.layer_norm(m.a(x).permute(0, 2, 3, 1))))).permute(0, 3, 1, 2)
    y = m.gain * y
    y += x
    return m.b(y)


def unet(m, x):
    time = m.mix(x.mean((2, 3)))[:, :, None, None]
    y = m.a(F.silu(m.group_norm(x))) + time
    return (x + m.b(F.silu(m.group_norm(y)))) / 1.0


def concatenating(m, x):
    x = torch.cat([x[:, :2], m.a(F.relu(m.norm(x)))[:, :2]], 1)
    return m.b(F.relu(m.norm(x), inplace=True))


def standardised(m, x):
    y = F.relu(m.group_norm(x))
    weight = F.batch_norm(m.a.weight.reshape(1, 4, -1), None, None, training=True, momentum=0.0)
    return F.conv2d(y, weight.reshape_as(m.a.weight))


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (
            squeeze_and_excite,
            {"convolution": 2, "_norm": 1, "_adaptive_avg_pool": 1, "_linear": 2, "_activate": 3},
        ),
        (convnext, {"convolution": 2, "_layer_norm": 1, "_linear": 2, "_activate": 2}),
        (unet, {"_norm_convolution": 2, "_mean": 1, "_linear": 1, "_activate": 1}),
        (concatenating, {"_norm_convolution": 2}),
        (standardised, {"_norm_convolution": 1, "_norm": 1}),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_kinds_of_block(function, expected):
    model = Net(
        function,
        **layers(),
        **{name: nn.Linear(4, 4) for name in ("squeeze", "excite", "mix")},
        layer_norm=nn.LayerNorm(4),
        group_norm=nn.GroupNorm(2, 4),
        gain=nn.Parameter(torch.randn(4, 1, 1)),
    )
    assert check(model) == expected
