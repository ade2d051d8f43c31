"""The planner's promises, checked on its plans without running a kernel."""

import math
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from layer_table import TABLE, Layer, read_layers
from tileconv import _C

PASSES = ["forward", "input_gradient", "weight_gradient"]
LAYERS = read_layers()
OTHER_LAYERS = read_layers(Path(TABLE).with_name("other_layers.csv"))
THREAD_BYTES = 8 * 2**20
STAND_INS = ["amx_stand_in", "avx512_bf16_stand_in"]


def unfilled(shape, layout, dtype):
    """Memory that is never touched costs nothing, and beyond what there is, a view must do."""
    if torch.Size(shape).numel() > 2**28:
        return torch.empty((), dtype=dtype).expand(shape)
    if layout == "contiguous":
        return torch.empty(shape, dtype=dtype)
    return torch.empty(shape[0], *shape[2:], shape[1], dtype=dtype).movedim(-1, 1)


def plans(layer, dtype=torch.float32, isas=None, **choice):
    for layout in layer.layouts:
        input = unfilled((layer.batch, layer.c_in, *layer.input), layout, dtype)
        weight = unfilled(layer.weight_shape, layout, dtype)
        arguments = layer.stride, layer.padding, layer.dilation, layer.transposed, [0], layer.groups
        for isa in isas or _C.available_isas():
            for name in PASSES:
                yield _C.plan(name, input, weight, *arguments, isa=isa, **choice)


def assert_scratch_bounded(layer, dtype, isas=None):
    weight_bytes = torch.Size(layer.weight_shape).numel() * max(4, dtype.itemsize)
    for plan in plans(layer, dtype, isas):
        assert plan.thread_bytes <= THREAD_BYTES + 4 * weight_bytes, (layer, plan.tiles)
        assert plan.shared_bytes <= THREAD_BYTES + 5 * weight_bytes, (layer, plan.tiles)


def named(layer):
    return layer.name


@pytest.mark.parametrize("layer", LAYERS, ids=named)
def test_the_table_feeds_64_threads(layer):
    for plan in plans(layer):
        assert plan.tasks >= 64, plan.tiles


@pytest.mark.parametrize("layer", LAYERS, ids=named)
def test_batch_1_has_work_for_several_threads(layer):
    for plan in plans(replace(layer, batch=1)):
        assert plan.tasks >= 2, plan.tiles


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
def test_real_layers_take_8_mib_a_thread_at_any_size(dtype):
    isas = _C.available_isas() + STAND_INS * (dtype == torch.bfloat16)
    for layer in LAYERS + OTHER_LAYERS:
        wider = replace(layer, input=(*layer.input[:-1], 10 * layer.input[-1]))
        for scaled in (layer, replace(layer, batch=10 * layer.batch), wider):
            assert_scratch_bounded(scaled, dtype, isas)
            most = max(plan.thread_bytes for plan in plans(scaled, dtype, isas))
            assert most <= THREAD_BYTES, scaled


@st.composite
def extreme_layers(draw):
    rank = draw(st.integers(1, 3))

    def per_axis(*choices):
        square = draw(st.booleans())
        values = draw(st.tuples(*[st.sampled_from(choices)] * rank))
        return values[:1] * rank if square else values

    groups = draw(st.sampled_from([1, 1, 1, 3, 64, 2000]))
    counts = [1, 2, 3, 17, 64, 500, 8192] if groups < 64 else [1, 1, 4, 24]
    c_in, c_out = (groups * draw(st.sampled_from(counts)) for _ in range(2))
    kernel = per_axis(1, 2, 3, 3, 5, 7, 31, {1: 200_000, 2: 101, 3: 11}[rank])
    stride, dilation = per_axis(1, 1, 2, 3, 16, 45, 1000), per_axis(1, 1, 2, 300)
    padding = tuple(d * (k - 1) // 2 for k, d in zip(kernel, dilation, strict=True))
    input = tuple(n + d for n, d in zip(per_axis(1, 14, 200, 2000), dilation, strict=True))
    batch, transposed = draw(st.sampled_from([1, 64])), draw(st.booleans())
    sizes = input, kernel, stride, padding, dilation
    layer = Layer("", "", batch, c_in, c_out, *sizes, groups, transposed)
    assume(batch * c_out * math.prod(layer.output) < 2**56)
    return layer


@settings(max_examples=200)
@given(extreme_layers(), st.sampled_from([torch.float32, torch.float64]))
def test_scratch_is_bounded_for_any_layer(layer, dtype):
    assert_scratch_bounded(layer, dtype)
    assert_scratch_bounded(layer, torch.bfloat16, STAND_INS)


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("outputs", [1, 2, 5])
def test_an_input_gradient_costs_about_what_its_forward_pass_does(rank, outputs):
    """With a kernel that nearly covers the input, its lowering would be nearly all padding."""
    kernel = {1: 2**16, 2: 128, 3: 64}[rank]
    input, weight = (
        torch.empty(4, 16, *[kernel + outputs - 1] * rank),
        torch.empty(16, 16, *[kernel] * rank),
    )
    forward, gradient = (_C.plan(name, input, weight).multiplications for name in PASSES[:2])
    assert forward <= gradient <= 3**rank * forward


@pytest.mark.parametrize("inputs", [1, 3, 8])
@pytest.mark.parametrize("outputs", [8, 24, 768])
@pytest.mark.parametrize("patch", [8, 12, 16])
def test_interleaved_patches_are_not_gathered_a_channel_at_a_time(inputs, outputs, patch):
    """Lanes across positions would take one or two elements from each cache line that they read."""
    input = unfilled((1, inputs, *[4 * patch] * 3), "channels_last", torch.float32)
    weight = unfilled((outputs, inputs, *[patch] * 3), "channels_last", torch.float32)
    for isa in _C.available_isas():
        plan = _C.plan("forward", input, weight, [patch], isa=isa)
        assert not plan.reason.startswith("vectors run across positions"), (isa, plan.tiles)


def test_each_kind_of_layer_gets_its_family():
    by_name = {layer.name: layer for layer in LAYERS}
    for name, family in [
        ("resnet50/layer2.conv2", "winograd"),
        ("unet3d/enc3.conv2", "winograd"),
        ("resnet50/layer2.conv3", "direct"),
        ("convnext-t/stage3.dw", "depthwise"),
    ]:
        assert {plan.family for plan in plans(by_name[name])} == {family}, name


def test_winograd_stays_off_in_1d_and_under_direct():
    for layer in LAYERS:
        choice = {"algorithm": "direct"} if len(layer.input) > 1 else {}
        assert all(plan.family != "winograd" for plan in plans(layer, family="winograd", **choice))
