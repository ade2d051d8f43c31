import pytest
import torch
from hypothesis import HealthCheck, settings

import tileconv

RUNS_ON_GPU = torch.cuda.is_available() and tileconv._C.has_cuda_kernels()

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")


def skip_without_torchscript(*arguments, **keywords):
    pytest.skip("torch 2.16 and later can't make or load TorchScript")


for name in "freeze", "load", "optimize_for_inference", "save", "script", "trace":
    vars(torch.jit).setdefault(name, skip_without_torchscript)


@pytest.fixture(autouse=True)
def seed():
    torch.default_generator.manual_seed(0)


@pytest.fixture
def nothing_compiled_yet():
    torch.compiler.reset()
    # A cached graph would hide a change to the operators' C++ side.
    with torch._functorch.config.patch(enable_autograd_cache=False):
        yield


@pytest.fixture
def rehearse():
    """Lets the CPU play a role, such as "gpu", in which "auto" follows a GPU's rules."""
    yield tileconv._C.rehearse
    tileconv._C.rehearse("")


@pytest.fixture(params=["cpu", "cuda"] if RUNS_ON_GPU else ["cpu"])
def device(request, rehearse):
    """Each device of this host, with nothing handed over to torch or done in TF32.

    A call that loses "tiled" on its way would test cuDNN on a GPU. So the CPU follows a GPU's rules
    here, and such a test fails without one.
    """
    rehearse("gpu")
    before = tileconv._C.count_hand_overs()
    with tileconv.algorithm("tiled"), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield request.param
    assert tileconv._C.count_hand_overs() == before, "on a GPU, this test would run cuDNN"
