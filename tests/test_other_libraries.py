"""Models and tools of requirements-tools.txt. Each test has a process of its own that sees them."""

import sys
import textwrap
from pathlib import Path

import pytest

from conv_models import run_python

TOOLS = Path(sys.prefix, "tools")

pytestmark = pytest.mark.skipif(not TOOLS.is_dir(), reason="`make test` installs these libraries")


def run_with_tools(code):
    run_python(f"import sys; sys.path.append(sys.argv[1])\n{textwrap.dedent(code)}", TOOLS)


def test_timm():
    run_with_tools("""
        import copy, importlib.util, os, pathlib, warnings
        import torch, tileconv
        from conv_models import running_no_stock_kernel, step

        # timm imports torchvision, which needs these two even if its binary is for another torch.
        folder = pathlib.Path(importlib.util.find_spec("torchvision").origin).parent
        try:
            torch.ops.load_library(next(folder.glob("_C*.so")))
        except OSError:
            schema = "(Tensor boxes, Tensor scores, float threshold) -> Tensor"
            for name in "nms", "qnms":
                torch.library.define(f"torchvision::{name}", schema)
        os.environ["HF_HUB_OFFLINE"] = "1"
        import timm

        torch.manual_seed(0)
        input = torch.randn(2, 3, 32, 32)
        for name in "efficientnet_cc_b0_4e", "nfnet_l0":
            model = timm.create_model(name, num_classes=10).eval()
            for layer in model.modules():  # Some start at zero, and would hide the layers before.
                if getattr(layer, "gain", None) is not None:
                    torch.nn.init.ones_(layer.gain)
            with tileconv.enable(), running_no_stock_kernel():
                results = step(model, input)
            for result, stock in zip(results, step(model, input), strict=True):
                assert (result - stock).norm() <= 1e-2 * stock.norm(), name

        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            tileconv.convert(model)
        _, line, remedy = str(caught[0].message).splitlines()
        assert line.startswith("  57 ScaledStdConv2d (stem.conv1, ...)"), line
        assert "tileconv.enable()" in remedy
    """)


def test_flop_counters():
    run_with_tools("""
        import thop, tileconv
        from conv_models import ENABLED_FORWARD, images, running_no_stock_kernel, small_network
        from fvcore.nn import FlopCountAnalysis

        def counts():
            model, inputs = small_network(), (images(),)
            return FlopCountAnalysis(model, inputs).total(), thop.profile(model, inputs)[0]

        with tileconv.enable(), running_no_stock_kernel(ENABLED_FORWARD):
            enabled = counts()
        assert enabled == counts() and min(enabled) > 0
    """)


def test_pt2e_quantization():
    run_with_tools("""
        import torch, tileconv
        from conv_models import ENABLED_FORWARD, assert_close, images, running_no_stock_kernel
        from torchao.quantization.pt2e import quantize_pt2e
        from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

        torch.manual_seed(0)
        model, input = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3)).eval(), images()
        config = x86.get_default_x86_inductor_quantization_config()
        with tileconv.enable():
            graph = torch.export.export(model, (input,)).module()
            graph = quantize_pt2e.prepare_pt2e(graph, x86.X86InductorQuantizer().set_global(config))
            with running_no_stock_kernel(ENABLED_FORWARD):
                graph(input)
            graph = quantize_pt2e.convert_pt2e(graph)
            output = graph(input)
        assert torch.int8 in {tensor.dtype for tensor in graph.state_dict().values()}
        assert_close(output, model(input), tolerance=0.05)
    """)
