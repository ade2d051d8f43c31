"""The operators _linear and _padded_convolution, against the expressions that they stand for."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from conv_cases import LAYOUTS, REAL_DTYPES, assert_match_float64, laid_out, output_and_gradients
from operator_checks import (
    assert_derivatives_hold,
    assert_same_bits_on_any_threads,
    notes_of,
    saved_bytes,
)

layouts = st.sampled_from(["contiguous", *LAYOUTS])


def linear(input, weight, bias=None):
    return torch.ops.tileconv._linear(input, weight, bias)


def linear_tensors(leading, inputs, outputs):
    return [torch.randn(*leading, inputs), torch.randn(outputs, inputs), torch.randn(outputs)]


def aten_operators(call):
    with torch.autograd.profiler.profile() as profile:
        call()
    return {event.name for event in profile.function_events if event.name.startswith("aten::")}


@settings(max_examples=200)
@given(
    st.lists(st.sampled_from([1, 2, 3, 7, 20]), max_size=5),
    st.lists(st.sampled_from([1, 3, 16, 37, 96, 330]), min_size=2, max_size=2),
    st.sampled_from(REAL_DTYPES),
    st.lists(layouts, min_size=4, max_size=4),
    st.booleans(),
)
def test_random_linear_layers_match_float64(leading, features, dtype, drawn_layouts, has_bias):
    assume(torch.Size(leading).numel() <= 500)
    tensors = [*linear_tensors(leading, *features), torch.randn(*leading, features[1])]
    *tensors, upstream = map(laid_out, [tensor.to(dtype) for tensor in tensors], drawn_layouts)
    tensors = tensors[: 2 + has_bias]
    results = output_and_gradients(linear, tensors, upstream)
    assert results[0].is_contiguous()
    assert_match_float64(results, F.linear, tensors, upstream)


@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "dtype"),
    [
        (203, 600, 1328, torch.float32),
        (50, 701, 1203, torch.float32),
        (110, 1040, 777, torch.float64),
        (40, 768, 1100, torch.bfloat16),
    ],
)
def test_wide_linear_layers_match_float64(rows, inputs, outputs, dtype):
    tensors = [tensor.to(dtype) for tensor in linear_tensors([rows], inputs, outputs)]
    upstream, results = torch.randn(rows, outputs).to(dtype), []
    notes = notes_of(lambda: results.extend(output_and_gradients(linear, tensors, upstream)))
    assert notes & {"pointwise panels", "direct in pairs"}  # The second is for a bfloat16 unit.
    assert_match_float64(results, F.linear, tensors, upstream)


@pytest.mark.parametrize("wanted", list(itertools.product([False, True], repeat=3))[1:], ids=str)
def test_linear_saves_and_computes_just_what_is_wanted(wanted):
    tensors = linear_tensors([4, 9], 20, 33)
    leaves = [tensor.requires_grad_() for tensor in itertools.compress(tensors, wanted)]
    upstream = torch.randn(4, 9, 33)
    ours, stock = (torch.autograd.grad(f(*tensors), leaves, upstream) for f in (linear, F.linear))
    torch.testing.assert_close(ours, stock)
    needed = wanted[1] * tensors[0].nbytes + wanted[0] * tensors[1].nbytes
    assert saved_bytes(lambda: linear(*tensors)) == needed


@pytest.mark.parametrize("layout", LAYOUTS)
def test_linear_runs_nothing_of_torchs_and_copies_nothing(layout):
    input, *others = linear_tensors([2, 5, 6], 20, 33)
    leaves = [tensor.requires_grad_() for tensor in (laid_out(input, layout), *others)]
    upstream = laid_out(torch.randn(2, 5, 6, 33), layout)
    assert not aten_operators(lambda: torch.autograd.grad(linear(*leaves), leaves, upstream))


def test_linear_has_derivatives():
    assert_derivatives_hold(linear, *linear_tensors([2, 3], 5, 4))


@pytest.mark.parametrize("shape", [([1], 1024, 1000), ([60], 800, 1000), ([4, 500], 96, 200)])
def test_the_bits_of_linear_do_not_depend_on_the_threads(shape):
    assert_same_bits_on_any_threads(linear, *linear_tensors(*shape))


def test_linear_under_autocast():
    tensors, upstream = linear_tensors([3, 4], 8, 5), torch.randn(3, 4, 5).bfloat16()
    with torch.autocast("cpu"):
        ours, stock = (output_and_gradients(f, tensors, upstream) for f in (linear, F.linear))
    torch.testing.assert_close(ours, stock, rtol=0.02, atol=0.05)


@pytest.mark.parametrize(
    "shapes",
    [[(0, 4), (3, 4), (3,)], [(2, 0), (3, 0), (3,)], [(2, 4), (4,)], [(2, 4), (3, 4), (2, 1)]],
    ids=str,
)
def test_odd_linear_layers_are_torchs(shapes):
    tensors = [torch.randn(shape) for shape in shapes]
    torch.testing.assert_close(linear(*tensors), F.linear(*tensors))


def test_bad_linear_layers_get_torchs_errors():
    input, weight, bias = linear_tensors([2], 4, 3)
    with pytest.raises(RuntimeError, match=r"cannot be multiplied \(2x4 and 3x4\)"):
        linear(input, weight.T)
    with pytest.raises(RuntimeError, match="same dtype"):
        linear(input, weight.double(), bias)
    with pytest.raises(RuntimeError, match="size"):
        linear(input, weight, bias[:2])


def padded_convolutions(stride, before, after, dilation, groups):
    def ours(input, weight, bias):
        return torch.ops.tileconv._padded_convolution(
            input, weight, bias, stride, before, after, dilation, groups, "auto"
        )

    def stock(input, weight, bias):
        amounts = [
            amount for pair in zip(before[::-1], after[::-1], strict=True) for amount in pair
        ]
        convolve = getattr(F, f"conv{len(stride)}d")
        return convolve(F.pad(input, amounts), weight, bias, stride, 0, dilation, groups)

    return ours, stock


@settings(max_examples=100)
@given(st.data(), st.integers(1, 3), st.sampled_from(REAL_DTYPES), layouts, st.booleans())
def test_random_padded_convolutions_match_float64(data, rank, dtype, layout, is_batched):
    def per_axis(least, most):
        return [data.draw(st.integers(least, most)) for _ in range(rank)]

    groups, least = data.draw(st.sampled_from([1, 2, 6])), data.draw(st.sampled_from([0, 0, -1]))
    ours, stock = padded_convolutions(
        per_axis(1, 3), per_axis(least, 4), per_axis(least, 4), per_axis(1, 2), groups
    )
    shapes = [2] * is_batched + [6, *per_axis(7, 10)], [12, 6 // groups, *per_axis(1, 3)], [12]
    tensors = [laid_out(torch.randn(shape).to(dtype), layout) for shape in shapes]
    upstream = torch.randn_like(ours(*tensors))
    assert_match_float64(output_and_gradients(ours, tensors, upstream), stock, tensors, upstream)


def test_a_padded_convolution_makes_no_padded_copy():
    ours, _ = padded_convolutions([2, 2], [0, 1], [1, 2], [1, 1], 1)
    tensors = torch.randn(2, 3, 8, 8), torch.randn(4, 3, 3, 3), torch.randn(4)
    assert not aten_operators(lambda: ours(*tensors))
    assert_derivatives_hold(ours, *tensors)
    with pytest.raises(ValueError, match=r"before=\[1\] and after=\[1, 2\]"):
        padded_convolutions([1, 1], [1], [1, 2], [1, 1], 1)[0](*tensors)
