"""Training loops under other libraries, right and wrong, which run on any number of ranks."""

import copy
import functools
import warnings

import lightning
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from sampler_cases import class_balanced
from torch.utils.data import BatchSampler, DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from doc_examples import recipe

BATCH_SIZE = 4
EPOCH_COUNT = 5
ITEMS = range(100)

sampler_recipe = functools.partial(recipe, "samplers.md")


def observed(function, *arguments, **options):
    """What the call returns, and tileconv's warnings on the way."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = function(*arguments, **options)
    messages = {str(warning.message) for warning in caught}
    return result, sorted(message for message in messages if message.startswith("tileconv"))


def unbroken_and_resumed(loop, **options):
    """A run's batches, and the rest as resumed from early in epoch 2, and from epoch 3's end."""
    steps = [(batch.tolist(), copy.deepcopy(state)) for batch, state in loop(None, **options)]
    length = len(steps) // EPOCH_COUNT
    resumed = [
        (done, [batch.tolist() for batch, _ in loop(steps[done - 1][1], **options)])
        for done in (2 * length + 2, 4 * length)
    ]
    return [batch for batch, _ in steps], resumed


def prepared(loader, **configuration):
    accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(**configuration))
    return accelerator.prepare(loader)


def fabric():
    ranks = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
    strategy = "ddp" if ranks > 1 else "auto"
    made = lightning.Fabric(accelerator="cpu", strategy=strategy, devices=ranks)
    made.launch()
    return made


def behind_torchs_batch_sampler(sampler, **options):
    batches = BatchSampler(sampler, BATCH_SIZE, drop_last=False)
    return StatefulDataLoader(ITEMS, batch_sampler=batches, **options)


def stateful_from_accelerate(**options):
    loader = DataLoader(ITEMS, BATCH_SIZE, sampler=class_balanced(num_replicas=1), **options)
    return prepared(loader, use_stateful_dataloader=True)


def batch_sampler_recipe(saved, **options):
    sampler = class_balanced()
    loader = behind_torchs_batch_sampler(sampler, **options)
    return sampler_recipe("batches_and_states")(loader, sampler, EPOCH_COUNT, saved)


def fabric_recipe(saved, **options):
    to_device, sampler = fabric().to_device, class_balanced()
    loader = StatefulDataLoader(ITEMS, BATCH_SIZE, sampler=sampler, **options)
    for batch, state in sampler_recipe("batches_and_states")(loader, sampler, EPOCH_COUNT, saved):
        yield to_device(batch), state


def accelerate_recipe(saved, **options):
    sampler = class_balanced(num_replicas=1)
    loader = prepared(DataLoader(ITEMS, BATCH_SIZE, sampler=sampler, **options))
    return sampler_recipe("accelerate_batches")(loader, sampler, EPOCH_COUNT, saved)


def stateful_accelerate_recipe(saved, **options):
    loader = stateful_from_accelerate(**options)
    return sampler_recipe("stateful_accelerate_batches")(loader, EPOCH_COUNT, saved)


def with_only_the_loaders_state(saved, loader, wrap=lambda loader: loader):
    wrapped = wrap(loader)
    if saved:
        loader.load_state_dict(saved)
    for _ in range(2 if saved else EPOCH_COUNT):
        for batch in wrapped:
            yield batch, loader.state_dict()


def batch_sampler_without_the_epoch(saved):
    return with_only_the_loaders_state(saved, behind_torchs_batch_sampler(class_balanced()))


def accelerate_without_the_epoch(saved):
    return with_only_the_loaders_state(saved, stateful_from_accelerate())


def fabric_with_its_own_count(saved):
    loader = StatefulDataLoader(ITEMS, BATCH_SIZE, sampler=class_balanced())
    return with_only_the_loaders_state(saved, loader, fabric().setup_dataloaders)


RECIPES = [batch_sampler_recipe, fabric_recipe, accelerate_recipe, stateful_accelerate_recipe]
# Each with a part of the warning that it gets.
MISTAKES = {
    batch_sampler_without_the_epoch: "can't save the sampler through a BatchSampler",
    accelerate_without_the_epoch: "Save the epoch beside the loader's state",
    fabric_with_its_own_count: "of epoch 2, but now draws epoch 1 again",
}
