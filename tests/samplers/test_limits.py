"""Large inputs, Ctrl-C, the GIL, lack of memory and worker processes."""

import itertools
import os
import signal
import sys
import threading
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from sampler_cases import MAKERS
from torch.utils.data import DataLoader, Dataset

from launching import PYTHON, output_of
from tileconv import ClassBalancedSampler, RepeatFactorSampler, WeightedSampler


@pytest.mark.parametrize("count", [2**24 + 1, pytest.param(10**8, marks=pytest.mark.slow)])
def test_there_is_no_limit_at_2_to_the_24_weights(count):
    weights = np.zeros(count)
    weights[[1, -1]] = 1
    assert set(WeightedSampler(weights, 100)) == {1, count - 1}
    assert list(WeightedSampler(weights[2:], 1)) == [count - 3]


@pytest.mark.parametrize(
    "sampler",
    [
        WeightedSampler([1, 0, 1], 2**52),
        ClassBalancedSampler([0, 1, 2], 2**52, shares={0: 1, 1: 0, 2: 1}),
        RepeatFactorSampler([2.0**51, 0, 2.0**51]),
    ],
)
def test_an_epoch_too_long_to_list_is_streamed_from_any_position(sampler):
    assert set(itertools.islice(sampler, 100)) == {0, 2}
    sampler.load_state_dict(sampler.state_dict(consumed=2**52 - 100))
    assert list(iter(sampler)) == sampler.indices(2**52 - 100).tolist()
    with pytest.raises(MemoryError):
        sampler.indices()


@contextmanager
def ctrl_c_after(seconds):
    """The signal comes from a Python thread, so it also needs the GIL to be free."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    timer = threading.Timer(seconds, os.kill, (os.getpid(), signal.SIGINT))
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, previous)


@pytest.mark.parametrize(
    "make",
    [
        lambda: WeightedSampler(np.ones(300_000), 1, replacement=False, endless=True),
        lambda: RepeatFactorSampler(np.full(300_000, 4e-6), endless=True),
        lambda: ClassBalancedSampler(np.arange(300_000), 1, endless=True),
    ],
)
def test_ctrl_c_stops_a_draw_that_would_take_hours(make):
    sampler = make()
    with pytest.raises(KeyboardInterrupt), ctrl_c_after(0.1):
        sampler.indices(0, 1_000_000)
    assert torch.equal(sampler.indices(0, 2), make().indices(0, 2))


OUT_OF_MEMORY = """
import resource, numpy, tileconv
weights = numpy.full(20_000_000, 0.5)
race = tileconv.WeightedSampler(weights, 5, replacement=False)
_, hard_limit = resource.getrlimit(resource.RLIMIT_AS)
held = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (held + 50_000_000, hard_limit))
for call in [
    race.indices,
    lambda: tileconv.WeightedSampler(weights),
    lambda: tileconv.RepeatFactorSampler(weights),
    lambda: tileconv.ClassBalancedSampler(weights),
    tileconv.WeightedSampler([1], 10**8).indices,
]:
    try:
        call()
    except MemoryError:
        print("refused")
resource.setrlimit(resource.RLIMIT_AS, (hard_limit, hard_limit))
print(len(race.indices()))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_lack_of_memory_is_an_ordinary_error():
    output = output_of(*PYTHON, "-c", OUT_OF_MEMORY)
    assert output.split() == ["refused"] * 5 + ["5"]


class DrawsInTheWorker(Dataset):
    def __init__(self):
        self.samplers = [make() for make in MAKERS]

    def __len__(self):
        return len(MAKERS)

    def __getitem__(self, index):
        return list(self.samplers[index]), list(MAKERS[index]())


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_samplers_work_inside_workers(context):
    dataset = DrawsInTheWorker()
    expected = [sampler.indices().tolist() for sampler in dataset.samplers]
    loader = DataLoader(dataset, None, num_workers=1, multiprocessing_context=context, timeout=300)
    assert list(loader) == [[items, items] for items in expected]
