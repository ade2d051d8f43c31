"""Seeded chi-square tests against exact probabilities, and each sampler's guarantees."""

import itertools
import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from sampler_cases import epoch_of
from scipy import stats

from tileconv import ClassBalancedSampler, RepeatFactorSampler, WeightedSampler

quick = settings(max_examples=60, deadline=None, derandomize=True, database=None)


def assert_distributed(counts, weights):
    counts, weights = np.asarray(counts), np.asarray(weights, float)
    assert not counts[weights == 0].any()
    expected = weights[weights > 0] / weights.sum() * counts.sum()
    assert expected.min() >= 5
    assert stats.chisquare(counts[weights > 0], expected).pvalue > 1e-4


def epochs(endless_sampler, count):
    return (
        endless_sampler.indices(0, count * endless_sampler.num_samples).reshape(count, -1).numpy()
    )


def count_rows(rows, outcomes):
    counts = Counter(map(tuple, rows.tolist()))
    assert set(counts) <= set(outcomes)
    return [counts[outcome] for outcome in outcomes]


@pytest.mark.parametrize(
    "weights",
    [
        [1, 1, 1],
        [0, 10, 3, 0, 0.1],
        [0.1] * 1024,
        1 / np.arange(1, 1026),
        np.random.default_rng(0).integers(0, 4, 3000),
        [1000] + [1] * 600,
    ],
)
def test_draws_follow_the_weights(weights):
    items = WeightedSampler(weights, 500_000).indices()
    assert_distributed(np.bincount(items, minlength=len(weights)), weights)


@pytest.mark.parametrize("scale", [1e308, 5e-324])
@pytest.mark.parametrize("replacement", [True, False])
def test_the_scale_of_the_weights_does_not_matter(scale, replacement):
    sampler = WeightedSampler([scale] * 3, 1, replacement, endless=True)
    assert_distributed(np.bincount(epochs(sampler, 30_000)[:, 0]), [1, 1, 1])


@quick
@given(st.lists(st.sampled_from([0, 0.1, 1]) | st.floats(0, 1e308), min_size=1, max_size=600))
def test_the_alias_table_holds_the_exact_probabilities(weights):
    assume(any(weights))
    buckets, _ = WeightedSampler(weights)._stream.arguments()
    width = (len(weights) - 1).bit_length()
    capacity = 2 ** (62 - width)
    masses = [0] * len(weights)
    for item, bucket in enumerate(buckets.tolist()):
        kept, alias = divmod(bucket, 2**width)
        masses[item] += kept
        masses[alias] += capacity - kept
    relative = np.array(weights) / max(weights)
    found = np.array(masses, float) / (capacity * len(weights))
    np.testing.assert_allclose(found, relative / relative.sum(), rtol=1e-10, atol=1e-17)
    assert not found[np.array(weights) == 0].any()


def test_neighbouring_positions_epochs_and_seeds_are_independent():
    weights = np.array([1, 2, 3, 4])
    first = WeightedSampler(weights, 100_000).indices()
    next_seed = WeightedSampler(weights, 100_000, seed=1).indices()
    next_epoch = WeightedSampler(weights, 100_000, endless=True).indices(100_000, 200_000)
    for a, b in [(first[::2], first[1::2]), (first, next_seed), (first, next_epoch)]:
        assert_distributed(np.bincount(a * 4 + b), np.outer(weights, weights).ravel())


def test_without_replacement_every_order_has_its_exact_probability():
    weights = [5, 0, 1, 2, 0.5, 3]
    orders = list(itertools.permutations(range(6), 3))
    chances = [
        math.prod(
            weights[item] / (sum(weights) - sum(weights[taken] for taken in order[:turn]))
            for turn, item in enumerate(order)
        )
        for order in orders
    ]
    rows = epochs(WeightedSampler(weights, 3, False, endless=True), 100_000)
    assert_distributed(count_rows(rows, orders), chances)


def test_without_replacement_weights_of_any_range_keep_their_odds():
    sampler = WeightedSampler([1e-310, 1e308, 3e-310], 2, False, endless=True)
    assert_distributed(count_rows(epochs(sampler, 10_000), [(1, 0), (1, 2)]), [1, 3])


@pytest.mark.parametrize("power", [0, 0.5, 1, 2])
@pytest.mark.parametrize("num_samples", [2, 1000, 70_001])
def test_class_quotas_are_the_rounded_shares_and_even_out(power, num_samples):
    counts = np.array([700, 40, 9, 1, 250])
    labels = np.repeat(np.arange(5), counts)
    sampler = ClassBalancedSampler(labels, num_samples, power=power, endless=True)
    rows = labels[epochs(sampler, min(2000, 300_000 // num_samples))]
    quotas = np.array([np.bincount(row, minlength=5) for row in rows])
    exact = counts ** (1.0 - power) / (counts ** (1.0 - power)).sum() * num_samples
    assert np.abs(quotas - exact).max() < 1
    assert np.abs(quotas.sum(0) - exact * len(rows)).max() < 6


def test_given_shares_are_followed_and_zero_leaves_a_class_out():
    labels = np.array(list("aaaabbc"))
    sampler = ClassBalancedSampler(labels, 400, shares={"c": 3, "a": 1, "b": 0})
    assert Counter(labels[sampler.indices()]) == {"a": 100, "c": 300}


@quick
@given(
    counts=st.lists(st.integers(1, 40), min_size=1, max_size=5),
    num_samples=st.integers(1, 300) | st.just(17_000),
    power=st.floats(0, 1.5),
    first_epoch=st.sampled_from([0, 7, 2**32 - 2, 2**61 + 12345]),
)
def test_no_item_repeats_before_its_class_has_given_all(counts, num_samples, power, first_epoch):
    labels = np.random.default_rng(0).permutation(np.repeat(np.arange(len(counts)), counts))
    sampler = ClassBalancedSampler(labels, num_samples, power=power, endless=True)
    sampler.set_epoch(first_epoch)
    stream = epochs(sampler, 2 if num_samples > 300 else 12).ravel()
    for label, count in enumerate(counts):
        walk = stream[labels[stream] == label]
        # A later epoch starts somewhere inside a cycle.
        phases = range(count if first_epoch else 1)
        assert any(is_cycles(walk, count, phase) for phase in phases)


def is_cycles(walk, count, phase):
    cycle = (np.arange(len(walk)) + phase) // count
    return np.diff(np.sort(cycle * 1000 + walk)).all()


@pytest.mark.parametrize("num_samples", [10, 50_000])
def test_a_class_is_as_likely_at_any_position(num_samples):
    labels = np.array([0] * 5 + [1] * 2 + [2])
    sampler = ClassBalancedSampler(labels, num_samples, power=0, endless=True)
    classes = labels[epochs(sampler, 400_000 // num_samples)]
    for part in np.split(classes, 10, axis=1):
        assert_distributed(np.bincount(part.ravel()), [5, 2, 1])


@pytest.mark.parametrize(
    "make",
    [
        lambda size: RepeatFactorSampler(np.ones(size), endless=True),
        lambda size: ClassBalancedSampler(np.zeros(size), endless=True),
    ],
)
class TestShuffles:
    def test_all_small_permutations_are_as_likely(self, make):
        orders = list(itertools.permutations(range(4)))
        assert_distributed(count_rows(epochs(make(4), 24_000), orders), np.ones(24))

    @pytest.mark.parametrize("size", [32, 33, 64, 100])
    def test_any_two_items_are_as_likely_to_lead(self, make, size):
        rows = epochs(make(size), 8 * size * size if size < 64 else 20_000)
        assert (np.sort(rows) == np.arange(size)).all()
        assert_distributed(np.bincount(rows[:, 0]), np.ones(size))
        gaps = (rows[:, 1] - rows[:, 0]) % size
        assert_distributed(np.bincount(gaps), np.arange(size) > 0)


@quick
@given(st.lists(st.floats(0, 4) | st.sampled_from([0, 0.5, 1, 0.999]), min_size=1, max_size=80))
def test_each_item_appears_its_factor_rounded_either_way(factors):
    assume(sum(factors) > 0.51)
    sampler = RepeatFactorSampler(factors)
    assert abs(len(sampler) - math.fsum(factors)) <= 0.5 + 1e-12
    for epoch in range(5):
        counts = np.bincount(epoch_of(sampler, epoch), minlength=len(factors))
        assert counts.sum() == len(sampler)
        assert ((counts == np.floor(factors)) | (counts == np.ceil(factors))).all()


@pytest.mark.parametrize("factors", [[2.5], [3.5], [0.1] * 15, [0.1] * 25, [1.25, 1.25, 2]])
def test_the_length_is_rounded_as_python_rounds(factors):
    assert len(RepeatFactorSampler(factors)) == round(math.fsum(factors))


@pytest.mark.parametrize(
    ("factors", "means"),
    [
        ([0.2, 1.3, 2, 0.9, 3.6], [0.2, 1.3, 2, 0.9, 3.6]),
        ([2.3, 1.1, 0.8], [2.25, 1 + 0.1 / 1.2, 0.8 / 1.2]),
        ([0.95, 0.4, 5.2], [1, 2 / 3, 5 + 1 / 3]),
    ],
)
def test_only_the_fractional_parts_are_scaled_to_fit(factors, means):
    rows = epochs(RepeatFactorSampler(factors, endless=True), 20_000)
    np.testing.assert_allclose(np.bincount(rows.ravel()) / 20_000, means, atol=0.012)


def test_subsampling_can_pick_any_subset():
    rows = np.sort(epochs(RepeatFactorSampler([0.5] * 6, endless=True), 20_000))
    subsets = list(itertools.combinations(range(6), 3))
    assert_distributed(count_rows(rows, subsets), np.ones(20))
