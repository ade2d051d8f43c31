import copy
import itertools
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from sampler_cases import EPOCH_SIZE, epoch_of, every_sampler, interleave, weighted
from torch.utils.data import DataLoader

from tileconv import ClassBalancedSampler, RepeatFactorSampler, WeightedSampler


@every_sampler
def test_each_pass_that_draws_gets_the_next_epoch(make):
    sampler = make()
    expected = [epoch_of(make(), epoch) for epoch in range(3)]
    assert len({tuple(epoch) for epoch in expected}) == 3
    iter(sampler), len(sampler), sampler.indices(), sampler.summary(), sampler.state_dict()
    assert list(sampler) == expected[0]
    assert next(iter(sampler)) == expected[1][0]
    assert list(sampler) == expected[2] == sampler.indices().tolist()


@every_sampler
def test_after_set_epoch_nothing_else_changes_it(make):
    sampler = make()
    made_before = iter(sampler)
    sampler.set_epoch(5)
    assert list(made_before) == list(sampler) == list(sampler) == epoch_of(make(), 5)


@every_sampler
def test_the_seed_decides_and_torch_does_not(make):
    torch.manual_seed(1)
    first = list(make(seed=3))
    before = torch.manual_seed(2).get_state()
    assert list(make(seed=3)) == first != list(make(seed=4))
    assert torch.equal(torch.get_rng_state(), before)
    assert epoch_of(make(seed=3), 1) != epoch_of(make(seed=4), 0)


def test_a_generator_is_drawn_from_once_at_construction():
    generator = torch.Generator().manual_seed(7)
    sampler, later = weighted(generator=generator), weighted(generator=generator)
    before = generator.get_state()
    assert list(sampler) == list(weighted(generator=torch.Generator().manual_seed(7)))
    assert sampler.indices().tolist() != list(later)
    assert torch.equal(generator.get_state(), before)


@every_sampler
@pytest.mark.parametrize("world", [2, 3, 130])
def test_ranks_share_one_stream_and_wrap_round(make, world):
    samplers = [make(num_replicas=world, rank=rank) for rank in range(world)]
    length = -(-EPOCH_SIZE // world)
    assert {len(sampler) for sampler in samplers} == {length}
    assert interleave(samplers) == (list(make()) * 3)[: length * world]
    assert (
        interleave([s.indices().tolist() for s in samplers]) == (list(make()) * 3)[: length * world]
    )


@every_sampler
def test_indices_is_a_slice_of_the_pass(make):
    sampler = make(num_replicas=2, rank=1)
    items = list(sampler)
    assert {type(item) for item in items} == {int}
    for start, stop in [(0, None), (3, 11), (20, 1000), (9, 4), (1000, None)]:
        part = sampler.indices(start, stop)
        assert part.dtype == torch.int64
        assert part.tolist() == items[start:stop]


@pytest.mark.parametrize(
    "sampler",
    [
        WeightedSampler(np.arange(50_000), num_replicas=3, rank=2),
        WeightedSampler(np.arange(50_000), 40_000, False, num_replicas=3, rank=2),
        ClassBalancedSampler(np.arange(100_000) % 7, num_replicas=3, rank=2),
        RepeatFactorSampler(np.linspace(0, 3, 30_000), num_replicas=3, rank=2),
    ],
)
def test_a_long_epoch_is_the_same_in_any_pieces_from_any_threads(sampler):
    whole = sampler.indices()
    starts = range(0, len(sampler), 997)[::-1]
    with ThreadPoolExecutor(4) as pool:
        pieces = list(pool.map(lambda start: sampler.indices(start, start + 997), starts))
    assert torch.equal(torch.cat(pieces[::-1]), whole)
    assert list(sampler) == whole.tolist()


@every_sampler
def test_an_endless_stream_is_the_epochs_end_to_end(make):
    stream = [item for epoch in range(6) for item in epoch_of(make(), epoch)]
    samplers = [make(endless=True, num_replicas=4, rank=rank) for rank in range(4)]
    assert samplers[1].indices(5, 50).tolist() == stream[1::4][5:50]
    assert interleave([itertools.islice(sampler, 50) for sampler in samplers]) == stream[:200]
    # The next pass starts with the first epoch that the last one didn't touch.
    assert next(iter(samplers[0])) == stream[4 * EPOCH_SIZE]
    assert samplers[0]
    with pytest.raises(TypeError, match="endless"):
        len(samplers[0])


def test_set_weights_counts_from_the_next_pass():
    sampler = WeightedSampler([1, 0, 0], 5000)
    running = iter(sampler)
    next(running)
    sampler.set_weights([0, 0, 1])
    assert set(running) == {0}
    assert list(sampler) == [2] * 5000


def test_the_default_length_follows_the_weights():
    sampler = WeightedSampler([1, 2])
    sampler.set_weights([1, 2, 3])
    assert len(sampler) == 3


@every_sampler
@pytest.mark.parametrize("protocol", [0, pickle.HIGHEST_PROTOCOL])
def test_a_copy_goes_on_like_the_original(make, protocol):
    sampler = make(seed=5, num_replicas=2, rank=1)
    next(iter(sampler))
    copies = [pickle.loads(pickle.dumps(sampler, protocol)), copy.deepcopy(sampler)]
    state, next_pass = sampler.state_dict(), list(sampler)
    for other in copies:
        assert other.state_dict() == state
        assert list(other) == next_pass


@every_sampler
@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_a_loader_sees_one_epoch_in_each_loop(make, options):
    loader = DataLoader(range(100), batch_size=8, sampler=make(), **options)
    for epoch in range(3):
        assert torch.cat(list(loader)).tolist() == epoch_of(make(), epoch)


def test_summary_gives_shares_before_and_after_and_missed_items():
    sampler = ClassBalancedSampler(["cat"] * 90 + ["dog"] * 10, num_replicas=2, rank=1)
    assert sampler.summary().splitlines() == [
        "ClassBalancedSampler, epoch 0: misses 40.0% of the items",
        "group  items   before  draws    after  missed",
        "cat       90   90.00%     50   50.00%      40",
        "dog       10   10.00%     50   50.00%       0",
        "all      100  100.00%    100  100.00%      40",
    ]


def test_summary_takes_groups():
    sampler = RepeatFactorSampler([0, 1, 1, 6])
    rows = [line.split() for line in sampler.summary(["b", "b", "b", "a"]).splitlines()[2:]]
    assert rows[:2] == [
        ["a", "1", "25.00%", "6", "75.00%", "0"],
        ["b", "3", "75.00%", "2", "25.00%", "1"],
    ]
    with pytest.raises(ValueError, match="groups has 2 entries, but there are 4 items"):
        sampler.summary([0, 1])
