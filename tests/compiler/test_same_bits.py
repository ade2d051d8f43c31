"""Whole networks give the same bits on any number of threads, and stock's values in float64."""

import copy
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from compiled_models import Net, Residual, assert_equal, conv, step, twins
from torch import nn

import tileconv
from conv_models import run_python

THREADS = 1, 2, 3, 16
LAYOUTS = torch.contiguous_format, torch.channels_last


def steps_on_each_thread_count(model, *inputs):
    state, before, steps = copy.deepcopy(model.state_dict()), torch.get_num_threads(), []
    try:
        for threads in THREADS:
            torch.set_num_threads(threads)
            model.load_state_dict(state)
            steps.append(step(model, *inputs))
    finally:
        torch.set_num_threads(before)
    return steps


def assert_same_bits(model, *inputs):
    first, *others = steps_on_each_thread_count(model, *inputs)
    assert_equal(others, [first] * len(others), tolerance=0)


def every_kind_of_block(m, x):
    x = F.max_pool2d(m.residual(m.stem(x)), 3, 1, 1)
    pooled = F.adaptive_avg_pool2d(x, 1)
    x = m.squeeze(pooled).sigmoid() * x
    y = m.mix(F.gelu(m.layer_norm(x.permute(0, 2, 3, 1)))).permute(0, 3, 1, 2)
    y = m.gain * y * torch.empty(len(x), 1, 1, 1).bernoulli_(0.8) + x
    y = y + m.mix(F.silu(pooled.flatten(1)))[:, :, None, None]
    y = m.last(F.silu(m.group_norm(torch.cat([x, y], 1))))
    return F.interpolate(y, scale_factor=2.0), x.mean((2, 3))


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_every_kind_of_block(layout):
    width = 22
    model = Net(
        every_kind_of_block,
        stem=nn.Sequential(conv(3, width), nn.BatchNorm2d(width), nn.ReLU6()),
        residual=Residual(conv(width, width, groups=width), nn.BatchNorm2d(width)),
        squeeze=conv(width, width, 1),
        layer_norm=nn.LayerNorm(width),
        mix=nn.Linear(width, width),
        gain=nn.Parameter(torch.randn(width, 1, 1)),
        group_norm=nn.GroupNorm(4, 2 * width),
        last=conv(2 * width, 3),
    )
    stock, compiled = twins(model.to(memory_format=layout), torch.float32)
    input = torch.randn(3, 3, 37, 41).contiguous(memory_format=layout)
    assert_same_bits(compiled, input)
    with pytest.raises(AssertionError):  # The input is large enough for torch to share it out.
        assert_same_bits(stock, input)


def check_real_network(name):
    from networks import NETWORKS

    torch.manual_seed(0)
    model = NETWORKS[name].make(name)
    for layout in LAYOUTS:
        stock, compiled = twins(model.to(memory_format=layout))
        images = torch.randn(3, 3, *[32 if name == "unet" else 96] * 2, dtype=torch.float64)
        images = images.contiguous(memory_format=layout)
        others = [torch.tensor([1, 50, 900])] if name == "unet" else []
        ours, expected = step(compiled, images, *others), step(stock, images, *others)
        # Some gradients are huge, and some are zero but for rounding.
        largest = max(g.abs().max() for g in expected["gradients"] if g is not None)
        torch.testing.assert_close(
            ours.pop("gradients"), expected.pop("gradients"), rtol=0, atol=1e-8 * largest.item()
        )
        assert_equal(ours, expected, 1e-8)
        assert_same_bits(compiled.float(), images.float(), *others)
    assert tileconv.report(compiled, images.float(), *others).endswith("threads: nothing.")


@pytest.mark.slow
@pytest.mark.skipif(not Path(sys.prefix, "tools").is_dir(), reason="`make test` installs them")
@pytest.mark.parametrize(
    "name", ["resnet18", "resnet50", "mobilenet_v2", "efficientnet_b0", "convnext_tiny", "unet"]
)
def test_real_networks(name):
    code = """
        import sys
        sys.path += sys.argv[2:]
        from test_same_bits import check_real_network
        check_real_network(sys.argv[1])
    """
    here = Path(__file__).parent
    run_python(code, name, here, here.parents[1] / "benchmarks", timeout=1200)
