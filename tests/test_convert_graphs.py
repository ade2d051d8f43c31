"""convert and revert on models that were captured: torch.fx, torch.export and TorchScript."""

import pickle

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import tileconv
from conv_models import assert_close, images, small_network, step

pytestmark = pytest.mark.filterwarnings("error:tileconv", "ignore:`torch.jit")


def exported(model):
    sizes = dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC)
    return torch.export.export(model, (images(2, 20, 24),), dynamic_shapes=[sizes])


CAPTURES = {
    "fx": torch.fx.symbolic_trace,
    "pickled fx": lambda model: pickle.loads(pickle.dumps(torch.fx.symbolic_trace(model))),
    "exported": lambda model: exported(model).module(),
    "unflattened": lambda model: torch.export.unflatten(exported(model)),
}


def our_operators_in(model, input):
    with torch.autograd.profiler.profile() as profile:
        model(input)
    return [event.name for event in profile.function_events if "tileconv" in event.name]


@pytest.mark.parametrize("capture", CAPTURES.values(), ids=CAPTURES)
def test_a_graph_gets_torchs_operators(capture):
    model = nn.Sequential(
        tileconv.convert(small_network()),
        tileconv.nn.Conv2d(2, 2, 3, stride=2, padding="same"),
        tileconv.nn.Conv2d(2, 2, 2, padding="same", padding_mode="circular"),
        tileconv.nn.Conv2d(2, 2, (2, 3), stride=(1, 2), padding="same", padding_mode="reflect"),
    )
    graph, input = capture(model), images(3, 22, 17)
    assert our_operators_in(graph, input)
    assert tileconv.revert(graph) is graph
    assert not our_operators_in(graph, input)
    assert "tileconv" not in getattr(graph, "code", "")
    assert_close(step(graph, input, []), step(model, input, []))


@pytest.mark.parametrize("capture", CAPTURES.values(), ids=CAPTURES)
def test_converting_a_graph_changes_its_algorithm(capture):
    model = tileconv.convert(nn.Sequential(nn.Conv2d(3, 64, 1), nn.Conv2d(64, 64, 3)))
    graph, input = capture(model), images(2, 26, 26)
    by_winograd = graph(input)
    direct = tileconv.convert(graph, "direct")(input)
    assert torch.equal(direct, tileconv.convert(model, "direct")(input))
    assert not torch.equal(direct, by_winograd)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("rank", "padding"), [(1, [0, 1]), (2, [0, 1]), (2, [0, 1, 2, 1]), (2, [1]), (3, [1, 0, 1])]
)
def test_direct_calls_of_the_operator(rank, padding, transposed):
    def function(input, weight):
        settings = [2], padding, [1], transposed, [0], 1
        return torch.ops.tileconv.convolution(input, weight, None, *settings, algorithm="direct")

    tensors = torch.randn(2, 3, *[5] * rank), torch.randn(3, 3, *[3] * rank)
    graph = tileconv.revert(make_fx(function)(*tensors))
    assert "tileconv" not in graph.code
    assert_close(graph(*tensors), function(*tensors))


def test_a_warning_counts_the_nodes_that_stay():
    def gradient(input, weight):
        return torch.autograd.grad(tileconv.conv2d(input, weight).sum(), weight)

    graph = make_fx(gradient)(images(), torch.randn(4, 3, 3, 3, requires_grad=True))
    with pytest.warns(UserWarning, match=r"1 graph node \(convolution_backward in"):
        tileconv.revert(graph)


@pytest.mark.parametrize("capture", [torch.jit.script, lambda m: torch.jit.trace(m, images())])
def test_a_warning_names_a_scripted_model(capture):
    tileconv.revert(capture(small_network()))
    with pytest.warns(UserWarning) as caught:
        tileconv.revert(nn.ModuleDict({"body": capture(tileconv.convert(small_network()))}))
    assert str(caught[-1].message).splitlines()[1:] == [
        "  1 Sequential (body): it is scripted; revert first, then script"
    ]
