"""The operator _activate."""

import random
from functools import partial

import pytest
import torch

from norm_cases import (
    ACTIVATIONS,
    LAYOUTS,
    TOLERANCES,
    assert_equals_stock,
    channels_last,
    our_activate,
    results_of,
    stock_activate,
)
from operator_checks import (
    assert_derivatives_hold,
    assert_same_bits_on_any_threads,
    notes_of,
    saved_bytes,
)

each_activation = pytest.mark.parametrize("activation", ACTIVATIONS)


def both(activation):
    return partial(our_activate, activation), partial(stock_activate, activation)


@each_activation
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_values_and_derivatives_are_right_to_the_last_digits(activation, dtype):
    far = torch.logspace(-30, 6, 500)
    x = torch.cat([torch.linspace(-12, 12, 20001), far, -far]).to(dtype)
    ours, stock = both(activation)
    actual = results_of(ours, [x], torch.ones_like(x))
    expected = results_of(stock, [x.double()], torch.ones_like(x).double())
    # Beyond rounding, the derivatives lose a few digits to 1 - sigmoid(x), as torch's do.
    for found, reference, steps in zip(actual, expected, (4, 24), strict=True):
        limit = steps * torch.finfo(dtype).eps
        torch.testing.assert_close(found.double(), reference, rtol=limit, atol=limit)


@each_activation
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_kinks_nan_and_infinities_are_as_in_torch(activation, dtype):
    # Whole vectors, since torch's last few elements take another path, which NaN can tell apart.
    x = torch.tensor([0, -0.0, 3, -3, 6, torch.nan, torch.inf, -torch.inf], dtype=dtype).repeat(8)
    for upstream in 1.0, torch.nan:
        assert_equals_stock(*both(activation), [x], torch.full_like(x, upstream))


@each_activation
def test_an_elements_bits_do_not_depend_on_its_place(activation):
    x, ours = 3 * torch.randn(101), both(activation)[0]
    whole = results_of(ours, [x], x)
    for first in 1, 6, 98:
        part = results_of(ours, [x[first:]], x[first:])
        assert all(torch.equal(a[first:], b) for a, b in zip(whole, part, strict=True))


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_random_scales_and_residuals_equal_stock(dtype):
    for seed in range(300):
        draw = random.Random(seed)
        shape = [draw.choice([1, 2, 3, 8, 11]) for _ in range(draw.randint(0, 5))]

        def tensor(broadcasts, draw=draw, shape=shape):
            kept = draw.choice([[1], [0, 1], [0], [len(shape) - 1], [0, len(shape) - 1], [], [2]])
            sizes = [
                size if axis in kept or not broadcasts else 1 for axis, size in enumerate(shape)
            ]
            while broadcasts and sizes[:1] == [1] and draw.random() < 0.5:
                del sizes[0]
            # Products and sums of these are exact in every type, so none is rounded across a kink.
            values = (torch.randint(-12, 13, sizes) / 4).to(dtype)
            return draw.choice(LAYOUTS)(values) if len(sizes) > 1 else values

        tensors = [tensor(draw.random() < 0.15)]
        tensors += [draw.choice([None, tensor(False), tensor(True)]) for _ in range(2)]
        ours, stock = both(draw.choice(list(ACTIVATIONS)))
        upstream = torch.rand_like(stock(*tensors))
        frozen = draw.sample(range(3), draw.choice([0, 0, 1, 2]))
        result, *_ = assert_equals_stock(
            ours, stock, tensors, upstream, frozen, 3 * TOLERANCES[dtype]
        )
        assert result.dtype == dtype


@pytest.mark.parametrize("small_first", [False, True])
@pytest.mark.parametrize("sizes", [(5, 24, 1, 1), (24, 1, 1), (5, 1, 1, 1), (31,)])
def test_sums_for_a_scale_have_the_same_bits_on_any_threads(sizes, small_first):
    x = torch.randn(5, 24, 33, 31)
    x = x if len(sizes) == 1 else channels_last(x)
    tensors = [*[x, torch.randn(sizes)][:: -1 if small_first else 1], torch.randn(sizes)]
    function = partial(our_activate, "none")
    assert {"norm apply", "norm gate"} <= notes_of(lambda: results_of(function, tensors, x))
    assert function(*tensors).stride() == x.stride()
    assert_same_bits_on_any_threads(function, *tensors)


# torch has no second derivative of the hard sigmoid.
@pytest.mark.parametrize("activation", [name for name in ACTIVATIONS if name != "hardsigmoid"])
def test_derivatives_of_any_order(activation):
    x, residual = torch.randn(2, 2, 3, 4)
    ours = both(activation)[0]
    assert_derivatives_hold(ours, x)
    assert_derivatives_hold(ours, x, torch.randn(2, 3, 1), residual)
    assert_derivatives_hold(lambda x, shift: ours(x, None, shift), x, torch.randn(3, 1))


@each_activation
@pytest.mark.parametrize("frozen", [False, True])
def test_no_more_is_saved_than_torch_saves(activation, frozen):
    x = torch.randn(2, 3, 50, requires_grad=True)
    scale = torch.randn(3, 1, requires_grad=not frozen)
    for tensors in [x], [x, None, x], [x, scale, x]:
        ours, stock = (saved_bytes(partial(function, *tensors)) for function in both(activation))
        assert ours <= stock


def test_mixed_types_are_promoted_as_in_torch():
    x = torch.randn(2, 3, 4)
    for tensors in (x.bfloat16(), x[0, :, :1], x.half()), (x, None, x.double()), (x.int(), x):
        ours, stock = (function(*tensors) for function in both("relu"))
        torch.testing.assert_close(ours, stock)
