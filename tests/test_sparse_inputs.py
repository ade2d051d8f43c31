"""Layers skip the zeros that a ReLU leaves, and only the time and the last bits tell."""

import pytest
import torch
import torch.nn.functional as F

import tileconv
from conv_cases import laid_out, output_and_gradients, widened
from operator_checks import assert_same_bits_on_any_threads, notes_of
from tileconv import _C

pytestmark = pytest.mark.skipif(
    not _C.default_isa().startswith(("avx", "amx")), reason="other CPUs multiply their zeros"
)
SKIPS = {"zeros along steps", "zeros along rows"}
each_layer = pytest.mark.parametrize("kernel, stride", [(1, 1), (1, 2), (3, 2)])


def tensors(kernel=1, shift=0.5):
    input = laid_out(F.relu(torch.randn(3, 256, 20, 21) - shift), "channels_last")
    return input, torch.randn(384, 256, kernel, kernel) / 16, torch.randn(384)


def layer(library, stride=1):
    return lambda x, w, b: library.conv2d(x, w, b, stride, w.shape[-1] // 2)


def results_and_notes(function, operands, upstream):
    results = []
    notes = notes_of(lambda: results.extend(output_and_gradients(function, operands, upstream)))
    return results, notes


def upstream_of(operands, stride=1):
    return torch.randn_like(layer(F, stride)(*operands))


@each_layer
@pytest.mark.parametrize("shift", [0.5, 2, 100])
def test_the_results_are_stocks(kernel, stride, shift):
    operands = tensors(kernel, shift)
    upstream = upstream_of(operands, stride)
    ours, notes = results_and_notes(layer(tileconv, stride), operands, upstream)
    assert notes >= SKIPS
    exact = output_and_gradients(layer(F, stride), list(map(widened, operands)), upstream.double())
    for found, expected in zip(ours, exact, strict=True):
        assert (found - expected).norm() <= 1e-5 * expected.norm()


@each_layer
def test_the_bits_ignore_the_threads(kernel, stride):
    assert_same_bits_on_any_threads(layer(tileconv, stride), *tensors(kernel))


def test_a_gated_gradient_is_skipped_too():
    operands = tensors(shift=-100)
    upstream = upstream_of(operands)
    assert not SKIPS & results_and_notes(layer(tileconv), operands, upstream)[1]
    ours, notes = results_and_notes(layer(tileconv), operands, upstream.relu())
    assert "zeros along steps" in notes
    exact = output_and_gradients(layer(F), list(map(widened, operands)), upstream.relu().double())
    assert (ours[1] - exact[1]).norm() <= 1e-5 * exact[1].norm()


@pytest.mark.parametrize("fault", [torch.inf, torch.nan])
@pytest.mark.parametrize("place", range(3), ids=["input", "weight", "gradient"])
def test_a_zero_hides_no_nan_and_no_infinity(place, fault):
    operands = tensors()
    upstream = upstream_of(operands)
    (*operands[:2], upstream)[place][2, 7, 0, 0] = fault
    ours, notes = results_and_notes(layer(tileconv), operands, upstream)
    assert notes >= SKIPS
    exact = output_and_gradients(layer(F), list(map(widened, operands)), upstream.double())
    for found, expected in zip(ours, exact, strict=True):
        assert torch.equal(found.isnan(), expected.isnan())
        assert torch.equal(found.isinf(), expected.isinf())


@each_layer
def test_zeros_give_the_bias_and_equal_windows_equal_bits(kernel, stride):
    input, weight, bias = tensors(kernel)
    input[0, :, 4:14, 4:14] = 0
    input[1, :, 4:14, 4:14] = input[1, :, :1, :1]
    outputs = []
    assert SKIPS & notes_of(lambda: outputs.append(layer(tileconv, stride)(input, weight, bias)))
    inside = slice(6 // stride, 12 // stride)
    empty, flat = outputs[0][:2, :, inside, inside]
    assert torch.equal(empty, bias[:, None, None].expand_as(empty))
    assert torch.equal(flat, flat[:, :1, :1].expand_as(flat))


def test_where_no_bit_may_depend_on_other_positions_nothing_is_skipped():
    input, weight, bias = operands = tensors()
    with tileconv.algorithm("direct"):
        assert not SKIPS & results_and_notes(layer(tileconv), operands, upstream_of(operands))[1]
    assert not SKIPS & notes_of(lambda: tileconv.conv1d(input.flatten(2), weight[..., 0], bias))


def test_explain_says_so():
    input, weight, _ = tensors()
    assert "it skips them" in tileconv.explain(input, weight)
    assert "it skips them" not in tileconv.explain(input.contiguous(), weight)
