"""Inputs on which convolution libraries have gone wrong in the field."""

import sys
from contextlib import contextmanager

import pytest
import torch
from hypothesis import given, settings
from torch.utils.data import DataLoader

import tileconv
from conv_cases import REAL_DTYPES, Case, assert_match_float64, cases, check, output_and_gradients
from conv_models import run_python

CHANNELS_LAST = ("channels_last", "contiguous", "channels_last")


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("dtype", REAL_DTYPES)
@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize(
    "case",
    [
        Case((32, 3, 16, 16), (16, 3, 1, 1), stride=2, layouts=CHANNELS_LAST),
        Case((1, 9, 32, 32), (3, 9, 5, 5), stride=3, padding=1),
        Case((2, 4, 6, 6), (4, 4, 3, 3), layouts=("sliced", "sliced", "expanded")),
        Case((1, 1, 1, 2), (1, 1, 1, 1), stride=2, transposed=True),
        Case((0, 3, 100, 50), (16, 3, 3, 3), layouts=CHANNELS_LAST),
        Case((2, 3, 7, 8), (4, 3, 3, 3), stride=2, padding="same"),
    ],
)
def test_shapes_with_a_history(device, case, dtype, count):
    with threads(count):
        check(case, dtype, device)


@settings(max_examples=50)
@given(case=cases(channels=3, length=2, empty=False))
def test_axes_of_size_one_may_have_any_stride(device, case):
    def with_odd_strides(tensor):
        pairs = zip(tensor.shape, tensor.stride(), strict=True)
        return tensor.as_strided(tensor.shape, [2**40 + 1 if n == 1 else s for n, s in pairs])

    tensors = [with_odd_strides(tensor) for tensor in case.tensors(device=device)]
    upstream = with_odd_strides(torch.randn_like(case.ours(*tensors)))
    results = output_and_gradients(case.ours, tensors, upstream)
    assert_match_float64(results, case.stock, tensors, upstream)


def test_half_types_sum_in_float32(device):
    weight = torch.ones(1, 1, 1, 1, device=device, requires_grad=True)
    with torch.autocast(device, torch.bfloat16):
        tileconv.conv2d(torch.ones(1024, 1, 2, 2, device=device), weight).sum().backward()
    assert weight.grad.item() == 4096
    row = torch.ones(1, 1, 1024, dtype=torch.bfloat16, device=device)
    assert tileconv.conv_transpose1d(row, row).max().item() == 1024


@settings(max_examples=200)
@given(case=cases(channels=32, length=20, empty=False))
def test_the_same_bits_on_one_thread_and_two(case):
    tensors, results = case.tensors(), []
    for count in 1, 2:
        with threads(count):
            output = case.ours(*tensors)
            results.append([output, *torch.autograd.grad(output, tensors, output)])
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize("batch", [1, 2, 17])
def test_padding_counts_as_zeros_at_any_batch_size(device, batch):
    weight = torch.ones(1, 1, 3, 3, device=device)
    weight[0, 0, 0, 0] = torch.inf
    output = tileconv.conv2d(torch.ones(batch, 1, 4, 4, device=device), weight, padding=1)
    assert output.isnan().sum([1, 2, 3]).tolist() == [7] * batch


def test_without_input_channels_the_output_is_the_bias(device):
    input, weight, bias = Case((3, 0, 16, 16), (8, 0, 3, 3)).tensors(device=device)
    output = tileconv.conv2d(input, weight, bias)
    assert torch.equal(output, bias.view(8, 1, 1).expand(3, 8, 14, 14))
    output.sum().backward()
    assert (input.grad.shape, weight.grad.shape) == (input.shape, weight.shape)
    assert bias.grad.tolist() == [3 * 14 * 14] * 8


class Blurred(torch.utils.data.Dataset):
    """Each item is large enough for a team of threads, and torch itself starts none."""

    def __init__(self):
        self.images, self.weight = torch.randn(2, 16, 64, 64), torch.randn(16, 16, 3, 3)

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        with threads(2):
            return tileconv.conv2d(self.images[index], self.weight).numpy().tobytes()


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_dataloader_workers_that_ask_for_two_threads(start):
    dataset = Blurred()
    expected = [dataset[0], dataset[1]]  # The parent's team of threads now exists.
    loader = DataLoader(dataset, None, num_workers=1, multiprocessing_context=start, timeout=60)
    assert list(loader) == expected


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the peak from /proc")
def test_memory_stays_near_that_of_the_tensors():
    run_python("""
        import torch, tileconv

        def megabytes(field):
            status = dict(line.split(":", 1) for line in open("/proc/self/status"))
            return int(status[field].split()[0]) / 1024

        def extra_megabytes(input, weight, **keywords):
            open("/proc/self/clear_refs", "w").write("5")  # Resets the peak.
            before = megabytes("VmRSS")
            output = getattr(tileconv, f"conv{input.dim() - 2}d")(input, weight, **keywords)
            return megabytes("VmHWM") - before - output.nbytes / 2**20

        torch.set_num_threads(2)
        volume = torch.ones(1, 16, 32, 32, 512), torch.ones(16, 16, 3, 3, 3)
        assert extra_megabytes(*volume, padding=1) < 32
        wide = torch.ones(2, 64, 224, 224).double(), torch.ones(3, 64, 9, 9).double()
        assert extra_megabytes(*wide, padding=4) < 32

        before = megabytes("VmRSS")
        for size in range(1000):
            tileconv.conv2d(torch.ones(1, 8, 8 + size % 40, 8 + size // 40), torch.ones(8, 8, 3, 3))
        assert megabytes("VmRSS") - before < 16
    """)
