"""enable and disable: the switch, the results, and what stays with torch."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch._dispatch.python import enable_python_dispatcher
from torch.autograd.profiler import profile

import tileconv
from conv_cases import (
    REAL_DTYPES,
    Case,
    assert_match_float64,
    cases,
    laid_out,
    output_and_gradients,
)
from conv_models import (
    assert_close,
    assert_same_step,
    images,
    run_python,
    running_no_stock_kernel,
    small_network,
    step,
    stock_kernels,
    twins,
)

WINOGRAD = Case((2, 64, 24, 24), (64, 64, 3, 3), padding=1)


@pytest.fixture(scope="module")
def whose():
    """Tells by their last bits who computes a convolution, or the gradients of torch's."""
    tensors, upstream = WINOGRAD.tensors(), torch.randn(WINOGRAD.input)

    def bits(function):
        results = output_and_gradients(function, tensors, upstream)
        return b"".join(result.detach().numpy().tobytes() for result in results)

    known = {bits(WINOGRAD.stock): "torch"}
    for name in "auto", "direct":
        with tileconv.algorithm(name):
            known[bits(WINOGRAD.ours)] = name
    assert len(known) == 3
    return lambda function=WINOGRAD.stock: known[bits(function)]


def test_calls_nest(whose):
    tileconv.enable()
    try:
        assert whose() == "auto"
        with tileconv.enable("direct"):
            assert whose() == "direct"
            tileconv.enable()
            assert whose() == "auto"
            tileconv.disable()
            assert whose() == "direct"
        assert whose() == "auto"
    finally:
        tileconv.disable()
    assert whose() == "torch"
    tileconv.disable()
    assert whose() == "torch"


def test_a_block_ends_its_own_call_and_no_other(whose):
    with tileconv.enable("direct"):
        with pytest.raises(KeyError), tileconv.enable():
            raise KeyError
        with tileconv.enable():
            tileconv.disable()
        assert whose() == "direct"
    first, second = tileconv.enable(), tileconv.enable("direct")
    with second:
        with first:
            pass
        assert whose() == "direct"
    with first:
        assert whose() == "auto"
    assert whose() == "torch"


def test_a_bad_algorithm_changes_nothing(whose):
    with pytest.raises(ValueError, match=r"algorithm.*'fastest'"):
        tileconv.enable("fastest")
    assert whose() == "torch"


def test_every_thread_is_reached_and_may_choose_for_itself(whose):
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(whose).result() == "torch"
        with tileconv.enable(), tileconv.algorithm("direct"):
            assert (whose(), pool.submit(whose).result()) == ("direct", "auto")


def test_it_decides_what_auto_means_for_our_own_functions(whose):
    with tileconv.enable("direct"):
        assert whose(WINOGRAD.ours) == "direct"
    assert whose(WINOGRAD.ours) == "auto"


def test_it_leaves_no_trace_and_says_nothing():
    code = """
        import os, warnings, torch, tileconv

        def tables():
            names = "convolution", "_convolution", "convolution_backward"
            dumps = torch._C._dispatch_dump, torch._C._dispatch_dump_table
            return [dump(f"aten::{name}") for name in names for dump in dumps]

        warnings.simplefilter("error")
        os.dup2(1, 2)
        before = tables()
        for _ in range(2):
            with tileconv.enable(), tileconv.enable("direct"):
                assert tables() != before
            assert tables() == before
        tileconv.enable()  # The process may also end with it on.
    """
    assert run_python(code) == ""


def test_torchs_python_dispatcher_follows_the_switch(whose):
    with enable_python_dispatcher():
        assert whose() == "torch"
        with tileconv.enable():
            assert whose() == "auto"
        assert whose() == "torch"


def test_switching_while_other_threads_convolve():
    model, input, stop = small_network(), images(), threading.Event()
    expected = step(model, input)

    def train():
        for _ in range(100):
            assert_close(step(model, input), expected)

    def switch():
        while not stop.wait(1e-5):
            with tileconv.enable():
                stop.wait(1e-5)

    with ThreadPoolExecutor(4) as pool:
        jobs = [pool.submit(job) for job in (train, train, switch, switch)]
        try:
            jobs[0].result(), jobs[1].result()
        finally:
            stop.set()
    assert [job.result() for job in jobs] == [None] * 4


def test_a_backward_pass_may_run_on_the_other_side_of_the_switch():
    model, input = small_network(), images()
    expected = step(model, input)[2:]
    before = model(input).square().sum()
    with tileconv.enable():
        during = model(input).square().sum()
        assert_close(torch.autograd.grad(before, model.parameters()), expected)
    assert_close(torch.autograd.grad(during, model.parameters()), expected)


def test_a_converted_model_still_works():
    stock, ours = twins()
    with tileconv.enable():
        assert_same_step(ours, stock, images())


ONE_D_CHANNELS_LAST = ("contiguous", "channels_last", "contiguous")


@settings(max_examples=300)
@given(
    case=cases(channels=6, length=6, string_padding=False),
    dtype=st.sampled_from(REAL_DTYPES),
    onednn=st.booleans(),
)
@example(Case((2, 3, 5), (4, 3, 2), layouts=ONE_D_CHANNELS_LAST), torch.float32, True)
@example(
    Case((2, 3, 1), (3, 4, 4), transposed=True, layouts=("channels_last",) * 3), torch.float32, True
)
def test_values_and_stocks_strides(case, dtype, onednn):
    def strides(results):
        return [result.squeeze().stride() for result in results if result.numel()]

    tensors = case.tensors(dtype)
    with torch.backends.mkldnn.flags(enabled=onednn, allow_tf32=None, fp32_precision=None):
        upstream = laid_out(torch.randn_like(case.stock(*tensors)), case.layouts[2])
        stock = output_and_gradients(case.stock, tensors, upstream)
        with tileconv.enable("tiled"):
            results = output_and_gradients(case.stock, tensors, upstream)
    assert strides(results) == strides(stock)
    assert_match_float64(results, case.stock, tensors, upstream)


@settings(max_examples=20)
@given(case=cases(channels=3, length=3, string_padding=False, empty=False))
def test_second_derivatives(case):
    def penalty_gradients(*tensors):
        first = torch.autograd.grad(case.stock(*tensors).sin().sum(), tensors, create_graph=True)
        return torch.autograd.grad(sum(gradient.square().sum() for gradient in first), tensors)

    tensors = case.tensors(torch.float64)
    with tileconv.enable(), running_no_stock_kernel():
        results = penalty_gradients(*tensors)
    assert_close(results, penalty_gradients(*(t.contiguous() for t in tensors)), tolerance=1e-9)


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype)


INPUT, WEIGHT = ones(1, 2, 3, 3), ones(2, 2, 2, 2)
ONLY_TORCH_RUNS = {
    "integers": partial(F.conv2d, INPUT.long(), WEIGHT.long()),
    "a bias of another dtype": partial(
        torch.convolution, INPUT, WEIGHT, ones(2, dtype=torch.float64), [1], [0], [1], False, [0], 1
    ),
    "an empty output": partial(F.conv_transpose2d, ones(2, 2, 1, 1), WEIGHT, padding=1),
}
EMPTY = {
    "no batch": partial(F.conv2d, ones(0, 2, 3, 3), WEIGHT),
    "no channels": partial(F.conv2d, ones(1, 0, 3, 3), ones(2, 0, 2, 2), ones(2)),
    "no output channels": partial(F.conv_transpose1d, ones(1, 2, 3), ones(2, 0, 2)),
}
REFUSED = {
    "pairs of padding": partial(F.conv2d, INPUT, WEIGHT, padding=(0, 1, 0, 1)),
    "no groups": partial(F.conv2d, INPUT, WEIGHT, groups=0),
    "too few channels": partial(F.conv2d, INPUT[:, :1], WEIGHT),
}


def outcome(call):
    try:
        output = call()
    except RuntimeError as error:
        return str(error)
    return output.shape, output.dtype, output.tolist()


@pytest.mark.parametrize("name", [*ONLY_TORCH_RUNS, *EMPTY, *REFUSED])
def test_auto_leaves_to_torch_what_our_kernels_do_not_take(name):
    call = (ONLY_TORCH_RUNS | EMPTY | REFUSED)[name]
    with tileconv.enable(), profile() as events:
        result = outcome(call)
    assert result == outcome(call)
    assert stock_kernels(events)


@pytest.mark.parametrize(
    ("name", "message"),
    zip(ONLY_TORCH_RUNS, ["dtype Long", "bias must have", r"padding=\[1, 1\]"], strict=True),
)
def test_tiled_does_not(name, message):
    with tileconv.enable("tiled"), pytest.raises(RuntimeError, match=message):
        ONLY_TORCH_RUNS[name]()


def test_a_hand_over_of_our_own_operator_reaches_torch():
    with tileconv.enable():
        assert torch.equal(tileconv.conv2d(INPUT.long(), WEIGHT.long()), ones(1, 2, 2, 2) * 8)


def test_a_backward_pass_that_we_refuse_gets_torchs_message():
    def call():
        return torch.nn.grad.conv2d_weight(INPUT, WEIGHT.shape, ones(1, 2, 2))

    with tileconv.enable():
        message = outcome(call)
    assert message == outcome(call)


def test_compare_still_times_torch(capsys):
    layer = torch.nn.Conv2d(64, 64, 3)
    with tileconv.enable():
        assert tileconv.compare(layer, torch.randn(WINOGRAD.input)).step.difference > 0
        with running_no_stock_kernel():
            step(layer, torch.randn(1, 64, 3, 3))
