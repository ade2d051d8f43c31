"""Everything that sees the operators without running them: compilers, exporters and counters."""

import pickle

import onnx
import onnxruntime
import pytest
import torch
from hypothesis import given, settings
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.flop_counter import FlopCounterMode

import tileconv
from conv_cases import Case, cases
from conv_models import (
    FORWARD,
    assert_close,
    assert_same_step,
    images,
    running_only_ours,
    step,
    twins,
)


@pytest.fixture(autouse=True)
def nothing_compiled_yet():
    torch.compiler.reset()
    # A cached graph would hide a change to the operators' C++ side.
    with torch._functorch.config.patch(enable_autograd_cache=False):
        yield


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
    torch.library.opcheck(torch.ops.tileconv.convolution, (input, weight, bias, *settings))
    upstream = torch.randn_like(case.stock(input, weight), requires_grad=True)
    for mask in [True, True, True], [False, True, False]:
        arguments = upstream, input, weight, None, *settings, mask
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
