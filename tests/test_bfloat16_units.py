"""AVX512-BF16 and AMX: their stand-ins, and the units themselves where this host has them.

tests/cpp covers the seams, the stand-ins' faults, and the fall-back from a unit that fails.
"""

import copy
import sys
from dataclasses import replace

import pytest
import torch
from torch import nn

import tileconv
from conv_cases import ERROR_BOUNDS, Case, laid_out, output_and_gradients, widened
from launching import PYTHON, output_of
from layer_table import read_layers
from test_cpu_kernels import forced_passes, operands, restore_threads, same_bits  # noqa: F401
from test_cpu_plans import STAND_INS, THREAD_BYTES, plans
from tileconv import _C

REAL_UNITS = [isa for isa in _C.available_isas() if isa in ("amx", "avx512_bf16")]
METHODS = {"direct in pairs", "direct sums in pairs"}
ON_UNIT = {"family": "direct", "vectors": "channels"}
# They have several boxes, blocks of outputs or chunks.
LAYERS = {
    "dense": Case((2, 48, 30, 34), (40, 48, 3, 3), padding=1),
    "deep": Case((1, 600, 5, 5), (72, 600, 3, 3), padding=1),
    "pointwise": Case((3, 96, 23, 23), (168, 96, 1, 1)),
    "strided": Case((3, 33, 29, 29), (64, 33, 3, 3), 2, 1),
    "stem": Case((2, 3, 61, 61), (32, 3, 7, 7), 2, 3),
    "transposed": Case((2, 64, 10, 10), (64, 48, 4, 4), 2, 1, transposed=True),
}


@pytest.fixture(params=STAND_INS + REAL_UNITS)
def isa(request):
    input, weight, _ = LAYERS["pointwise"].tensors(torch.bfloat16)
    plan = _C.plan("forward", input, weight, isa=request.param, **ON_UNIT)
    if request.param == "amx" and not plan.tiles.endswith("AMX"):
        pytest.skip("AMX is refused here; cpu_differential fails if that is for a wrong result")
    return request.param


def passes_on_unit(isa, case, tensors, upstream):
    results = []
    notes = _C.observe(
        lambda: results.extend(forced_passes(case, tensors, upstream, isa=isa, **ON_UNIT))
    ).notes
    assert notes.keys() >= METHODS
    return results


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize("case", LAYERS.values(), ids=LAYERS)
@pytest.mark.usefixtures("restore_threads")
def test_sums_round_once_to_the_same_bits_on_any_number_of_threads(isa, case, layout):
    case = replace(case, layouts=(layout,) * 3)
    tensors, upstream = operands(case, torch.bfloat16)
    upstream = laid_out(upstream, layout)
    torch.set_num_threads(1)
    results = passes_on_unit(isa, case, tensors, upstream)
    exact = output_and_gradients(case.stock, map(widened, tensors), widened(upstream))
    for ours, theirs in zip(results, exact, strict=True):
        assert (ours - theirs).norm() <= ERROR_BOUNDS[torch.bfloat16] * theirs.norm()
        # Only a sum that lies next to a tie may round the other way.
        assert (ours != theirs.bfloat16()).sum() <= 1 + ours.numel() // 100
    torch.set_num_threads(16)
    assert same_bits(results, passes_on_unit(isa, case, tensors, upstream))


def test_subnormals_are_flushed_on_a_unit_alone(isa):
    weight = torch.ones(32, 32, 1, dtype=torch.bfloat16)
    tiny = torch.finfo(torch.bfloat16).tiny
    for value, expected in (tiny, 32 * tiny), (tiny / 2, 0):
        input = torch.full((1, 32, 40), value, dtype=torch.bfloat16)
        assert (_C.forward(input, weight, None, isa=isa, **ON_UNIT) == expected).all()
        assert (_C.forward(input, weight, None, isa=_C.available_isas()[-1]) == 32 * value).all()


def chosen_units(name, isa):
    layer = next(layer for layer in read_layers() if layer.name == name)
    return {"pairs" in plan.reason.split(";")[0] for plan in plans(layer, torch.bfloat16, [isa])}


def test_wide_pointwise_layers_take_a_unit_where_there_is_one_and_depthwise_ones_never():
    for isa in STAND_INS + _C.available_isas():
        if isa != "amx":  # Which may be refused.
            for name in "resnet50/layer2.conv3", "resnet50/layer3.conv1":
                assert chosen_units(name, isa) == {isa in STAND_INS + REAL_UNITS}, (isa, name)
        assert chosen_units("convnext-t/stage3.dw", isa) == {False}


@pytest.mark.parametrize("isa", STAND_INS)
def test_real_layers_feed_many_threads_from_little_scratch(isa):
    for layer in read_layers():
        for plan in plans(layer, torch.bfloat16, [isa]):
            assert plan.tasks >= 32, (layer.name, plan.tiles)
            assert plan.thread_bytes <= THREAD_BYTES, (layer.name, plan.tiles)


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(64, 96, 3, 2, 1), nn.BatchNorm2d(96), nn.SiLU(), nn.Conv2d(96, 128, 1)
        )
        self.head = nn.Linear(128, 160)

    def forward(self, images):
        return self.head(self.features(images).permute(0, 2, 3, 1))


def go_through_each_door():
    """In a process whose default instruction set has a unit."""
    stock, images = Network(), torch.randn(4, 64, 24, 24)
    upstream = torch.randn(4, 12, 12, 160)

    def step(model, dtype=torch.float32):
        results, input = [], images.to(dtype, copy=True).requires_grad_()

        def run():
            with torch.autocast("cpu", torch.bfloat16):
                output = model(input)
            wanted = [input, *(p for p in model.parameters() if p.dim() > 1)]
            results.extend([output, *torch.autograd.grad(output, wanted, upstream.to(output))])

        notes = _C.observe(run).notes
        return results, [notes.get(method, 0) for method in sorted(METHODS)]

    exact, _ = step(copy.deepcopy(stock).double(), torch.float64)
    with tileconv.enable():
        enabled = step(stock)
    converted = step(tileconv.convert(copy.deepcopy(stock)))
    compiled = step(tileconv.compile(copy.deepcopy(stock)))
    for (results, counts), layers in (enabled, 2), (converted, 2), (compiled, 3):
        assert counts == [2 * layers, layers]
        for ours, theirs in zip(results, exact, strict=True):  # After several roundings.
            assert (ours - theirs).norm() <= 4 * ERROR_BOUNDS[torch.bfloat16] * theirs.norm()

    served = copy.deepcopy(stock).eval().bfloat16()
    frozen, outputs = tileconv.freeze(served, images.bfloat16()), []
    notes = _C.observe(lambda: outputs.append(frozen(images.bfloat16()))).notes
    assert (notes["direct in pairs"], notes.get("weights packed")) == (3, None)
    theirs = served.double()(images.bfloat16().double())
    assert (outputs[0] - theirs).norm() <= 4 * ERROR_BOUNDS[torch.bfloat16] * theirs.norm()


@pytest.mark.parametrize("isa", STAND_INS[:1] + REAL_UNITS, indirect=True)
def test_enable_convert_compile_and_freeze_reach_the_unit(isa):
    script = f"""if True:
        import os, sys
        os.environ["TILECONV_ISA"] = {isa!r}
        sys.path[:0] = {sys.path!r}
        import torch, test_bfloat16_units
        torch.manual_seed(0)
        test_bfloat16_units.go_through_each_door()
        print(test_bfloat16_units._C.default_isa())
    """
    assert output_of(*PYTHON, "-c", script).strip() == isa
