"""One small sampler of each kind, for the tests of what they all promise."""

import numpy as np
import pytest

import tileconv

ITEM_COUNT = 61
EPOCH_SIZE = 53  # A prime, so that no batch size or number of ranks divides it.


def weighted(shift=0, **options):
    return tileconv.WeightedSampler(np.roll(np.arange(ITEM_COUNT), shift), EPOCH_SIZE, **options)


def without_replacement(shift=0, **options):
    return weighted(shift, replacement=False, **options)


def class_balanced(shift=0, **options):
    labels = np.roll([0] * 45 + [1] * 13 + [2] * 3, shift)
    return tileconv.ClassBalancedSampler(labels, EPOCH_SIZE, power=0.75, **options)


def repeat_factor(shift=0, **options):
    factors = np.roll([0.5] * 44 + [1.25] * 12 + [3.25] * 5, shift)
    return tileconv.RepeatFactorSampler(factors, **options)


MAKERS = [weighted, without_replacement, class_balanced, repeat_factor]
every_sampler = pytest.mark.parametrize("make", MAKERS)


def epoch_of(sampler, epoch):
    sampler.set_epoch(epoch)
    return sampler.indices().tolist()


def interleave(by_rank):
    return [item for step in zip(*by_rank, strict=True) for item in step]
