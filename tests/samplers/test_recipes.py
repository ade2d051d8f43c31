"""The manual's recipes for resuming, and the warnings for loops that lack them, in one process."""

import copy
import itertools

import pytest
import torch
from loop_cases import (
    BATCH_SIZE,
    EPOCH_COUNT,
    ITEMS,
    MISTAKES,
    RECIPES,
    behind_torchs_batch_sampler,
    observed,
    prepared,
    sampler_recipe,
    unbroken_and_resumed,
)
from sampler_cases import EPOCH_SIZE, class_balanced, epoch_of
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import BatchSampler

pytestmark = pytest.mark.filterwarnings("ignore:'set_vital' is deprecated", "error:tileconv")

STREAM = [item for epoch in range(EPOCH_COUNT) for item in epoch_of(class_balanced(), epoch)]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("loop", RECIPES)
def test_a_recipe_resumes_in_mid_epoch_and_from_an_epochs_last_step(loop, workers):
    batches, resumed = unbroken_and_resumed(loop, num_workers=workers)
    assert list(itertools.chain(*batches)) == STREAM
    for done, rest in resumed:
        assert rest == batches[done:]


@pytest.mark.parametrize(("loop", "warning"), MISTAKES.items())
def test_a_loop_that_resumes_in_the_wrong_epoch_gets_a_warning(loop, warning):
    with pytest.warns(UserWarning, match="tileconv") as caught:
        unbroken_and_resumed(loop)
    assert any(warning in str(each.message) for each in caught)


def test_accelerates_count_is_caught_repeating_an_epoch_after_an_empty_pass():
    sampler = class_balanced(num_replicas=1)
    sampler.set_epoch(3)
    sampler.load_state_dict(sampler.state_dict(consumed=EPOCH_SIZE))
    loader = prepared(DataLoader(ITEMS, BATCH_SIZE, sampler=sampler))
    loader.set_epoch(sampler.epoch)
    assert list(loader) == []
    with pytest.warns(UserWarning, match="now draws epoch 3 again"):
        list(loader)


def test_torchdatas_batch_sampler_needs_no_recipe():
    loader, resumed = (
        StatefulDataLoader(ITEMS, batch_sampler=BatchSampler(class_balanced(), BATCH_SIZE, False))
        for _ in range(2)
    )
    list(loader), list(loader), next(iter(loader))
    resumed.load_state_dict(loader.state_dict())
    assert torch.cat([*resumed, *resumed]).tolist() == STREAM[2 * EPOCH_SIZE : 4 * EPOCH_SIZE][4:]


@pytest.mark.parametrize("endless", [False, True])
def test_skipping_batches_twice_gets_a_warning(endless):
    sampler = class_balanced(endless=endless)
    loader = behind_torchs_batch_sampler(sampler)
    next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    sampler.load_state_dict(sampler.state_dict())
    _, [warning] = observed(lambda: next(iter(loader)))
    assert "Load only one" in warning


def test_an_endless_sampler_resumes_behind_any_batch_sampler():
    loader, resumed = (behind_torchs_batch_sampler(class_balanced(endless=True)) for _ in range(2))
    list(itertools.islice(loader, 20))
    resumed.load_state_dict(loader.state_dict())
    assert next(iter(resumed)).tolist() == STREAM[80:84]


class Noisy(torch.utils.data.Dataset):
    def __getitem__(self, index):
        return index / 100 + torch.rand(5)


def train_with_dropout(saved, workers):
    """Yields each batch, and the checkpoint after its step."""
    model = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(5, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    if saved:
        model.load_state_dict(saved["model"])
    for batch, state in sampler_recipe("seeded_batches")(
        Noisy(), class_balanced(), 3, saved and saved["sampler"], batch_size=20, num_workers=workers
    ):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
        yield batch, {"model": copy.deepcopy(model.state_dict()), "sampler": state}


@pytest.mark.parametrize("workers", [0, 2])
def test_random_augmentation_and_dropout_resume_to_the_same_bits(workers):
    batches, checkpoints = zip(*train_with_dropout(None, workers=1), strict=True)
    assert len(torch.cat(batches).unique(dim=0)) == 3 * EPOCH_SIZE  # Though items repeat.
    for done in (3, 4):
        torch.manual_seed(done)
        *_, (_, last) = train_with_dropout(checkpoints[done - 1], workers)
        torch.testing.assert_close(last["model"], checkpoints[-1]["model"], rtol=0, atol=0)
