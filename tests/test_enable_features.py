"""The routes by which PyTorch reaches a convolution, and its tools, under enable."""

import copy
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch._inductor import config as inductor_config
from torch.autograd.profiler import profile
from torch.nn.utils._per_sample_grad import call_for_per_sample_grads
from torch.utils.flop_counter import FlopCounterMode

import tileconv
from conv_cases import laid_out
from conv_models import (
    ENABLED_FORWARD,
    assert_close,
    assert_same_step_when_enabled,
    images,
    running_no_stock_kernel,
    small_network,
    step,
)

pytestmark = [
    pytest.mark.usefixtures("nothing_compiled_yet"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning"),
]

CAPTURES = {
    "modules": lambda model: model,
    "script": torch.jit.script,
    "trace": lambda model: torch.jit.trace(model, images()),
    "fx": torch.fx.symbolic_trace,
    "export": lambda model: torch.export.export(model, (images(),)).module(),
}


def with_batch_norm():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 4, 1))


@pytest.mark.parametrize("capture", CAPTURES.values(), ids=CAPTURES)
@pytest.mark.parametrize("captured_when", [nullcontext, tileconv.enable])
def test_a_captured_model(capture, captured_when):
    stock = small_network()
    with captured_when():
        captured = capture(stock)
        for _ in range(3):  # TorchScript's executor optimises once it has seen a few calls.
            step(captured, images())
    assert_same_step_when_enabled(captured, images(), stock)


def test_graphs_and_files_stay_stock(tmp_path):
    model, input = small_network().eval(), images()

    def graphs():
        torch.onnx.export(model, (input,), tmp_path / "model.onnx", dynamo=False)
        program = torch.export.export(model, (input,)).run_decompositions()
        traced = torch.jit.trace(model, input).inlined_graph
        kinds = [node.kind() for node in traced.nodes()]
        return program.graph_module.code, kinds, (tmp_path / "model.onnx").read_bytes()

    with tileconv.enable():
        enabled = graphs()
    assert enabled == graphs()


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_inductor(layout):
    layers = nn.Conv2d(3, 4, 3, 2, 1), nn.ConvTranspose2d(4, 2, 4, 2, 1)
    stock, input = nn.Sequential(*layers), laid_out(images(), layout)
    compiled = torch.compile(stock, fullgraph=True)
    with tileconv.enable():
        step(compiled, input)
    assert_same_step_when_enabled(compiled, input, stock)
    assert_close(step(compiled, input), step(stock, input))


def test_freezing_folds_the_norm():
    stock, input = with_batch_norm().eval(), images()
    with tileconv.enable():
        frozen = torch.jit.freeze(torch.jit.script(stock))
        with running_no_stock_kernel(ENABLED_FORWARD):
            outputs = [frozen(input) for _ in range(3)]
    assert "batch_norm" not in str(frozen.graph)
    assert_close(outputs[-1], stock(input))


@pytest.mark.parametrize(
    "optimize",
    [
        lambda model: torch.jit.optimize_for_inference(torch.jit.script(model)),
        torch.compile,
    ],
    ids=["optimize_for_inference", "inductor_freezing"],
)
def test_a_model_that_is_rewritten_for_onednn_runs_there(optimize):
    stock, input = nn.Sequential(nn.Conv2d(3, 8, 3)).eval(), images()
    with torch.no_grad(), inductor_config.patch(freezing=True):
        with tileconv.enable():
            optimized = optimize(copy.deepcopy(stock))
            optimized(input)
            with profile() as events:
                output = optimized(input)
        assert_close(output, stock(input))
    assert ENABLED_FORWARD not in {event.name for event in events.function_events}


def test_autocast():
    model, input = small_network(), images()
    with tileconv.enable(), torch.autocast("cpu"), running_no_stock_kernel():
        results = step(model, input)
    assert results[0].dtype == torch.bfloat16
    for result, exact in zip(results, step(model, input), strict=True):
        assert (result - exact).norm() < 4 * torch.finfo(torch.bfloat16).eps * exact.norm()


def test_inference_mode():
    model, input = small_network(), images()
    with tileconv.enable(), torch.inference_mode(), running_no_stock_kernel(ENABLED_FORWARD):
        output = model(input)
    assert output.is_inference()
    assert_close(output, model(input))


def test_torch_func():
    model, batch = small_network(), images(3)

    def loss(parameters, input):
        return torch.func.functional_call(model, parameters, input).square().sum()

    def transforms():
        per_sample = torch.func.vmap(torch.func.grad(loss), (None, 0))
        tangents = torch.func.jvp(model, (batch,), (batch,))
        return per_sample(dict(model.named_parameters()), batch), tangents

    with tileconv.enable(), running_no_stock_kernel():
        results = transforms()
    assert_close(results, transforms())


def test_per_sample_gradients():
    model, batch = small_network()[:3], images(3)
    with tileconv.enable("direct"), running_no_stock_kernel(ENABLED_FORWARD):
        call_for_per_sample_grads(model)(batch).square().sum().backward()
    assert_close([p.grad_sample[1] for p in model.parameters()], step(model, batch[1])[2:])


def test_torchs_flop_counters():
    model, input = small_network(), images()

    def counts():
        with FlopCounterMode(display=False) as counter:
            model(input).sum().backward()
        with torch.profiler.profile(with_flops=True) as profiler:
            model(input)
        return counter.get_total_flops(), sum(event.flops for event in profiler.key_averages())

    with tileconv.enable():
        enabled = counts()
    assert enabled == counts()
    assert min(enabled) > 0


def test_fx_quantization():
    from torch.ao.quantization import get_default_qconfig_mapping, quantize_fx

    stock, input = with_batch_norm().eval(), images()
    with tileconv.enable():
        observed = quantize_fx.prepare_fx(stock, get_default_qconfig_mapping(), (input,))
        with running_no_stock_kernel(ENABLED_FORWARD):
            expected = observed(input)
        quantized = quantize_fx.convert_fx(observed)
        assert_close(quantized(input), expected, tolerance=0.05)
    assert [layer.weight().dtype for layer in quantized.children()] == [torch.qint8] * 2
