"""The operators for pooling and means, against the torch expressions that they stand for."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from conv_cases import (
    LAYOUTS,
    REAL_DTYPES,
    assert_match_float64,
    laid_out,
    output_and_gradients,
)
from conv_models import run_python
from operator_checks import (
    assert_derivatives_hold,
    assert_same_bits_on_any_threads,
    notes_of,
    saved_bytes,
)
from tileconv import _C

OPERATORS = torch.ops.tileconv


def torch_max_pool(input, kernel, *others):
    return getattr(F, f"max_pool{len(kernel)}d")(input, kernel, *others)


def torch_avg_pool(input, kernel, *others):
    others = others[:-1] if len(kernel) == 1 else others  # It has no divisor_override.
    return getattr(F, f"avg_pool{len(kernel)}d")(input, kernel, *others)


def torch_adaptive_avg_pool(input, size):
    return getattr(F, f"adaptive_avg_pool{len(size)}d")(input, size)


EXPRESSIONS = {
    "_max_pool": torch_max_pool,
    "_avg_pool": torch_avg_pool,
    "_adaptive_avg_pool": torch_adaptive_avg_pool,
    "_mean": torch.mean,
}


def both(name, *arguments):
    """Ours and torch's, as functions of the input."""
    functions = getattr(OPERATORS, name), EXPRESSIONS[name]
    return [lambda input, f=function: f(input, *arguments) for function in functions]


# For a 4-D input.
EXAMPLES = [
    ("_max_pool", [3, 3], [2, 2], [1, 1], [1, 1], False),
    ("_max_pool", [2, 2, 3], [1, 2, 1], [1, 0, 1], [1, 2, 1], True),
    ("_avg_pool", [3, 2], [2, 2], [1, 0], True, False, None),
    ("_avg_pool", [2, 2, 2], [1, 2, 2], [0, 0, 1], False, True, 3),
    ("_adaptive_avg_pool", [3, 4]),
    ("_adaptive_avg_pool", [1, 1]),
    ("_adaptive_avg_pool", [1, 1, 1]),
    ("_mean", [1], True),
    ("_mean", [0, -1], False),
]
each_example = pytest.mark.parametrize("call", EXAMPLES, ids=str)


@st.composite
def pool_calls(draw):
    """The input's shape, and an operator with its arguments."""
    rank = draw(st.integers(1, 3))

    def per_axis(least, most):
        return [draw(st.integers(least, most)) for _ in range(rank)]

    batch = draw(st.sampled_from([[], [1], [2], [3]]))
    channels = draw(st.sampled_from([1, 3, 8, 19, 70]))
    longest = [300, 20, 8][rank - 1]
    space, name = per_axis(1, longest), draw(st.sampled_from(list(EXPRESSIONS)[:3]))
    shape = [*batch, channels, *space]
    if name == "_adaptive_avg_pool":
        return shape, (name, per_axis(1, draw(st.sampled_from([1, 4, longest]))))
    kernel = [
        draw(st.integers(1, min(length, draw(st.sampled_from([4, 300]))))) for length in space
    ]
    padding = [draw(st.integers(0, size // 2)) for size in kernel]
    window, ceil_mode = [kernel, per_axis(1, 4), padding], draw(st.booleans())
    if name == "_avg_pool":
        divisor = draw(st.sampled_from([None, None, 5] if rank > 1 else [None]))
        return shape, (name, *window, ceil_mode, draw(st.booleans()), divisor)
    dilation = per_axis(1, draw(st.sampled_from([1, 3])))
    # torch writes out of bounds for a window that misses the input.
    assume(all(n > (k - 1) * d for n, k, d in zip(space, kernel, dilation, strict=True)))
    return shape, (name, *window, dilation, ceil_mode)


@st.composite
def mean_calls(draw):
    shape = draw(st.lists(st.sampled_from([1, 2, 5, 9, 40]), max_size=5))
    assume(math.prod(shape) < 100_000)
    dims = draw(st.lists(st.integers(0, max(len(shape), 1) - 1), unique=True))
    dims = [dim - max(len(shape), 1) * draw(st.booleans()) for dim in dims]
    return shape, ("_mean", dims, draw(st.booleans()))


@settings(max_examples=400)
@given(
    st.one_of(pool_calls(), mean_calls()),
    st.sampled_from(REAL_DTYPES),
    st.sampled_from(["contiguous", "channels_last", *LAYOUTS]),
    st.sampled_from(LAYOUTS),
)
def test_random_calls_match_float64(case, dtype, layout, upstream_layout):
    shape, call = case
    ours, stock = both(*call)
    input = torch.randn(shape).to(dtype)
    upstream = torch.randn(stock(input.float()).shape).to(dtype)
    if input.dim():
        input = laid_out(input, layout)
    if upstream.dim():
        upstream = laid_out(upstream, upstream_layout)
    results = []
    notes = notes_of(lambda: results.extend(output_and_gradients(ours, [input], upstream)))
    assert "mean" in notes or {"pool", "pool gradient"} <= notes
    if call[0] == "_max_pool":
        exact = output_and_gradients(stock, [input.double().contiguous()], upstream.double())
        assert torch.equal(results[0].double(), exact[0])
        tolerance = 4 * torch.finfo(dtype).eps * upstream.abs().sum().item() ** 0.5
        torch.testing.assert_close(results[1].double(), exact[1], rtol=tolerance, atol=tolerance)
    else:
        assert_match_float64(results, stock, [input], upstream)
    if results[0].dim() == input.dim() >= 3 and min(shape) > 1 and layout in LAYOUTS[:2]:
        moved = results[0].movedim(1, -1) if layout == "channels_last" else results[0]
        assert moved.is_contiguous()


@pytest.mark.parametrize("isa", [isa for isa in _C.available_isas() if isa != _C.default_isa()])
def test_the_other_instruction_sets(isa, monkeypatch):
    monkeypatch.setenv("TILECONV_ISA", isa)
    chosen = run_python("""
        import conftest, test_pools, tileconv
        test_pools.test_random_calls_match_float64()
        print(tileconv._C.default_isa())
    """)
    assert chosen.strip() == isa


@pytest.mark.parametrize("layout", LAYOUTS[:2])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("ceil_mode", [False, True])
def test_max_pooling_treats_nan_infinities_and_ties_as_torch_does(layout, dtype, ceil_mode):
    values = torch.tensor([*[-math.inf] * 14, 0, -0.0, 1, 1, math.nan, math.inf], dtype=dtype)
    input = laid_out(values[torch.randint(len(values), (2, 11, 12, 10))], layout)
    ours, stock = both("_max_pool", [3, 3], [2, 2], [1, 1], [1, 1], ceil_mode)
    upstream = torch.randint_like(stock(input), 1, 9)
    upstream[0, :, 2, 2] = math.inf  # It reaches the maximum alone.
    results, expected = (output_and_gradients(f, [input], upstream) for f in (ours, stock))
    assert expected[0].isneginf().any() and expected[0].isnan().any()
    torch.testing.assert_close(results, expected, rtol=0, atol=0, equal_nan=True)


def test_a_window_that_misses_the_input_passes_no_gradient():
    input = torch.ones(1, 1, 2, requires_grad=True)
    output = OPERATORS._max_pool(input, [2], [1], [1], [3], False)
    assert output.tolist() == [[[-math.inf]]]
    for create_graph in False, True:
        [gradient] = torch.autograd.grad(output.sum(), input, None, True, create_graph)
        assert gradient.tolist() == [[[0, 0]]]


@pytest.mark.parametrize("layout", LAYOUTS[:2])
def test_a_long_mean_keeps_its_precision(layout):
    input = laid_out(torch.randn(1, 4, 1000, 1000) + 100, layout)
    exact = input.double().mean([2, 3])
    torch.testing.assert_close(
        OPERATORS._mean(input, [2, 3], False), exact.float(), rtol=2e-7, atol=0
    )


@each_example
@pytest.mark.parametrize("layout", LAYOUTS[:2])
def test_derivatives(call, layout):
    if layout == "channels_last" and len(call[1]) == 3:
        layout = "reversed"  # torch refuses an unbatched volume that looks like such a batch.
    assert_derivatives_hold(both(*call)[0], laid_out(torch.randn(2, 3, 5, 6), layout))


@each_example
@pytest.mark.parametrize("layout", LAYOUTS[:2])
def test_the_bits_do_not_depend_on_the_threads(call, layout):
    assert_same_bits_on_any_threads(both(*call)[0], laid_out(torch.randn(2, 40, 60, 70), layout))


@each_example
def test_nothing_is_saved_but_a_byte_for_each_maximum(call):
    ours, _ = both(*call)
    input = torch.randn(2, 5, 9, 8, requires_grad=True)
    spare = 64  # So that the last bytes can be read as a vector.
    most = ours(input).numel() + spare if call[0] == "_max_pool" else 0
    assert saved_bytes(lambda: ours(input)) == most
    [expected] = torch.autograd.grad(ours(input).sum() * 2, input)
    [gradient] = torch.autograd.grad(ours(input).mul_(2).sum(), input)
    assert torch.equal(gradient, expected)


@each_example
@pytest.mark.parametrize("dtype", REAL_DTYPES[:3])
def test_autocast(call, dtype):
    input = torch.randn(2, 5, 9, 8).to(dtype)
    with torch.autocast("cpu"):
        result, expected = (function(input) for function in both(*call))
    torch.testing.assert_close(result, expected, rtol=0.02, atol=0.02)


@each_example
def test_what_our_kernels_do_not_take_is_torchs(call):
    input = torch.randn(3, 2, 5, 9, 8)
    for use in [
        lambda f: torch.func.vmap(f)(input),
        lambda f: torch.func.jvp(f, (input[0],), (input[1],)),
        lambda f: torch.func.grad(lambda x: f(x).square().sum())(input[0]),
        lambda f: f(input[0].to("meta")).shape,
    ]:
        torch.testing.assert_close(*map(use, both(*call)))
    if len(call[1]) == 2:
        torch.testing.assert_close(*(f(input[0, :0]) for f in both(*call)), equal_nan=True)


@pytest.mark.parametrize(
    "call",
    [
        ("_max_pool", [0, 2], [1, 1], [0, 0], [1, 1], False),
        ("_max_pool", [2, 2], [0, 1], [0, 0], [1, 1], False),
        ("_max_pool", [2, 2], [1, 1], [2, 0], [1, 1], False),
        ("_max_pool", [2, 2], [1, 1], [-1, 0], [1, 1], False),
        ("_max_pool", [2, 2], [1, 1], [0, 0], [1, 0], False),
        ("_max_pool", [7, 2], [1, 1], [0, 0], [1, 1], False),
        ("_max_pool", [2, 2], [2**62, 1], [0, 0], [1, 1], False),
        ("_max_pool", [2], [1], [0], [1], False),
        ("_avg_pool", [2, 2], [1, 1], [0, 0], False, True, 0),
        ("_avg_pool", [4, 2, 2], [1, 1, 1], [1, 0, 0], False, True, None),
        ("_adaptive_avg_pool", [-1, 2]),
        ("_adaptive_avg_pool", [2]),
        ("_mean", [4], True),
        ("_mean", [1, -3], True),
    ],
    ids=str,
)
def test_bad_arguments_get_torchs_errors(call):
    errors = []
    for function in both(*call):
        with pytest.raises((RuntimeError, IndexError, ValueError)) as caught:
            function(torch.randn(2, 3, 5, 6))
        errors.append((caught.type, str(caught.value)))
    assert errors[0] == errors[1]


def test_calls_that_torch_has_no_expression_for_are_refused():
    with pytest.raises(ValueError, match=r"kernel must have 1, 2 or 3 entries, but got \[\]"):
        OPERATORS._max_pool(torch.randn(2, 3), [], [], [], [], False)
    with pytest.raises(ValueError, match="no divisor_override, but got 3"):
        OPERATORS._avg_pool(torch.randn(2, 3), [2], [2], [0], False, True, 3)
