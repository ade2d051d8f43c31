import io
import itertools

import numpy as np
import pytest
import torch
from sampler_cases import EPOCH_SIZE, MAKERS, class_balanced, epoch_of, every_sampler, interleave
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from tileconv import WeightedSampler

pytestmark = pytest.mark.filterwarnings("ignore:'set_vital' is deprecated", "error:tileconv")


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    assert file.tell() < 5000
    file.seek(0)
    return torch.load(file)


def loaded(sampler, state):
    sampler.load_state_dict(through_a_file(state))
    return sampler


def after_one_epoch(sampler):
    list(sampler)
    return sampler


@every_sampler
@pytest.mark.parametrize("drawn", [1, 20, EPOCH_SIZE])
def test_the_next_pass_is_the_rest_and_then_epochs_go_on(make, drawn):
    sampler = after_one_epoch(make(seed=np.int64(-9)))
    running = iter(sampler)
    list(itertools.islice(running, drawn))
    resumed = loaded(make(), sampler.state_dict())
    assert resumed.state_dict() == sampler.state_dict()
    assert list(resumed) == list(running)
    assert list(resumed) == list(sampler)


@every_sampler
@pytest.mark.parametrize("consumed", [None, 0])
def test_a_state_between_passes_resumes_with_the_next_epoch(make, consumed):
    state = after_one_epoch(make()).state_dict(consumed)
    assert list(loaded(make(), state)) == epoch_of(make(), 1)


@every_sampler
def test_set_epoch_keeps_the_position_only_in_the_saved_epoch(make):
    sampler = make()
    whole = epoch_of(sampler, 4)
    state = sampler.state_dict(consumed=10)
    resumed = loaded(make(), state)
    resumed.set_epoch(4)
    assert list(resumed) == whole[10:]
    with pytest.warns(UserWarning, match="after 10 samples of epoch 4, but now draws epoch 4"):
        assert list(resumed) == whole
    loaded(resumed, state).set_epoch(5)
    assert list(resumed) == epoch_of(make(), 5)
    assert list(loaded(resumed, state)) == whole[10:]


@every_sampler
def test_a_plain_loader_that_draws_ahead_resumes_from_consumed(make):
    sampler = after_one_epoch(make())
    batches = iter(DataLoader(range(100), 8, sampler=sampler, num_workers=1, prefetch_factor=9))
    seen = [*next(batches).tolist(), *next(batches).tolist()]
    resumed = loaded(make(), sampler.state_dict(consumed=16))
    assert seen + list(resumed) == epoch_of(make(), 1)


@every_sampler
@pytest.mark.parametrize(("before", "after"), [(2, 3), (4, 1), (1, 5)])
@pytest.mark.parametrize("endless", [False, True])
def test_another_number_of_ranks_goes_on_with_the_stream(make, before, after, endless):
    old = [make(num_replicas=before, rank=rank, endless=endless) for rank in range(before)]
    seen = interleave([itertools.islice(sampler, 7) for sampler in old])
    state = old[0].state_dict()
    assert all(sampler.state_dict() == state for sampler in old)
    new = [make(num_replicas=after, rank=rank, endless=endless) for rank in range(after)]
    seen += interleave([itertools.islice(loaded(sampler, state), 60) for sampler in new])
    if endless:
        assert seen == make(endless=True).indices(0, 7 * before + 60 * after).tolist()
    else:
        assert EPOCH_SIZE <= len(seen) < EPOCH_SIZE + after
        assert seen == (list(make()) * 2)[: len(seen)]


def checkpoints_of_a_run(loader, first_epoch, manual):
    """Yields each batch or None at an epoch's end, and the epoch that a resume would start at."""
    for epoch in range(first_epoch, 3):
        if manual:
            loader.sampler.set_epoch(epoch)
        for batch in loader:
            yield torch.as_tensor(batch).tolist(), epoch
        yield None, epoch + 1


@pytest.mark.parametrize("manual", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 20},
        {"batch_size": EPOCH_SIZE},
        {"batch_size": None},
        {"batch_size": 20, "num_workers": 2},
        {"batch_size": EPOCH_SIZE, "num_workers": 1},
        {"batch_size": 20, "num_workers": 1, "drop_last": True, "persistent_workers": True},
        {"batch_size": 20, "num_workers": 1, "snapshot_every_n_steps": 2},
    ],
    ids=str,
)
def test_a_stateful_loader_resumes_at_any_step(options, manual):
    def make_loader():
        return StatefulDataLoader(range(100), sampler=class_balanced(), **options)

    loader = make_loader()
    states, steps = [loader.state_dict()], [(None, 0)]
    for step in checkpoints_of_a_run(loader, 0, manual):
        states.append(loader.state_dict())
        steps.append(step)
    opening = np.ravel(steps[-len(loader) - 1][0]).tolist()
    assert opening == epoch_of(class_balanced(), 2)[: len(opening)]

    epoch_length = len(loader) + 1
    for at in {0, 1, epoch_length + 1, 2 * epoch_length - 1, 2 * epoch_length}:
        resumed = make_loader()
        resumed.load_state_dict(through_a_file(states[at]))
        assert list(checkpoints_of_a_run(resumed, steps[at][1], manual)) == steps[at + 1 :]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stateful_loader_saved_at_its_last_batch_follows_set_epoch(workers):
    loader, resumed = (
        StatefulDataLoader(range(100), 20, sampler=class_balanced(), num_workers=workers)
        for _ in range(2)
    )
    list(itertools.islice(loader, 3))
    resumed.load_state_dict(loader.state_dict())
    resumed.sampler.set_epoch(1)
    assert torch.cat(list(resumed)).tolist() == epoch_of(class_balanced(), 1)


@every_sampler
def test_an_endless_stateful_loader_resumes_on_another_rank(make):
    def make_loader(rank):
        sampler = make(endless=True, num_replicas=2, rank=rank)
        return StatefulDataLoader(range(100), 10, sampler=sampler, num_workers=1)

    loader, resumed = make_loader(0), make_loader(1)
    list(itertools.islice(loader, 7))
    resumed.load_state_dict(through_a_file(loader.state_dict()))
    expected = make(endless=True).indices(0, 200)[141::2]
    assert torch.equal(torch.cat(list(itertools.islice(resumed, 3))), expected)


def assert_refused(make, state, message):
    sampler = loaded(make(seed=1), make(seed=1).state_dict(consumed=3))
    before = sampler.state_dict()
    with pytest.raises((TypeError, ValueError), match=message):
        sampler.load_state_dict(state)
    assert sampler.state_dict() == before
    assert list(sampler) == list(make(seed=1))[3:]


@every_sampler
def test_a_foreign_state_is_refused_and_changes_nothing(make):
    assert_refused(make, make(shift=1).state_dict(), "other weights")
    assert_refused(make, make(endless=True).state_dict(), "endless=True")
    assert_refused(make, WeightedSampler([1]).state_dict(), "was saved with")
    assert_refused(make, {"last_epoch": 3}, "not the state of a tileconv sampler")
    assert_refused(make, None, "a dict, not a NoneType")
    assert_refused(make, make().state_dict() | {"version": 2}, "version 2")
    for other in set(MAKERS) - {make}:
        assert_refused(make, other().state_dict(), "was saved")


@pytest.mark.parametrize("key", class_balanced().state_dict())
def test_a_damaged_state_is_refused_and_changes_nothing(key):
    state = class_balanced().state_dict(consumed=9)
    for value in [None, -1, 2**70, 1.5, [], torch.ones(2)]:
        assert_refused(class_balanced, state | {key: value}, key)
    del state[key]
    assert_refused(class_balanced, state, key)


def test_a_state_follows_set_weights():
    sampler = WeightedSampler([1, 2, 3])
    old = sampler.state_dict()
    sampler.set_weights([3, 2, 1])
    with pytest.raises(ValueError, match="other weights"):
        sampler.load_state_dict(old)
    assert list(loaded(WeightedSampler([3, 2, 1]), sampler.state_dict())) == list(sampler)


def test_consumed_may_count_the_wrapped_round_but_no_more():
    sampler = class_balanced(num_replicas=4, rank=0)
    assert list(loaded(class_balanced(), sampler.state_dict(consumed=56))) == []
    with pytest.raises(ValueError, match="consumed must be from 0 to 56, but is 57"):
        sampler.state_dict(consumed=57)
