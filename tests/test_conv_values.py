"""The six functions and their derivatives, against float64."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tileconv
from conv_cases import LAYOUTS, REAL_DTYPES, Case, assert_match_float64, cases, check, laid_out
from conv_models import running_only_ours
from tileconv import _C

MASKS = list(itertools.product([False, True], repeat=3))
LAYERS = [
    Case((2, 4, 7, 6), (6, 2, 3, 2), stride=(2, 1), padding=1, groups=2),
    Case((2, 4, 5), (4, 3, 3), stride=2, padding=1, transposed=True),
]


@settings(max_examples=300)
@given(case=cases(), dtype=st.sampled_from(REAL_DTYPES))
def test_output_and_gradients_match_float64(device, case, dtype):
    check(case, dtype, device)


@settings(max_examples=40)
@given(case=cases(channels=6), dtype=st.sampled_from([torch.complex64, torch.complex128]))
def test_complex_matches_complex128(device, case, dtype):
    check(case, dtype, device)


@pytest.mark.parametrize("isa", _C.available_isas())
@settings(max_examples=100)
@given(case=cases(string_padding=False, empty=False), dtype=st.sampled_from(REAL_DTYPES))
def test_passes_match_float64_on_every_instruction_set(isa, case, dtype):
    tensors = case.tensors(dtype)
    input, weight, bias = [*tensors, None][:3]
    output = _C.forward(input, weight, bias, *case.operator_arguments, isa=isa)
    upstream = laid_out(torch.randn_like(output), case.layouts[2])
    arguments = upstream, input, weight, *case.operator_arguments
    gradients = _C.input_gradient(*arguments, isa=isa), *_C.weight_gradient(*arguments, isa=isa)
    assert_match_float64([output, *gradients], case.stock, tensors, upstream)


@pytest.mark.parametrize("through", ["function", "ConvFunction"])
@settings(max_examples=20)
@given(
    case=cases(channels=2, length=3, string_padding=False, empty=False),
    dtype=st.sampled_from([torch.float64, torch.complex128]),
)
def test_gradcheck_and_gradgradcheck(device, through, case, dtype):
    def function(input, weight, bias=None):
        if through == "function":
            return case.ours(input, weight, bias)
        return tileconv.ConvFunction.apply(input, weight, bias, *case.operator_arguments)

    tensors = [tensor.detach().clone().requires_grad_() for tensor in case.tensors(dtype, device)]
    assert torch.autograd.gradcheck(function, tensors, fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, tensors, fast_mode=True, check_fwd_over_rev=True)


@pytest.mark.parametrize("case", LAYERS)
@pytest.mark.parametrize("wanted", MASKS[1:])
def test_third_derivatives_for_any_operands_that_want_them(device, case, wanted):
    tensors = case.tensors(torch.float64, device)
    for tensor, want in zip(tensors, wanted, strict=True):
        tensor.requires_grad_(want)
    leaves = list(itertools.compress(tensors, wanted))

    def derivatives(function):
        value, found = function(*tensors).sin().sum(), []
        for _ in range(3):
            found.append(torch.autograd.grad(value, leaves, create_graph=True))
            value = sum(gradient.square().mean() for gradient in found[-1])
        return found

    with running_only_ours():
        ours = derivatives(case.ours)
    torch.testing.assert_close(ours, derivatives(case.stock))


@pytest.mark.parametrize("case", LAYERS)
@pytest.mark.parametrize("mask", MASKS)
def test_backward_operator_returns_just_the_masked_gradients(device, case, mask):
    input, weight, _ = case.tensors(torch.float64, device)
    upstream = torch.randn_like(case.stock(input, weight))
    arguments = upstream, input, weight, [upstream.size(1)], *case.operator_arguments
    stock = torch.ops.aten.convolution_backward(*arguments, [True] * 3)
    expected = [gradient if wanted else None for gradient, wanted in zip(stock, mask, strict=True)]
    ours = torch.ops.tileconv.convolution_backward(*arguments, mask, "tiled")
    torch.testing.assert_close(ours, expected)


def test_a_frozen_layer_lets_go_of_its_input():
    input, weight = torch.randn(2, 3, 8, 8, requires_grad=True), torch.randn(4, 3, 3, 3)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        tileconv.conv2d(input, weight)
    assert [tensor.shape for tensor in saved] == [weight.shape]


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("layouts", list(itertools.product(LAYOUTS[:2], repeat=2)))
def test_layouts_of_the_results(device, rank, transposed, frozen, layouts):
    shape, kernel = (2, 4, *[5] * rank), (4, 4, *[3] * rank)
    case = Case(shape, kernel, transposed=transposed, bias=False, layouts=layouts)
    input, weight = case.tensors(device=device)
    output = case.ours(input, weight.requires_grad_(not frozen))
    layout = "channels_last" if rank > 1 and "channels_last" in layouts else "contiguous"
    assert output.stride() == laid_out(torch.empty(output.shape), layout).stride()
    # With other strides than its leaf's, autograd would copy a gradient.
    leaves = [input] if frozen else [input, weight]
    gradients = torch.autograd.grad(output.sum(), leaves)
    assert [gradient.stride() for gradient in gradients] == [leaf.stride() for leaf in leaves]


def test_lazily_conjugated_and_negated_views(device):
    case = LAYERS[0]
    input, weight, bias = case.tensors(torch.complex128, device)
    for views in [input.conj(), weight, bias.conj()], [input.conj().imag, weight.real, bias.imag]:
        torch.testing.assert_close(case.ours(*views), case.stock(*views))


def test_uneven_padding_in_the_operator(device):
    input, weight, _ = LAYERS[0].tensors(torch.float64, device)
    ours = torch.ops.tileconv.convolution(
        input, weight, None, [1], [0, 2, 3, 1], [1], False, [0], 2, "tiled"
    )
    padded = torch.nn.functional.pad(input, [3, 1, 0, 2])
    torch.testing.assert_close(ours, torch.conv2d(padded, weight, groups=2))
