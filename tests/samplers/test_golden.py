"""The streams and the state are stored formats: a checkpoint must resume in any later
version, on any machine. If this fails, undo the change or add a version. Don't edit the numbers."""

import zlib

import numpy as np
import pytest

from tileconv import ClassBalancedSampler, RepeatFactorSampler, WeightedSampler

# Enough items for several batches, blocks and chunks, and for both sorts of permutation.
COUNTS = np.arange(50_000) * 7919 % 1009
LABELS = COUNTS**2 // 5000
MAKERS = {
    "weighted": lambda **options: WeightedSampler(COUNTS / 7, **options),
    "without replacement": lambda **options: WeightedSampler(COUNTS / 7, 30_000, False, **options),
    "class-balanced": lambda **options: ClassBalancedSampler(np.r_[LABELS, [-1] * 5], **options),
    "repeat factors": lambda **options: RepeatFactorSampler(COUNTS / 400, **options),
}
# The first indices, a far epoch's checksum, and the state's sampler, num_samples and fingerprint.
GOLDEN = {
    "weighted": (
        [29934, 45059, 20189, 8590, 40902],
        161624576,
        "WeightedSampler",
        50000,
        "3a197c23c1083fabf6f7036aee900bd1",
    ),
    "without replacement": (
        [26960, 24249, 44891, 30819, 4313],
        1885755257,
        "WeightedSampler",
        30000,
        "e72e6eae7ff42ebb51aaa6856b62d760",
    ),
    "class-balanced": (
        [16465, 49205, 20929, 39016, 49995],
        704559602,
        "ClassBalancedSampler",
        50005,
        "7936335f74ba2023d7910be13b7db824",
    ),
    "repeat factors": (
        [33028, 14776, 13475, 38760, 46788],
        3385583134,
        "RepeatFactorSampler",
        63001,
        "609643169f63e7411c31f27beb88d961",
    ),
}


@pytest.mark.parametrize("name", MAKERS)
def test_streams_and_states_are_pinned(name):
    first, checksum, kind, num_samples, fingerprint = GOLDEN[name]
    sampler = MAKERS[name]()
    assert sampler.indices(0, 5).tolist() == first
    state = {
        "version": 1,
        "sampler": kind,
        "num_samples": num_samples,
        "endless": False,
        "fingerprint": fingerprint,
        "seed": 2**63 + 5,
        "epoch": 2**40 + 3,
        "consumed": 5,
        "manual_epochs": True,
    }
    sampler.load_state_dict(state)
    assert zlib.crc32(sampler.indices().numpy().astype("<i8")) == checksum
    assert list(sampler) == sampler.indices(5).tolist()


def test_the_stream_of_sets_of_numbers_is_pinned():
    labels = [frozenset(each) for each in [{5}, {1, 9}, {2}, {5}, {3, 4}, {7}, {1, 9}]]
    assert list(ClassBalancedSampler(labels, 12)) == [2, 4, 3, 1, 5, 6, 2, 4, 5, 2, 5, 0]
