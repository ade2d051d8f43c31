"""Autocast, checkpointing, inference mode, copies and DistributedDataParallel."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import tileconv
from conv_models import (
    FORWARD,
    assert_close,
    assert_same_step,
    images,
    run_python,
    running_only_ours,
    step,
    twins,
)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(device, dtype):
    (stock, ours), input = twins(device=device), images(device=device)
    with torch.autocast(device, dtype), running_only_ours():
        output, *gradients = results = step(ours, input)
    assert output.dtype == dtype
    assert {gradient.dtype for gradient in gradients} == {torch.float32}
    for result, exact in zip(results, step(stock, input), strict=True):
        assert (result - exact).norm() < 4 * torch.finfo(dtype).eps * exact.norm()


def test_autocast_leaves_float64_alone(device):
    stock, ours = (model.double() for model in twins(device=device))
    with torch.autocast(device, torch.bfloat16):
        assert_same_step(ours, stock, images(device=device).double(), tolerance=1e-10)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(device, reentrant):
    (stock, ours), input = twins(device=device), images(device=device).requires_grad_()
    with running_only_ours():
        checkpoint(ours, input, use_reentrant=reentrant).square().sum().backward()
    assert_close([leaf.grad for leaf in [input, *ours.parameters()]], step(stock, input)[1:])


def test_inference_mode(device):
    stock, ours = twins(device=device)
    with torch.inference_mode():
        input = images(device=device)
        with running_only_ours(FORWARD):
            output = ours(input)
        assert output.is_inference()
        assert_close(output, stock(input))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copies(device, clone):
    stock, ours = twins(device=device)
    copied = clone(tileconv.convert(ours, "direct"))
    assert copied[0].algorithm == "direct"
    assert_same_step(copied, stock, images(device=device))


def test_changing_a_saved_tensor_in_place_is_caught():
    layer, input = tileconv.nn.Conv2d(3, 4, 3), images()
    output = layer(input).relu_()
    input.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


def test_distributed_data_parallel(tmp_path):
    code = """
        import sys, warnings, torch, torch.distributed as dist
        import torch.distributed.nn  # Before the group is made: examples/train.py says why.
        from conv_models import assert_close, images, running_only_ours, step, twins

        warnings.filterwarnings("error", "Grad strides do not match")
        rank = int(sys.argv[2])
        dist.init_process_group("gloo", f"file://{sys.argv[1]}", rank=rank, world_size=2)
        torch.manual_seed(0)
        (stock, ours), batch = twins(), images(4)
        ours.to(memory_format=torch.channels_last)
        parallel = torch.nn.parallel.DistributedDataParallel(ours)
        with running_only_ours():
            (2 * parallel(batch[rank::2]).square().sum()).backward()
        assert_close([parameter.grad for parameter in ours.parameters()], step(stock, batch)[2:])
        del parallel  # It holds the group.
        dist.destroy_process_group()
    """
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda rank: run_python(code, tmp_path / "store", rank), range(2)))
