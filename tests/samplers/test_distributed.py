"""Two gloo processes on loopback cover one stream between them."""

import json
from pathlib import Path

import pytest
from loop_cases import EPOCH_COUNT, MISTAKES
from sampler_cases import EPOCH_SIZE, class_balanced, epoch_of, interleave

from launching import TWO_RANKS, output_of

EPOCHS = [epoch_of(class_balanced(), epoch) for epoch in range(EPOCH_COUNT)]
STEP = 8  # Two batches of four.


def padded(epochs, length):
    return [item for epoch in epochs for item in (epoch * 2)[:length]]


def whole_batches_in_turn(by_rank):
    batches = [[items[i : i + 4] for i in range(0, len(items), 4)] for items in by_rank]
    return joined(interleave(batches))


def joined(batches):
    return [item for batch in batches for item in batch]


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    output_of(*TWO_RANKS, Path(__file__).with_name("distributed_job.py"), folder)
    return [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(2)]


@pytest.fixture
def seen(ranks):
    """Each rank's result of a run, which must have had no warning."""

    def results(name):
        assert [runs[name][1] for runs in ranks] == [[], []]
        return [runs[name][0] for runs in ranks]

    return results


def test_in_a_plain_loop(seen):
    assert interleave(seen("loop")) == padded(EPOCHS[:3], EPOCH_SIZE + 1)


@pytest.mark.parametrize("loader", ["plain", "stateful", "workers"])
def test_under_lightning(seen, loader):
    assert interleave(seen(loader)) == padded(EPOCHS[:3], EPOCH_SIZE + 1)
    assert interleave(seen(f"{loader} from epoch=1")) == padded(EPOCHS[2:3], EPOCH_SIZE + 1)


@pytest.mark.parametrize("loader", ["stateful", "workers"])
def test_lightning_resumes_from_a_step(seen, loader):
    rest = padded(EPOCHS[1:3], EPOCH_SIZE + 1)
    assert interleave(seen(f"{loader} from step=9")) == rest[2 * STEP :]
    assert interleave(seen(f"{loader} from step=14")) == rest[EPOCH_SIZE + 1 :]
    assert interleave(seen("drop_last from step=12")) == EPOCHS[2][: 6 * STEP]


@pytest.mark.parametrize("name", ["accelerate", "trainer"])
def test_under_accelerate_and_hugging_faces_trainer(seen, name):
    assert whole_batches_in_turn(seen(name)) == padded(EPOCHS[:3], 7 * STEP)


@pytest.mark.parametrize("step", [9, 14])
def test_hugging_faces_trainer_resumes_from_a_step(seen, step):
    rest = padded(EPOCHS[:3], 7 * STEP)[step * STEP :]
    assert whole_batches_in_turn(seen(f"trainer from {step}")) == rest


@pytest.mark.parametrize(
    ("name", "in_turn", "length"),
    [
        ("batch_sampler_recipe", interleave, EPOCH_SIZE + 1),
        ("fabric_recipe", interleave, EPOCH_SIZE + 1),
        ("accelerate drop_last", whole_batches_in_turn, 6 * STEP),
        ("stateful_accelerate_recipe", whole_batches_in_turn, 7 * STEP),
        ("accelerate workers", whole_batches_in_turn, 7 * STEP),
    ],
)
def test_a_recipe_resumes_in_mid_epoch_and_from_an_epochs_last_step(seen, name, in_turn, length):
    assert in_turn([joined(batches) for batches, _ in seen(name)]) == padded(EPOCHS, length)
    for batches, resumed in seen(name):
        assert [rest for _, rest in resumed] == [batches[done:] for done, _ in resumed]


def test_accelerate_fills_up_a_resumed_epoch_from_where_it_resumed(seen):
    in_epoch_2, after_epoch_3 = (
        whole_batches_in_turn([joined(resumed[at][1]) for _, resumed in seen("accelerate_recipe")])
        for at in range(2)
    )
    assert in_epoch_2 == padded([EPOCHS[2][2 * STEP :]], 5 * STEP) + padded(EPOCHS[3:], 7 * STEP)
    assert after_epoch_3 == padded(EPOCHS[4:], 7 * STEP)


@pytest.mark.parametrize(
    ("name", "warning"),
    [
        ("sharded twice", "num_replicas=1"),
        ("dispatched", "num_replicas=1"),
        ("trainer sharded twice", "num_replicas=1"),
        ("trainer without set_epoch", "training is in epoch 1, but"),
        ("lightning without set_epoch", "training is in epoch 2, but"),
        *((loop.__name__, warning) for loop, warning in MISTAKES.items()),
    ],
)
def test_a_loop_that_loses_or_repeats_items_gets_a_warning(ranks, name, warning):
    _, warnings = ranks[0][name]
    assert any(warning in each for each in warnings), warnings
