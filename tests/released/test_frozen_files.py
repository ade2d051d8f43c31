"""Frozen and compiled models that were saved earlier still open, and run on our operators."""

from pathlib import Path

import pytest
import torch

from conv_models import running_only_ours
from released.test_released import assert_compatible_schemas, exported, unpickled

FOLDER = Path(__file__).with_name("0.2.0")
FROZEN = "tileconv::_frozen_convolution", "tileconv::_frozen_expansion"

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit")


def test_schemas_only_gain_optional_arguments():
    assert_compatible_schemas(FOLDER / "frozen_schemas.txt")


@pytest.mark.parametrize(
    ("file", "load"), [("frozen_traced.pt", torch.jit.load), ("frozen_exported.pt2", exported)]
)
def test_saved_graphs(file, load):
    input, expected, _ = torch.load(FOLDER / "inference.pt")
    model = load(FOLDER / file)
    with running_only_ours(*FROZEN):
        torch.testing.assert_close(model(input), expected)


@pytest.mark.parametrize(
    ("file", "operators"),
    [("frozen_pickled.pt", FROZEN), ("compiled_pickled.pt", ["tileconv::_norm"])],
)
def test_pickles(file, operators):
    input, _, expected = torch.load(FOLDER / "inference.pt")
    model = unpickled(FOLDER / file)
    model(input)  # Capturing runs torch's operators, on fakes.
    with running_only_ours(*operators):
        torch.testing.assert_close(model(input), expected)
