"""Traces, exports and copies of a frozen model."""

import copy
import io
import pickle

import pytest
import torch
from compiled_models import Net, images, maps
from test_frozen_layers import assert_same
from torch import nn

import tileconv

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit", "error::torch.jit.TracerWarning")


def reloaded(save, load):
    file = io.BytesIO()
    save(file)
    return load(io.BytesIO(file.getvalue())), len(file.getvalue())


def traced(frozen):
    module = torch.jit.trace(frozen, images())
    return reloaded(lambda file: torch.jit.save(module, file), torch.jit.load)


def exported(frozen):
    any_size = torch.export.Dim.DYNAMIC
    sizes = (({0: any_size, 2: any_size, 3: any_size},),)
    program = torch.export.export(frozen, (images(2, 24, 28),), dynamic_shapes=sizes)
    return reloaded(
        lambda f: torch.export.save(program, f), lambda f: torch.export.load(f).module()
    )


@pytest.mark.parametrize("save", [traced, exported])
def test_a_saved_model_has_the_same_bits_and_each_weight_once(network, frozen, save):
    loaded, size = save(frozen)
    for input in images(3, 32, 18), images(2, 16, 16), images(4, 16, 16):
        assert torch.equal(loaded(input), frozen(input))
    assert size < 1.5 * sum(parameter.nbytes for parameter in network.parameters())
    with pytest.raises(RuntimeError, match="a frozen model has no gradients"):
        loaded(images(2).requires_grad_())


def test_an_export_refuses_sizes_for_which_its_graph_is_wrong():
    model = nn.Sequential(Net(lambda self, x: x + 1 if len(x) > 4 else x - 1))
    frozen, sizes = tileconv.freeze(model, maps(2, 3)), {"input": {0: torch.export.Dim.AUTO}}
    module = torch.export.export(frozen, (maps(3, 3),), dynamic_shapes=sizes).module()
    assert_same(module, model, maps(4, 3))
    with pytest.raises((RuntimeError, AssertionError)):
        module(maps(5, 3))
    with pytest.raises(RuntimeError, match="call it with them once before"):
        torch.jit.trace(frozen, maps(5, 3))


def test_copies_and_pickles(frozen):
    input = images()
    for twin in copy.deepcopy(frozen), pickle.loads(pickle.dumps(frozen)):
        assert torch.equal(twin(input), frozen(input))


def test_a_weight_that_was_changed_is_packed_again():
    weight, bias, input = torch.randn(16, 8), torch.randn(16), torch.randn(3, 8)
    for change in weight.neg_, bias.neg_, lambda: weight.set_(torch.randn(16, 8)), lambda: None:
        found = torch.ops.tileconv._frozen_linear(input, weight, bias, None, "none", 0.0)
        torch.testing.assert_close(found, torch.nn.functional.linear(input, weight, bias))
        change()
