"""What each release offered still holds, and what it saved still opens and runs."""

import json
import pickle
import re
from pathlib import Path

import pytest
import torch

import tileconv
from conv_models import assert_close, assert_same_step, images, running_only_ours, step
from released.make_fixtures import SAMPLERS, new_scheduler, next_rates, next_two_passes, signatures

pytestmark = [
    pytest.mark.parametrize("release", [Path(__file__).with_name("0.1.0")], ids=lambda p: p.name),
    pytest.mark.filterwarnings("ignore:`torch.jit"),
]


def unpickled(path):
    return torch.load(path, weights_only=False)


def exported(path):
    if torch.__version__ < "2.13":
        pytest.skip("it was exported with a later torch")
    return torch.export.load(path).module()


MODELS = {
    "pickled.pt": unpickled,
    "fx.pt": unpickled,
    "scripted.pt": torch.jit.load,
    "traced.pt": torch.jit.load,
    "exported.pt2": exported,
}


def test_signatures_only_gain_optional_parameters(release):
    def positional(parameters):
        return [name for name, kind, _ in parameters if kind != "KEYWORD_ONLY"]

    present = signatures()
    for name, old in json.loads((release / "signatures.json").read_text()).items():
        new = present[name]
        assert [parameter for parameter in old if parameter not in new] == [], name
        assert positional(new)[: len(positional(old))] == positional(old), name
        required = [p for p in new if p[2] is None and not p[1].startswith("VAR_")]
        assert [parameter for parameter in required if parameter not in old] == [], name


def assert_compatible_schemas(path):
    for old in map(torch._C.parse_schema, path.read_text().splitlines()):
        new = getattr(torch.ops.tileconv, old.name.removeprefix("tileconv::")).default._schema
        assert new.is_backward_compatible_with(old)


def test_schemas_only_gain_optional_arguments(release):
    assert_compatible_schemas(release / "schemas.txt")


@pytest.mark.parametrize("name", SAMPLERS)
def test_samplers(release, name):
    record = pickle.loads((release / "samplers.pkl").read_bytes())[name]
    sampler = SAMPLERS[name]()
    sampler.load_state_dict(record["state"])
    assert next_two_passes(sampler) == record["after_state"]
    sampler = pickle.loads(record["pickle"])
    assert sampler.state_dict().items() >= record["state"].items()
    assert next_two_passes(sampler) == record["after_pickle"]


def test_scheduler(release):
    record, loaded = torch.load(release / "scheduler.pt"), new_scheduler()
    loaded.load_state_dict(record["state"])
    for scheduler in loaded, pickle.loads(record["pickle"]):
        assert scheduler.state_dict()["last_epoch"] == 3
        assert next_rates(scheduler) == record["next_rates"]


@pytest.mark.parametrize("file", MODELS)
def test_models(release, file):
    input, *expected = torch.load(release / "step.pt")
    model = MODELS[file](release / file)
    with running_only_ours():
        results = step(model, input)
    assert_close(results, expected)


def test_a_pickled_subclass(release):
    layer, stock = unpickled(release / "pickled_subclass.pt"), torch.nn.Conv2d(3, 2, 3)
    layer.load_state_dict(stock.state_dict())
    assert_same_step(layer, stock, images())
    assert type(layer) is tileconv.nn.Conv2d


def test_a_pickle_that_names_a_function_or_class_by_its_module(release):
    homes = {
        "_algorithm": ["algorithm"],
        "_compare": ["compare"],
        "_convert": ["convert", "revert"],
        "_explain": ["explain"],
        "_function": ["ConvFunction"],
        "_functional": [name for name in tileconv.__all__ if re.match(r"conv.*\dd", name)],
    }
    for module, names in homes.items():
        for name in names:
            stored = f"ctileconv.{module}\n{name}\n.".encode()
            assert pickle.loads(stored) is getattr(tileconv, name)
