"""Two gloo processes on loopback cover one stream between them."""

import json
from pathlib import Path

import pytest
from sampler_cases import EPOCH_SIZE, class_balanced, epoch_of, interleave

from launching import TWO_RANKS, output_of

EPOCHS = [epoch_of(class_balanced(), epoch) for epoch in range(4)]
STEP = 8  # Two batches of four.


def padded(epochs, length):
    return [item for epoch in epochs for item in (epoch * 2)[:length]]


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    output_of(*TWO_RANKS, Path(__file__).with_name("distributed_job.py"), folder)
    ranks = [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(2)]
    return lambda name: [by_name[name] for by_name in ranks]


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


def test_under_accelerate(seen):
    def whole_batches_in_turn(by_rank):
        batches = [[items[i : i + 4] for i in range(0, len(items), 4)] for items in by_rank]
        return [item for batch in interleave(batches) for item in batch]

    assert whole_batches_in_turn(seen("accelerate")) == padded(EPOCHS[:3], 7 * STEP)
    rest = padded([EPOCHS[1][2 * STEP :]], 5 * STEP) + padded(EPOCHS[2:], 7 * STEP)
    assert whole_batches_in_turn(seen("accelerate resumed")) == rest
