"""convert and revert, on models as people build them."""

import copy
import pickle
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import tileconv
from conv_models import (
    FORWARD,
    MODULE_NAMES,
    assert_close,
    assert_same_step,
    images,
    run_python,
    running_only_ours,
    small_network,
    twins,
)


class Standardized(nn.Conv2d):
    def forward(self, input):
        return self._conv_forward(input, self.weight - self.weight.mean(), self.bias)


class Cropped(nn.ConvTranspose2d):
    def forward(self, input):
        return super().forward(input)[..., 1:]


class Doubled(nn.Conv2d):
    def _conv_forward(self, input, weight, bias):
        return super()._conv_forward(input, 2 * weight, bias)


class Functional(nn.Conv2d):
    def forward(self, input):
        return F.conv2d(input, self.weight.tanh())


def pruned(layer):
    return prune.l1_unstructured(layer, "weight", 0.5)


WRAPPERS = [
    parametrizations.weight_norm,
    parametrizations.spectral_norm,
    parametrizations.orthogonal,
    nn.utils.weight_norm,
    nn.utils.spectral_norm,
    pruned,
]


def test_convert_and_revert_keep_the_objects_and_the_checkpoints(device):
    stock, ours = twins(device=device)
    parameters = list(ours.parameters())
    assert_same_step(ours, stock, images(device=device))
    stock.load_state_dict(ours.state_dict())
    ours.load_state_dict(stock.state_dict())

    assert tileconv.revert(ours) is ours
    assert [type(module) for module in ours] == [type(module) for module in stock]
    assert [vars(module).keys() for module in ours] == [vars(module).keys() for module in stock]
    assert tileconv.convert(ours) is ours
    assert list(map(id, ours.parameters())) == list(map(id, parameters))


@pytest.mark.parametrize("name", MODULE_NAMES)
def test_a_model_that_is_one_convolution(name):
    stock, ours = twins(getattr(nn, name)(2, 3, 2))
    assert type(ours) is getattr(tileconv.nn, name)
    assert_same_step(ours, stock, torch.randn(2, 2, *[4] * len(ours.kernel_size)))


def test_an_optimizer_and_hooks_from_before_keep_working():
    stock = small_network()
    ours, input, seen = copy.deepcopy(stock), images(), []
    for model in stock, ours:
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        model[0].register_forward_hook(lambda module, inputs, output: output * 2)
        model[2].register_full_backward_hook(lambda module, *_: seen.append(type(module)))
        for index in range(3):
            if model is ours and index == 1:
                tileconv.convert(model)
            optimizer.zero_grad()
            model(input).square().mean().backward()
            optimizer.step()
    assert seen == [nn.Conv2d] * 4 + [tileconv.nn.Conv2d] * 2
    assert_close(ours.state_dict(), stock.state_dict())


def test_shared_weights_and_shared_modules():
    encoder, decoder = nn.Conv2d(3, 4, 3), nn.ConvTranspose2d(4, 3, 3)
    decoder.weight = encoder.weight
    stock, ours = twins(nn.Sequential(encoder, decoder, encoder))
    assert ours[0].weight is ours[1].weight
    assert_same_step(ours, stock, images())


@pytest.mark.filterwarnings("ignore:.*weight_norm.*is deprecated")
@pytest.mark.parametrize("wrap", WRAPPERS)
@pytest.mark.parametrize("wrap_first", [True, False])
@pytest.mark.parametrize("cls", [nn.Conv2d, nn.ConvTranspose2d, Standardized])
def test_reparametrized_weights(wrap, wrap_first, cls):
    def build(convert):
        torch.manual_seed(0)
        return convert(wrap(cls(3, 4, 3))) if wrap_first else wrap(convert(cls(3, 4, 3)))

    stock, ours = build(lambda layer: layer), build(tileconv.convert)
    assert_same_step(ours, stock, images(), tolerance=1e-3)
    assert_close(ours.state_dict(), stock.state_dict())
    assert parametrize.type_before_parametrizations(tileconv.revert(ours)) is cls


def test_a_parametrization_can_be_removed_and_copies_stay_apart():
    stock, ours = twins(parametrizations.weight_norm(nn.Conv2d(3, 4, 3)))
    parametrize.remove_parametrizations(ours, "weight")
    assert type(ours) is tileconv.nn.Conv2d
    assert not isinstance(stock, tileconv.nn.Conv2d)
    input = images()
    assert_close(ours(input), stock(input))


@pytest.mark.parametrize("name", MODULE_NAMES)
def test_lazy_modules(name):
    stock, ours = twins(getattr(nn, f"Lazy{name}")(4, 2))
    input = torch.randn(2, 3, *[4] * len(ours.kernel_size))
    with running_only_ours(FORWARD):
        ours(input)
    assert type(ours) is getattr(tileconv.nn, name)
    stock.load_state_dict(ours.state_dict())
    assert_same_step(ours, stock, input)


@pytest.mark.parametrize("cls", [Standardized, Cropped, Doubled])
def test_a_subclass_keeps_its_behaviour_and_is_sped_up(cls):
    stock, ours = twins(cls(3, 4, 3))
    assert isinstance(ours, cls)
    for model in ours, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours)):
        assert_same_step(model, stock, images())
    assert type(tileconv.revert(ours)) is cls


def test_a_converted_subclass_and_its_original_script_side_by_side():
    stock, ours = map(torch.jit.script, twins(Standardized(3, 4, 3)))
    assert_same_step(ours, stock, images())
    assert "tileconv::" not in str(stock.inlined_graph)


def test_a_whole_pickled_model_loads_in_a_new_process(tmp_path):
    stock, ours = twins(nn.Sequential(Standardized(3, 3, 3), small_network()))
    torch.save([ours, stock], tmp_path / "models.pt")
    code = """
        import sys, torch
        ours, stock = torch.load(sys.argv[1], weights_only=False)
        from conv_models import assert_same_step, images
        assert_same_step(ours, stock, images())
    """
    run_python(code, tmp_path / "models.pt")


def test_a_warning_counts_the_layers_left_alone_by_class():
    model = nn.ModuleDict(
        {
            "plain": nn.Conv2d(3, 4, 3),
            "functional": Functional(3, 4, 3),
            "normed": parametrizations.weight_norm(Functional(3, 4, 3)),
            "scripted": torch.jit.script(nn.Conv2d(3, 4, 3)),
        }
    )
    with pytest.warns(UserWarning) as caught:
        tileconv.convert(model)
    assert str(caught[0].message).splitlines()[1:] == [
        "  2 Functional (functional, ...): "
        "its own forward calls neither super().forward nor _conv_forward",
        "  1 Conv2d (scripted): it is scripted; convert first, then script",
        "On CPU, tileconv.enable() runs these on tileconv's kernels as they are.",
    ]
    assert caught[0].filename == __file__
    assert (type(model.plain), type(model.functional)) == (tileconv.nn.Conv2d, Functional)


def test_converting_again_changes_the_algorithm_and_warns_of_nothing():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model = tileconv.convert(tileconv.convert(small_network()), "direct")
    assert (type(model[0]), model[0].algorithm) == (tileconv.nn.Conv2d, "direct")


def test_revert_leaves_what_torch_cannot_run():
    layer = tileconv.nn.Conv2d(3, 4, 3, stride=2, padding="same")
    with pytest.warns(UserWarning, match="'same' with a stride"):
        assert type(tileconv.revert(layer)) is tileconv.nn.Conv2d


def test_bad_arguments_leave_the_model_as_it_was():
    model = small_network()
    with pytest.raises(ValueError, match="'fastest'"):
        tileconv.convert(model, "fastest")
    with pytest.raises(TypeError, match=r"model.*OrderedDict"):
        tileconv.convert(model.state_dict())
    assert type(model[0]) is nn.Conv2d
