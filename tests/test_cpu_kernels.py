"""What the CPU kernels promise on layers of real size. tests/cpp covers the seams on small ones."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import tileconv
from conv_cases import ERROR_BOUNDS, REAL_DTYPES, Case, laid_out, output_and_gradients, widened
from tileconv import _C

CHANNELS_LAST = ("channels_last",) * 3
# Each has several boxes, and between them they reach every driver and kind of lanes.
LAYERS = {
    "winograd": Case((3, 48, 30, 34), (80, 48, 3, 3), padding=1),
    "winograd, large weights": Case((2, 272, 9, 9), (272, 272, 3, 3), padding=1),
    "winograd, dilated": Case((1, 64, 37, 37), (64, 64, 3, 3), 1, 2, 2, layouts=CHANNELS_LAST),
    "winograd, dilated, planar": Case((2, 48, 29, 43), (48, 48, 3, 3), 1, 3, 3),
    "winograd, one vector wide": Case((5, 16, 30, 30), (16, 16, 3, 3), padding=1),
    "winograd, 3-D": Case((1, 32, 7, 16, 16), (32, 32, 3, 3, 3), padding=1),
    "wide dilation": Case((2, 80, 33, 33), (48, 80, 3, 3), 1, 12, 12, layouts=CHANNELS_LAST),
    "transposed": Case((4, 96, 10, 10), (96, 64, 4, 4), 2, 1, transposed=True),
    "pointwise": Case((3, 200, 24, 24), (72, 200, 1, 1)),
    "pointwise, channels last": Case((3, 144, 23, 23), (96, 144, 1, 1), layouts=CHANNELS_LAST),
    "stem": Case((2, 3, 75, 75), (32, 3, 7, 7), 2, 3),
    "depthwise": Case((4, 40, 41, 41), (40, 1, 5, 5), 2, 2, groups=40),
    "depthwise, one sweep": Case((4, 48, 41, 41), (48, 1, 7, 7), 1, 3, groups=48),
    "depthwise, unpadded": Case((4, 48, 30, 30), (48, 1, 3, 3), groups=48, layouts=CHANNELS_LAST),
    "depthwise, unpadded, strided": Case(
        (2, 48, 75, 90), (48, 1, 3, 3), 2, groups=48, layouts=CHANNELS_LAST
    ),
    "narrow groups": Case((2, 80, 30, 30), (80, 4, 3, 3), 1, 1, groups=20, layouts=CHANNELS_LAST),
    "classifier": Case((5, 40, 7, 7), (72, 40, 7, 7)),
    "generator": Case((9, 100, 1, 1), (100, 48, 4, 4), transposed=True),
    "kernel near its input": Case((2, 8, 33, 33), (8, 8, 31, 31)),
    "overlap and add": Case((2, 64, 300), (64, 1, 32), 16, transposed=True, bias=False),
    "ragged frames": Case((2, 2, 9001), (40, 2, 400), 160, 30),
    "upscore": Case((2, 5, 7, 9), (5, 3, 32, 32), 16, 5, transposed=True),
    "upscore, channels last": Case(
        (2, 12, 7, 9), (12, 10, 16, 16), 8, transposed=True, layouts=CHANNELS_LAST
    ),
    "patches": Case((3, 24, 40, 48), (40, 24, 4, 4), 4, layouts=CHANNELS_LAST),
    "filter": Case((2, 1, 20_000), (1, 1, 33), padding=16),
}
each_layer = pytest.mark.parametrize("case", LAYERS.values(), ids=LAYERS)
SWEEPS = [
    ("pointwise sweep", Case((4, 16, 112, 112), (96, 16, 1, 1))),
    ("pointwise sweep", Case((8, 144, 56, 56), (24, 144, 1, 1))),
    ("depthwise sweep", Case((4, 48, 41, 41), (48, 1, 3, 3), 1, 1, groups=48)),
    ("depthwise sweep", Case((4, 48, 40, 40), (48, 1, 3, 3), 2, 1, groups=48)),
    ("depthwise sweep", Case((4, 96, 14, 14), (96, 1, 7, 7), 1, 3, groups=96)),
]
# How the notes of _C.observe begin.
METHODS = ("direct", "depthwise", "winograd", "pointwise")
OF_PLANS = (*METHODS, "tiles", "several chunks")


def operands(case, dtype=torch.float32):
    tensors = case.tensors(dtype)
    return tensors, torch.randn_like(case.ours(*tensors))


def same_bits(first, second):
    return all(torch.equal(a, b) for a, b in zip(first, second, strict=True))


def forced_passes(case, tensors, upstream, **choice):
    input, weight, bias, *_ = *(tensor.detach() for tensor in tensors), None
    settings = case.operator_arguments
    return [
        _C.forward(input, weight, bias, *settings, **choice),
        _C.input_gradient(upstream, input, weight, *settings, **choice),
        *_C.weight_gradient(upstream, input, weight, *settings, **choice),
    ]


@pytest.fixture
def restore_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@each_layer
@pytest.mark.parametrize("dtype", REAL_DTYPES, ids=str)
@pytest.mark.parametrize("positive", [False, True], ids=["signed", "positive"])
def test_relative_error_stays_in_bounds(case, dtype, positive):
    tensors, upstream = operands(case, dtype)
    if positive:  # As after a ReLU. Winograd's transforms then cancel large terms.
        tensors[0] = tensors[0].detach().abs()
    exact = output_and_gradients(case.stock, map(widened, tensors), widened(upstream))
    for isa in _C.available_isas():
        for family in (None, "winograd"):
            results = forced_passes(case, tensors, upstream, isa=isa, family=family)
            for ours, theirs in zip(results[: len(exact)], exact, strict=True):
                assert (ours - theirs).norm() <= ERROR_BOUNDS[dtype] * theirs.norm(), (isa, family)


@pytest.mark.parametrize("groups", [1, 256])
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_long_sums_of_equal_terms_stay_in_bounds(groups, layout):
    """The gradient of a mean. Equal terms round the same way each time, so their errors add up."""
    channels = 256 if groups > 1 else 32
    input = torch.full((1, 1, 1, 1), 0.7).expand(128, channels, 28, 28)
    case = Case(input.shape, (channels, channels // groups, 3, 3), 1, 1, groups=groups)
    tensors = [laid_out(input.contiguous(), layout), torch.ones(case.weight), torch.ones(channels)]
    upstream = torch.full_like(tensors[0], 1 / input.numel())
    *_, of_weight, of_bias = output_and_gradients(case.ours, tensors, upstream)
    term, taps = upstream.flatten()[0].item(), torch.tensor([27.0, 28, 27]).double()
    exact_weight = 128 * term * input[0, 0, 0, 0].item() * taps.outer(taps)
    for ours, exact in [(of_weight, exact_weight), (of_bias, 128 * 28 * 28 * term)]:
        assert (ours.double() / exact - 1).abs().max() <= ERROR_BOUNDS[torch.float32] / 2


@each_layer
def test_same_bits_on_any_number_of_threads(case, restore_threads):
    tensors, upstream = operands(case)
    results = []
    for threads in (1, 2, 3, 16, 64):
        torch.set_num_threads(threads)
        results.append(output_and_gradients(case.ours, tensors, upstream))
    assert all(same_bits(results[0], others) for others in results[1:])


@each_layer
def test_what_runs_ignores_the_number_of_threads(case, restore_threads):
    """The methods, their tiles and their chunks, which between them fix the order of each sum."""
    tensors, upstream = operands(case)
    ran = []
    for threads in (1, 5, 64):
        torch.set_num_threads(threads)
        notes = _C.observe(lambda: output_and_gradients(case.ours, tensors, upstream)).notes
        ran.append({note: count for note, count in notes.items() if note.startswith(OF_PLANS)})
    assert any(note.startswith("tiles") for note in ran[0])
    assert not all(note.startswith("tiles") for note in ran[0])
    assert ran[1:] == [ran[0]] * 2


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize("sweep, case", SWEEPS)
def test_both_gradients_come_from_one_sweep(sweep, case, layout):
    case = replace(case, layouts=(layout,) * 3)
    tensors, upstream = operands(case)
    output = case.ours(*tensors)
    upstream = laid_out(upstream.contiguous(), layout)

    def methods_for(wanted):
        seen = _C.observe(lambda: torch.autograd.grad(output, wanted, upstream, retain_graph=True))
        return [note.split(" across ")[0] for note in seen.notes if note.startswith(METHODS)]

    assert methods_for(tensors) == [sweep]
    assert sweep not in methods_for(tensors[:1]) + methods_for(tensors[1:])


def test_same_bits_when_python_threads_call_at_once():
    jobs = [(case.ours, *operands(case)) for case in LAYERS.values()]
    alone = [output_and_gradients(*job) for job in jobs]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda job: output_and_gradients(*job), jobs * 3))
    assert all(map(same_bits, alone * 3, together))


def test_same_bits_when_openmp_grants_fewer_threads(tmp_path):
    jobs = [(case, *operands(case)) for case in LAYERS.values()]
    expected = [output_and_gradients(case.ours, *others) for case, *others in jobs]
    torch.save(jobs, tmp_path / "jobs")
    script = """if True:
        import torch
        from conv_cases import output_and_gradients
        torch.set_num_threads(8)
        jobs = torch.load("jobs", weights_only=False)
        torch.save([output_and_gradients(case.ours, *others) for case, *others in jobs], "results")
    """
    paths = [str(Path(__file__).parent), str(Path(tileconv.__file__).parents[1])]
    limited = {**os.environ, "OMP_THREAD_LIMIT": "3", "PYTHONPATH": os.pathsep.join(paths)}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=limited, check=True)
    assert all(map(same_bits, expected, torch.load(tmp_path / "results")))


def test_workers_adopt_the_callers_denormal_mode(restore_threads):
    torch.set_num_threads(3)
    input, weight = torch.full((8, 16, 4096), 1e-30), torch.full((16, 16, 1), 1e-12)
    assert tileconv.conv1d(input, weight).all()
    if not torch.set_flush_denormal(True):
        pytest.skip("torch can't flush denormals on this CPU")
    try:
        flushed = tileconv.conv1d(input, weight)
    finally:
        torch.set_flush_denormal(False)
    assert not flushed.any()
    assert tileconv.conv1d(input, weight).all()


@each_layer
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_non_finite_input_reaches_just_its_windows(case, value):
    tensors, upstream = operands(case)
    input = tensors[0].detach()
    input[(0, 0, *(length // 2 for length in input.shape[2:]))] = value
    ours = output_and_gradients(case.ours, tensors, upstream)
    exact = output_and_gradients(case.stock, map(widened, tensors), widened(upstream))
    assert not ours[0].isfinite().all()
    assert same_bits([t.isfinite() for t in ours], [t.isfinite() for t in exact])


@pytest.mark.parametrize("rank, algorithm", [(1, "auto"), (2, "direct")])
def test_outputs_ignore_inputs_outside_their_window(rank, algorithm):
    """What causal and masked models need, and Winograd's rounding noise would break."""
    case = Case((2, 64, *[32] * rank), (64, 64, *[3] * rank))
    input, weight, _ = (tensor.detach() for tensor in case.tensors())
    changed = input.clone()
    changed[..., 17:] = torch.randn_like(changed[..., 17:]) * 1e4
    with tileconv.algorithm(algorithm):
        assert torch.equal(case.ours(input, weight)[..., :15], case.ours(changed, weight)[..., :15])


def resident_megabytes():
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGESIZE") / 2**20


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_stays_flat_over_changing_shapes():
    def call(first, last):
        for i in range(first, last):
            channels, groups = (4, 16, 24)[i % 3], (1, 4)[i % 2]
            input = torch.ones(1, channels, 3 + i % 41, 3 + i // 41 % 61, requires_grad=True)
            weight = torch.ones(8 + i // 2500 * 4, channels // groups, 3, 3, requires_grad=True)
            tileconv.conv2d(input, weight, groups=groups).sum().backward()

    call(0, 2500)
    before = resident_megabytes()
    call(2500, 12_500)
    assert resident_megabytes() - before < 16


@pytest.mark.slow
@pytest.mark.parametrize("groups", [1, 16])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_more_than_two_to_the_31_elements(groups, layout):
    """Takes 13 GB. The images repeat with a period of 3, and the last one is unlike any other."""
    count, shape = 2**31 // (16 * 128 * 128) + 2, (16, 128, 128)
    distinct = torch.randint(-2, 3, (4, *shape)).bfloat16()
    images = torch.empty(count, *shape, dtype=torch.bfloat16, memory_format=layout)
    for kind in range(3):
        images[kind::3] = distinct[kind]
    images[-1] = distinct[3]
    kinds = torch.arange(count) % 3
    kinds[-1] = 3
    weight = torch.randint(-1, 2, (16, 16 // groups, 3, 3)).bfloat16()
    case = Case(distinct.shape, weight.shape, padding=1, groups=groups, bias=False)
    wide = [widened(distinct), widened(weight)]
    output, input_gradient, _ = output_and_gradients(case.stock, wide, wide[0])
    repeats = kinds.bincount().view(4, 1, 1, 1)
    weight_gradient = output_and_gradients(case.stock, wide, wide[0] * repeats)[2]

    def assert_close(ours, exact):
        assert (ours - exact).norm() <= ERROR_BOUNDS[torch.bfloat16] * exact.norm()

    def assert_each_image_close(result, exact):
        for kind in range(4):
            first, *others = (kinds == kind).nonzero().flatten().tolist()
            assert_close(result[first], exact[kind])
            assert all(torch.equal(result[index], result[first]) for index in others)

    settings = case.operator_arguments
    assert images.numel() > 2**31
    assert_each_image_close(_C.forward(images, weight, None, *settings), output)
    assert_each_image_close(_C.input_gradient(images, images, weight, *settings), input_gradient)
    assert_close(_C.weight_gradient(images, images, weight, *settings)[0], weight_gradient)
