"""Everything that sees the operators without running them: compilers, exporters and counters."""

import pickle

import onnx
import onnxruntime
import pytest
import torch
from hypothesis import given, settings
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.testing import CompileCounterWithBackend
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.utils.flop_counter import FlopCounterMode

import tileconv
from conv_cases import Case, cases, laid_out
from conv_models import (
    FORWARD,
    assert_close,
    assert_same_step,
    images,
    running_only_ours,
    step,
    twins,
)

pytestmark = pytest.mark.usefixtures("nothing_compiled_yet")


def test_inductor_with_dynamic_shapes(device):
    layers = nn.Conv2d(3, 4, 3, 2, 1), nn.Tanh(), nn.ConvTranspose2d(4, 2, 4, 2, 1)
    stock, ours = twins(nn.Sequential(*layers), device)
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend=counter)
    step(compiled, images(4, 10, 12, device))
    for shape in (4, 10, 12), (5, 15, 9):
        assert_same_step(compiled, stock, images(*shape, device))
    assert counter.frame_count == 1


@pytest.mark.parametrize("dynamic", [False, True])
def test_compile_every_kind_of_layer_with_a_frozen_one(device, dynamic):
    stock, ours = twins(device=device)
    for model in stock, ours:
        model.to(memory_format=torch.channels_last)[2].requires_grad_(False)
    compiled = torch.compile(ours, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    input = images(device=device)
    results = [
        step(model, input, [p for p in model.parameters() if p.requires_grad])
        for model in (compiled, stock)
    ]
    assert_close(*results)


def test_compile_same_padding_with_a_stride():
    layer = tileconv.nn.Conv2d(3, 4, 3, stride=2, padding="same")
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=counter)
    for input in images(2, 8, 11), images(4, 9, 14):
        assert_close(step(compiled, input), step(layer, input))
    assert counter.frame_count == 1


class Selecting(nn.Module):
    """Convolves as much of its input as the data say."""

    def __init__(self, layer, dim):
        super().__init__()
        self.layer, self.dim = layer, dim

    def forward(self, input):
        keep = input.movedim(self.dim, 0).flatten(1)[:, 0] > -0.5
        if self.dim == 0:
            return self.layer(input[keep])
        count = keep.sum().item()
        torch._check(count >= 3)
        torch._check(count <= input.size(self.dim))
        return self.layer(input.narrow(self.dim, 0, count))


@pytest.mark.parametrize("layout", ["contiguous", "channels_last", "reversed"])
@pytest.mark.parametrize("dim", [0, 2, -1])
@pytest.mark.parametrize("name", ["Conv2d", "ConvTranspose2d", "Conv3d"])
def test_export_foretells_the_strides_of_sizes_that_depend_on_data(name, dim, layout):
    stock, ours = twins(Selecting(getattr(nn, name)(3, 4, 3, 2, 1), dim))
    input = laid_out(torch.randn(6, 3, *[8] * len(stock.layer.kernel_size)), layout)
    program = torch.export.export(ours, (input,))
    output = program.module()(input)
    assert_close(output, stock(input))
    (foretold,) = program.graph.output_node().args[0]
    assert (str(foretold.meta["val"].stride(1)) == "1") == (output.stride(1) == 1)


def test_inductor_with_a_batch_that_depends_on_data():
    stock, ours = twins(Selecting(nn.Conv2d(3, 4, 3), 0))
    compiled = torch.compile(ours, fullgraph=True)
    for shift in 0, 9, -9:  # Some of the images, all, and none.
        input = laid_out(images(6) + shift, "channels_last")
        assert_close(step(compiled, input), step(stock, input), tolerance=1e-3)


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_compile_an_unbacked_height(layout):
    stock, ours = twins(nn.Sequential(nn.Conv2d(3, 4, 3, 2, 1), nn.ConvTranspose2d(4, 2, 4, 2, 1)))
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(ours, fullgraph=True, backend=counter)
    for height in 9, 14:
        input = laid_out(images(2, height), layout).requires_grad_()
        torch._dynamo.decorators.mark_unbacked(input, 2)
        results = [
            [output, *torch.autograd.grad(output.square().sum(), [input, *model.parameters()])]
            for model in (compiled, stock)
            for output in [model(input)]
        ]
        assert_close(*results)
    assert counter.frame_count == 1


def test_a_memory_budget_recomputes_as_many_convolutions_as_in_stock():
    def recomputed(model):
        counts = []

        def count(graph, inputs):
            counts.append(sum("convolution.default" in str(n.target) for n in graph.graph.nodes))
            return make_boxed_func(graph)

        backend = aot_autograd(fw_compiler=count, partition_fn=min_cut_rematerialization_partition)
        with torch._functorch.config.patch(activation_memory_budget=0.5):
            results = step(torch.compile(model, fullgraph=True, backend=backend), input)
        return counts[1], results

    layers = [layer for _ in range(8) for layer in (nn.Conv2d(3, 3, 3, padding=1), nn.GELU())]
    input = images(4, 16, 16)
    (stock_count, expected), (count, results) = map(recomputed, twins(nn.Sequential(*layers)))
    assert count == stock_count < 8
    assert_close(results, expected)


def test_compiled_autocast():
    _, ours = twins()
    compiled, input = torch.compile(ours, fullgraph=True, backend="aot_eager"), images()
    with torch.autocast("cpu"):
        assert_close(step(compiled, input), step(ours, input), tolerance=0)


@pytest.mark.parametrize("strict", [False, True])
def test_export_saved_and_loaded(device, strict, tmp_path):
    stock, ours = twins(device=device)
    sizes = dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC)
    program = torch.export.export(
        ours, (images(device=device),), dynamic_shapes=[sizes], strict=strict
    )
    torch.export.save(program, tmp_path / "model.pt2")
    loaded = torch.export.load(tmp_path / "model.pt2")
    for model in loaded.module(), loaded.run_decompositions().module():
        parameters = [model.get_parameter(name) for name, _ in stock.named_parameters()]
        input = images(3, 14, 9, device)
        with running_only_ours():
            results = step(model, input, parameters)
        assert_close(results, step(stock, input))


@pytest.mark.parametrize(
    "case",
    [
        Case((2, 4, 7), (6, 2, 3), stride=2, groups=2, layouts=("channels_last",) * 3),
        Case((2, 3, 5, 4), (3, 2, 3, 2), stride=2, output_padding=1, transposed=True, bias=False),
        Case((2, 3, 4, 4, 5), (2, 3, 2, 2, 2), layouts=("sliced", "channels_last", "contiguous")),
    ],
)
def test_opcheck(device, case):
    input, weight, bias = [*case.tensors(torch.float64, device), None][:3]
    settings = case.operator_arguments
    torch.library.opcheck(torch.ops.tileconv.convolution, (input, weight, bias, *settings, "tiled"))
    upstream = torch.randn_like(case.stock(input, weight), requires_grad=True)
    for mask in [True, True, True], [False, True, False]:
        arguments = upstream, input, weight, None, *settings, mask, "tiled"
        torch.library.opcheck(torch.ops.tileconv.convolution_backward, arguments)


@settings(max_examples=100)
@given(case=cases(channels=4, length=4))
def test_meta_results_have_the_real_sizes_and_strides(case):
    def layouts(tensors):
        output = case.ours(*tensors)
        results = output, *torch.autograd.grad(output, tensors, output)
        return [(result.shape, result.squeeze().stride()) for result in results if result.numel()]

    real = case.tensors()
    meta = [torch.empty_strided(t.shape, t.stride(), device="meta").requires_grad_() for t in real]
    assert layouts(meta) == layouts(real)


def test_fx(device):
    stock, ours = twins(device=device)
    traced = torch.fx.symbolic_trace(ours)
    for model in traced, pickle.loads(pickle.dumps(traced)):
        assert_same_step(model, stock, images(device=device))


def test_fx_through_a_function():
    def function(input, weight):
        return tileconv.conv2d(input, weight, stride=2, padding="same")

    input, weight = images(), torch.randn(4, 3, 3, 3)
    with running_only_ours(FORWARD):
        output = torch.fx.symbolic_trace(function)(input, weight)
    assert torch.equal(output, function(input, weight))


def test_flop_counter(device):
    counts = []
    for model in twins(device=device):
        with FlopCounterMode(display=False) as counter:
            model(images(device=device)).sum().backward()
        counts.append({str(op): n for op, n in counter.get_flop_counts()["Global"].items()})
    assert len(counts[0]) == 2
    assert counts[1] == {name.replace("aten", "tileconv"): n for name, n in counts[0].items()}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("dynamo", [True, False])
def test_onnx_has_standard_nodes(dynamo, tmp_path):
    stock, ours = twins()
    tail = tileconv.nn.Conv2d(2, 2, 3, stride=2, padding="same")
    path, input = str(tmp_path / "model.onnx"), images()
    torch.onnx.export(nn.Sequential(ours, tail).eval(), (input,), path, dynamo=dynamo)
    nodes = onnx.load(path).graph.node
    assert {node.domain for node in nodes} == {""}
    kinds = [node.op_type for node in nodes if "Conv" in node.op_type]
    assert kinds == ["Conv", "Conv", "Conv", "ConvTranspose", "Conv"]
    session = onnxruntime.InferenceSession(path)
    (output,) = session.run(None, {session.get_inputs()[0].name: input.numpy()})
    assert_close(torch.from_numpy(output), tail(stock(input)))
