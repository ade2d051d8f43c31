"""The values of _norm_convolution. test_norms.py checks what it shares with _norm."""

import random
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from norm_cases import (
    LAYOUTS,
    TOLERANCES,
    Norm,
    assert_equals_stock,
    assert_near,
    channels_last,
    draw_norm,
    draw_sizes,
    norm_convolution,
    operands,
    results_of,
    running,
    stock_norm_convolution,
    widened,
)
from operator_checks import (
    notes_of,
)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_random_norm_convolutions_equal_stock(dtype):
    for seed in range(80):
        draw = random.Random(seed)
        channels = draw.choice([3, 8, 20, 48, 136])
        shape = [draw.randint(1, 3), channels, *draw_sizes(draw)]
        norm = draw_norm(draw, channels)
        groups, transposed = draw.choice([1, channels, channels]), draw.random() < 0.15
        outputs = channels if groups > 1 else draw.choice([5, 16])
        sides = [channels, outputs // groups] if transposed else [outputs, channels // groups]
        filters = torch.randn(sides + [draw.choice([1, 3, 3, 5])] * (len(shape) - 2))
        layout = draw.choice([*LAYOUTS, channels_last, channels_last])
        x, *others = (tensor.to(dtype) for tensor in (*operands(*shape), filters))
        tensors = [layout(x), *others, draw.choice([None, torch.randn(outputs, dtype=dtype)])]
        buffers = {name: buffer.to(dtype) for name, buffer in running(channels).items()}
        wide = dict(zip(buffers, widened(buffers.values()), strict=True))
        settings = {"stride": draw.randint(1, 2), "groups": groups, "transposed": transposed}
        sizes = stock_norm_convolution(Norm(), *tensors, **settings).shape
        assert_equals_stock(
            partial(norm_convolution, norm, **settings, **buffers),
            partial(stock_norm_convolution, norm, **settings, **wide),
            tensors,
            draw.choice([layout, layout, torch.clone])(torch.randn(sizes, dtype=dtype)),
            draw.sample(range(5), draw.choice([0, 0, 1, 3])),
            tolerance=10 * TOLERANCES[dtype],
        )
        assert_near(buffers.values(), wide.values(), TOLERANCES[dtype])


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("value", [0.5, torch.inf])
@pytest.mark.parametrize(
    ("sides", "stride"), [((32, 1, 3, 3), 1), ((32, 1, 5, 5), 2), ((32, 32, 1, 1), 1)]
)
def test_thin_layers_apply_the_norm_on_the_way(sides, stride, value, training):
    x, weight, bias = operands(8, 32, 56, 56)
    tensors = [channels_last(x), weight, bias, torch.randn(sides), torch.randn(sides[0])]
    upstream = channels_last(torch.randn(8, sides[0], 56 // stride, 56 // stride))
    upstream[1, 2, 3, 4] = value
    norm, buffers = Norm(activation="silu", training=training), running(32)
    wide = dict(zip(buffers, widened(buffers.values()), strict=True))
    settings = {"stride": stride, "groups": 32 // sides[1]}
    ours = partial(norm_convolution, norm, **settings, **buffers)
    stock = partial(stock_norm_convolution, norm, **settings, **wide)
    if value == torch.inf:  # A sum of infinities is NaN or not, as its terms come.
        actual = results_of(ours, tensors, upstream)
        expected = results_of(stock, widened(tensors), upstream.double())
        assert all(
            torch.equal(a.isfinite(), b.isfinite()) for a, b in zip(actual, expected, strict=True)
        )
        return
    notes = notes_of(lambda: assert_equals_stock(ours, stock, tensors, upstream))
    assert {"prologue", "prologue and gate"} <= notes and "norm apply" not in notes


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_no_bit(reentrant):
    def gradients(run):
        leaves = [tensor.clone().requires_grad_() for tensor in tensors]
        run(partial(norm_convolution, Norm(activation="relu")), *leaves).square().sum().backward()
        return [leaf.grad for leaf in leaves]

    tensors = [*operands(2, 4, 5, 5), torch.randn(3, 4, 3, 3)]
    plain = gradients(lambda function, *leaves: function(*leaves))
    assert all(map(torch.equal, plain, gradients(partial(checkpoint, use_reentrant=reentrant))))
