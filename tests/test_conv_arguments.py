"""Bad arguments and impossible requests end in an ordinary error, by every road."""

import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import tileconv
from conv_models import run_python
from tileconv import _C

HUGE = 2**63 - 1
ones = torch.ones

# The function, what differs from a valid call, and the words that the message must hold.
REFUSED_BY_TORCH_TOO = [
    ("conv2d", {"stride": 0}, r"stride=\[0, 0\]"),
    ("conv2d", {"stride": (1, 1, 1)}, r"stride=\[1, 1, 1\]"),
    ("conv2d", {"stride": 1.5}, "stride.*1.5"),
    ("conv2d", {"stride": None}, "stride.*None"),
    ("conv2d", {"padding": (0, -1)}, r"padding=\[0, -1\]"),
    ("conv2d", {"padding": (1, 1, 1, 1)}, r"padding=\[1, 1, 1, 1\]"),
    ("conv2d", {"padding": "full"}, "padding.*'full'"),
    ("conv2d", {"dilation": 0}, r"dilation=\[0, 0\]"),
    ("conv2d", {"dilation": -1, "padding": "same"}, r"dilation=\[-1, -1\]"),
    ("conv2d", {"dilation": 3}, r"dilation=\[3, 3\]"),
    ("conv2d", {"groups": 0}, "groups=0"),
    ("conv2d", {"groups": 3}, "groups=3"),
    ("conv2d", {"groups": 1.0}, "groups.*1.0"),
    ("conv2d", {"input": ones(2, 3, 5, 5)}, r"4 channels.*\[2, 3, 5, 5\]"),
    ("conv2d", {"input": ones(5, 5)}, r"input.*\[5, 5\]"),
    ("conv2d", {"input": ones(2, 4, 0, 5), "padding": 2}, r"input of size \[2, 4, 0, 5\]"),
    ("conv2d", {"input": [1.0]}, "input.*list"),
    ("conv2d", {"weight": ones(4, 4, 3)}, r"weight.*\[4, 4, 3\]"),
    ("conv2d", {"weight": ones(0, 4, 3, 3)}, r"weight.*\[0, 4, 3, 3\]"),
    ("conv2d", {"weight": ones(4, 4, 3, 3).double()}, "weight.*Float.*Double"),
    ("conv2d", {"bias": ones(3)}, r"bias.*\[3\]"),
    ("conv2d", {"bias": ones(4, 1)}, r"bias.*\[4, 1\]"),
    ("conv2d", {"bias": ones(4).half()}, "bias.*Float.*Half"),
    ("conv_transpose2d", {"output_padding": 1}, r"output_padding=\[1, 1\]"),
    ("conv_transpose2d", {"output_padding": -1}, r"output_padding=\[-1, -1\]"),
    ("conv_transpose2d", {"padding": 4}, r"padding=\[4, 4\]"),
    ("conv_transpose2d", {"padding": "same"}, "padding.*'same'"),
]


def valid(**changes):
    return {"input": ones(2, 4, 5, 5), "weight": ones(4, 4, 3, 3), **changes}


@pytest.mark.parametrize(("name", "changes", "words"), REFUSED_BY_TORCH_TOO)
def test_raises_what_torch_raises_and_names_the_argument(name, changes, words):
    with pytest.raises((RuntimeError, TypeError, ValueError)) as stock:
        getattr(F, name)(**valid(**changes))
    with pytest.raises(stock.type, match=words):
        getattr(tileconv, name)(**valid(**changes))


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("conv2d", {"dilation": HUGE}, f"dilation=.{HUGE}"),
        ("conv2d", {"dilation": HUGE, "padding": "same"}, f"dilation=.{HUGE}"),
        ("conv2d", {"padding": 2**55}, f"padding=.{2**55}"),
        ("conv2d", {"padding": 2**70}, f"(?s)padding.*{2**70}"),
        ("conv2d", {"groups": HUGE}, f"groups={HUGE}"),
        ("conv2d", {"weight": ones(4, 4, 0, 3)}, r"weight of size \[4, 4, 0, 3\]"),
        ("conv2d", {"weight": ones(4, 4, 3, 3, device="meta")}, "weight.*cpu.*meta"),
        ("conv_transpose2d", {"stride": HUGE}, f"stride=.{HUGE}"),
        ("conv_transpose2d", {"stride": 2**30}, "overflow"),
    ],
)
def test_refuses_what_torch_lets_overflow_or_misnames(name, changes, words):
    with pytest.raises(RuntimeError, match=words):
        getattr(tileconv, name)(**valid(**changes))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.complex64])
def test_padding_that_leaves_no_output_is_one_error_for_every_dtype(dtype):
    input, weight = ones(1, 8, 14, 14, dtype=dtype), ones(8, 1, 3, 3, dtype=dtype)
    with pytest.raises(RuntimeError, match=r"padding=\[8, 0\] leaves no output"):
        tileconv.conv_transpose2d(input, weight, padding=(8, 0), groups=8)


def test_steps_that_are_never_taken_may_be_huge():
    input, weight, _ = tensors = [
        torch.randn(s, requires_grad=True) for s in [(2, 3, 5), (4, 3, 1), 4]
    ]
    ours = tileconv.conv1d(*tensors, stride=HUGE, dilation=HUGE)
    stock = F.conv1d(*tensors, stride=5)
    torch.testing.assert_close(ours, stock)
    gradients = [torch.autograd.grad(output.sum(), [input, weight]) for output in (ours, stock)]
    torch.testing.assert_close(*gradients)


def test_takes_the_spellings_that_torch_takes():
    expected = F.conv2d(**valid(stride=2, padding=1))
    for two, one in [([2], [1, 1]), (np.int64(2), (np.int32(1), 1)), (torch.Size([2, 2]), (1,))]:
        assert torch.equal(tileconv.conv2d(**valid(stride=two, padding=one)), expected)


def operator_backward(upstream, input, weight, *settings):
    return torch.ops.tileconv.convolution_backward(
        upstream, input, weight, None, *settings, [True] * 3
    )


FORWARD_ROADS = [torch.ops.tileconv.convolution, _C.forward]
BACKWARD_ROADS = [operator_backward, _C.input_gradient, _C.weight_gradient]


@pytest.mark.parametrize("backward", BACKWARD_ROADS)
@pytest.mark.parametrize(
    ("upstream", "groups", "words"),
    [
        (ones(2, 4, 3, 3), 0, "groups=0"),
        (ones(2, 4, 3, 2), 1, r"grad_output.*\[2, 4, 3, 2\]"),
        (ones(4, 3, 3), 1, r"grad_output.*\[4, 3, 3\]"),
        (ones(2, 4, 3, 3).half(), 1, "grad_output.*Half"),
        (ones(2, 4, 3, 3).to_sparse(), 1, "(?i)sparse"),
    ],
)
def test_backward_checks_its_own_arguments(backward, upstream, groups, words):
    with pytest.raises(RuntimeError, match=words):
        backward(upstream, *valid().values(), [1], [0], [1], False, [0], groups)


# Between the small numbers and the huge ones lie those whose results would fill the memory.
numbers = st.sampled_from([-(2**61), -1, 0, 0, 1, 1, 1, 2, 2, 3, 2**48 + 1, 2**62, HUGE])
lists = st.lists(numbers, min_size=1, max_size=1) | st.lists(numbers, max_size=5)


@settings(max_examples=400)
@given(
    input=st.sampled_from([(2, 2, 3, 4), (0, 2, 3, 4), (1, 2, 1, 1), (0, 2, 0, 1), (2, 2, 3)]),
    weight=st.sampled_from([(2, 2, 1, 1), (2, 2, 2, 3), (2, 1, 1, 2), (2, 0, 1, 1)]),
    changes=st.dictionaries(st.sampled_from([0, 1, 2, 4]), lists, max_size=2),
    transposed=st.booleans(),
    groups=st.sampled_from([1, 1, 1, 2, 0, -1, HUGE]),
)
def test_wild_arguments_give_an_error_or_an_exact_result(
    input, weight, changes, transposed, groups
):
    arguments = [[1], [0], [1], transposed, [0], groups]
    for position, value in changes.items():
        arguments[position] = value
    input, weight = ones(input, dtype=torch.float64), ones(weight, dtype=torch.float64)
    try:
        promised = torch.ops.tileconv.convolution(
            input.to("meta"), weight.to("meta"), None, *arguments
        )
    except RuntimeError:
        for forward in FORWARD_ROADS:
            with pytest.raises(RuntimeError):
                forward(input, weight, None, *arguments)
        return
    output = _C.forward(input, weight, None, *arguments)
    assert output.shape == promised.shape
    # With ones everywhere, each pass counts the same products.
    by_input, by_weight, _ = operator_backward(torch.ones_like(output), input, weight, *arguments)
    assert output.sum() == by_input.sum() == by_weight.sum()


@pytest.mark.parametrize("forward", FORWARD_ROADS)
@pytest.mark.parametrize("operand", range(3))
@pytest.mark.parametrize("step", [1, 2])
def test_a_storage_that_was_freed_under_its_tensor_is_refused(forward, operand, step):
    tensors = [ones(2, 4, 5, 5), ones(4, 4, 3, 3), ones(4 * step)[::step]]
    tensors[operand].untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="storage"):
        forward(*tensors, [1], [0], [1], False, [0], 1)


def test_unknown_names_are_refused():
    tensors = *valid().values(), None
    with pytest.raises(ValueError, match=r"algorithm.*'fft'"):
        torch.ops.tileconv.convolution(*tensors, [1], [0], [1], False, [0], 1, "fft")
    with pytest.raises(ValueError, match="'fft'"):
        _C.forward(*tensors, family="fft")
    with pytest.raises(RuntimeError, match=r"isa.*mmx"):
        _C.forward(*tensors, isa="mmx")
    with pytest.raises(ValueError, match=r"algorithm.*'fft'"), tileconv.algorithm("fft"):
        pass
    with pytest.raises(ValueError, match=r"algorithm.*'fft'"):
        tileconv.nn.Conv2d(1, 1, 1, algorithm="fft")


@pytest.mark.skipif(sys.platform != "linux", reason="it needs RLIMIT_AS, which `ulimit -v` sets")
def test_running_out_of_memory_is_an_ordinary_error():
    run_python(
        """
        import os, resource
        import pytest, torch, tileconv

        def fake(*shape):
            return torch.ones(1).expand(shape)

        def small():
            return tileconv.conv2d(fake(2, 64, 16, 16), fake(64, 64, 3, 3))

        def fails_with(headroom, request, words):
            held = int(open("/proc/self/statm").read().split()[0]) * os.sysconf("SC_PAGE_SIZE")
            _, most = before = resource.getrlimit(resource.RLIMIT_AS)
            resource.setrlimit(resource.RLIMIT_AS, (held + headroom, most))
            with pytest.raises(RuntimeError, match=words):
                request()
            resource.setrlimit(resource.RLIMIT_AS, before)
            assert torch.allclose(small(), torch.tensor(64 * 9.0))

        torch.set_num_threads(2)
        torch.ones(2**20).sum()  # OpenMP would end the process if it could not start its threads.
        fails_with(2**20, small, "memory for the scratch")  # Inside the parallel region.

        maps, weight = torch.ones(1, 48, 48, 8192).permute(0, 3, 1, 2), torch.ones(80, 8192, 1, 1)
        settings = [1, 1], [0, 0], [1, 1], False, [0, 0], 1, "auto", True
        fused = torch.ops.tileconv._linked_convolution
        fails_with(2**21, lambda: fused(maps, None, weight, None, *settings), "for the scratch")

        long = fake(1, 1, 2**34).requires_grad_()
        for request in [
            lambda: tileconv.conv2d(fake(1, 1, 2**16, 2**16), fake(1, 1, 3, 3)),
            lambda: tileconv.conv2d(fake(1, 1, 3, 3), fake(1, 1, 3, 3), padding=2**20),
            lambda: tileconv.conv1d(long, fake(1, 1, 1), stride=2**34).sum().backward(),
        ]:
            fails_with(2**28, request, "memory")
        """
    )
