"""What only a GPU shows: streams, graphs, several devices, TF32 and the hand-over to cuDNN."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tileconv
from conv_cases import REAL_DTYPES, Case, check, output_and_gradients, widened
from conv_models import run_python
from tileconv import _C

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
with_kernels = pytest.mark.skipif(not _C.has_cuda_kernels(), reason="needs a build with CUDA")

DENSE = Case((4, 64, 20, 20), (128, 64, 3, 3), padding=1)
DEPTHWISE = Case((4, 32, 20, 20), (32, 1, 7, 7), padding=3, groups=32)
TRANSPOSED = Case((4, 32, 9, 9), (32, 16, 4, 4), stride=2, padding=1, transposed=True)
each_case = pytest.mark.parametrize(
    "case", [DENSE, DEPTHWISE, TRANSPOSED], ids=["dense", "depthwise", "transposed"]
)


def step(case, tensors):
    with tileconv.algorithm("tiled"):
        return output_and_gradients(case.ours, tensors, case.ours(*tensors).detach())


def assert_same_bits(ours, theirs):
    assert all(torch.equal(one.cpu(), other.cpu()) for one, other in zip(ours, theirs, strict=True))


def kernel_names(run):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        run()
        torch.cuda.synchronize()
    return " ".join(event.key for event in profile.key_averages())


@with_kernels
@pytest.mark.parametrize("dtype", REAL_DTYPES)
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize("groups", [1, 32, 128])
def test_layers_that_fill_the_gpu_are_right_and_repeat(groups, layout, dtype):
    weight = (128, 128 // groups, 3, 3)
    case = Case((16, 128, 28, 28), weight, padding=1, groups=groups, layouts=(layout,) * 3)
    runs = []
    with tileconv.algorithm("tiled"), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for _ in range(2):
            torch.manual_seed(0)
            runs.append(check(case, dtype, "cuda"))
    assert_same_bits(*runs)


@with_kernels
@each_case
def test_kernels_queue_on_the_current_stream_and_never_wait(case):
    tensors = case.tensors(device="cuda")
    expected = step(case, tensors)
    late = [torch.zeros_like(tensor) for tensor in tensors]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        step(case, late)  # The allocator then has blocks for this stream.
        torch.cuda._sleep(10**9)  # Cycles. On another stream, a kernel would still see zeros.
        for target, source in zip(late, tensors, strict=True):
            target.copy_(source.detach())
        results = step(case, late)
        assert not torch.cuda.current_stream().query()
    torch.cuda.synchronize()
    assert_same_bits(results, expected)


@with_kernels
@each_case
def test_a_graph_replays_on_new_values(case):
    tensors = [tensor.detach() for tensor in case.tensors(device="cuda")]
    step(case, tensors)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step(case, tensors)
    for _ in range(2):
        for tensor in tensors:
            tensor.normal_()
        graph.replay()
        assert_same_bits(results, step(case, tensors))


@with_kernels
def test_a_graph_captures_the_first_call_of_a_process():
    # The capture then spans the start of our CUDA runtime, and its request for shared memory.
    code = """
        import torch, tileconv
        from conv_cases import Case

        case = Case((4, 64, 20, 20), (128, 64, 3, 3), padding=1)
        tensors = [tensor.detach() for tensor in case.tensors(device="cuda")]
        graph = torch.cuda.CUDAGraph()
        with tileconv.algorithm("tiled"):
            with torch.cuda.graph(graph):
                result = case.ours(*tensors)
            graph.replay()
            print(torch.equal(result, case.ours(*tensors)))
    """
    assert run_python(code).strip() == "True"


@with_kernels
def test_the_first_check_of_the_kernels_waits_until_a_capture_is_over():
    code = """
        import torch, tileconv
        from conv_cases import Case
        from tileconv import _C

        case = Case((4, 32, 20, 20), (32, 1, 3, 3), padding=1, groups=32)
        tensors = [tensor.detach() for tensor in case.tensors(device="cuda")]
        expected = case.stock(*tensors)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            captured = case.ours(*tensors)
        graph.replay()
        for result in (captured, case.ours(*tensors)):
            torch.testing.assert_close(result, expected)
        print(_C.count_hand_overs())
    """
    assert run_python(code).strip() == "1"


@with_kernels
@each_case
def test_each_device_runs_its_own_tensors_from_a_new_thread(case):
    tensors = case.tensors()
    expected = step(case, [tensor.cuda() for tensor in tensors])
    for index in range(torch.cuda.device_count()):
        with ThreadPoolExecutor(1) as pool:
            results = pool.submit(step, case, [tensor.cuda(index) for tensor in tensors]).result()
        for result, first in zip(results, expected, strict=True):
            assert result.device.index == index
            assert (result.cpu() - first.cpu()).norm() <= 2e-3 * first.cpu().norm()


@with_kernels
def test_tf32_follows_the_setting_for_convolutions():
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs TF32")
    tensors = DENSE.tensors(device="cuda")
    exact = DENSE.stock(*map(widened, tensors))
    for allowed, least, most in (False, 0, 1e-5), (True, 1e-4, 2e-3):
        with tileconv.algorithm("tiled"), torch.backends.cudnn.flags(True, allow_tf32=allowed):
            assert ("TF32" in tileconv.explain(*tensors[:2])) == allowed
            assert least < (widened(DENSE.ours(*tensors)) - exact).norm() / exact.norm() <= most


@with_kernels
@pytest.mark.parametrize("algorithm", ["auto", "tiled"])
@pytest.mark.parametrize("groups", [1, 4, 8, 64])
def test_explain_tells_who_runs_a_layer(groups, algorithm):
    case = Case((2, 64, 9, 9), (64, 64 // groups, 3, 3), groups=groups)
    handed_over = algorithm == "auto" and groups < 64
    tensors = case.tensors(device="cuda")
    with tileconv.algorithm(algorithm), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert ("cuDNN" in tileconv.explain(*tensors[:2], groups=groups)) == handed_over
        names = kernel_names(lambda: check(case, device="cuda"))
    assert ("tileconv::cuda" in names) != handed_over


@pytest.mark.skipif(_C.has_cuda_kernels(), reason="needs a build without CUDA")
def test_a_build_without_kernels_hands_over_with_one_warning():
    code = """
        import warnings
        from conv_cases import Case, check, torch

        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(3):
                check(Case((2, 4, 9), (4, 1, 3), groups=4), torch.float64, "cuda")
        print(sum("without CUDA" in str(warning.message) for warning in caught))
    """
    assert run_python(code).strip() == "1"
