"""Autocast, checkpointing, inference mode, copies, per-sample gradients, determinism and DDP."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.autograd.profiler import profile
from torch.nn.utils._per_sample_grad import call_for_per_sample_grads
from torch.utils.checkpoint import checkpoint

import tileconv
from conv_cases import Case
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


class Ignored(torch.autograd.Function):
    """Passes on no gradient, as DistributedDataParallel does for an output that the loss omits."""

    forward = staticmethod(lambda ctx, tensor: tensor.clone())
    backward = staticmethod(lambda ctx, gradient: None)


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("with_tangent", [False, True])  # Forward mode has Functions of its own.
@pytest.mark.parametrize("cls", [nn.Conv2d, nn.ConvTranspose2d])
def test_an_ignored_result_gives_no_gradients(cls, with_tangent, order):
    for layer in twins(cls(3, 4, 3)):
        input = images().requires_grad_()
        with forward_ad.dual_level():
            result = layer(forward_ad.make_dual(input, images()) if with_tangent else input)
            if order == 2:
                (result,) = torch.autograd.grad(result.square().sum(), input, create_graph=True)
        Ignored.apply(result).sum().backward()
        assert [leaf.grad for leaf in [input, *layer.parameters()]] == [None] * 3


def test_a_head_that_the_loss_omits_does_not_decay_under_ddp(tmp_path):
    code = """
        import sys, torch, torch.distributed as dist
        import torch.distributed.nn
        import tileconv
        from conv_models import images

        class TwoHeads(torch.nn.ModuleList):
            def forward(self, input):
                return [head(input) for head in self]

        dist.init_process_group("gloo", f"file://{sys.argv[1]}", rank=0, world_size=1)
        used, unused = model = TwoHeads(tileconv.nn.Conv2d(3, 4, 3) for _ in range(2))
        parallel = torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
        parallel(images())[0].sum().backward()
        assert used.weight.grad is not None
        assert unused.weight.grad is None and unused.bias.grad is None
        del parallel
        dist.destroy_process_group()
    """
    run_python(code, tmp_path / "store")


@pytest.mark.parametrize("frozen", ["nothing", "input", "weight"])
@pytest.mark.parametrize("layout", ["contiguous", "channels_last", "sliced"])
@pytest.mark.parametrize("enabled", [False, True])
def test_deterministic_mode_fills_nothing_that_a_pass_writes(enabled, layout, frozen):
    case = Case((2, 3, 5, 5), (4, 3, 1, 1), layouts=(layout, layout, "contiguous"))
    input, weight, bias = tensors = case.tensors()
    input.requires_grad_(frozen != "input")
    weight.requires_grad_(frozen != "weight")
    leaves, upstream = [t for t in tensors if t.requires_grad], torch.randn(2, 4, 5, 5)
    expected = torch.autograd.grad(case.stock(*tensors), leaves, upstream)
    torch.use_deterministic_algorithms(True)
    try:
        with tileconv.enable() if enabled else nullcontext(), profile() as events:
            output = (case.stock if enabled else case.ours)(input, weight, bias)
            gradients = torch.autograd.grad(output, leaves, upstream)
    finally:
        torch.use_deterministic_algorithms(False)
    assert "aten::fill_" not in {event.name for event in events.function_events}
    assert_close(gradients, expected)


@pytest.mark.parametrize(
    "settings",
    [{"padding": 1}, {"stride": 2, "padding": "same"}, {"padding": 1, "padding_mode": "reflect"}],
)
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_per_sample_gradients(rank, settings):
    layer = getattr(tileconv.nn, f"Conv{rank}d")(2, 3, 3, **settings)
    batch = torch.randn(3, 2, *[4] * rank)
    call_for_per_sample_grads(layer)(batch).square().sum().backward()
    for index, sample in enumerate(batch):
        assert_close([p.grad_sample[index] for p in layer.parameters()], step(layer, sample)[2:])


def test_per_sample_gradients_name_the_remedy_where_torch_may_not_run_them():
    layer = tileconv.nn.Conv2d(3, 4, 3, algorithm="direct")
    with pytest.raises(NotImplementedError, match=r"revert.*enable\('direct'\)"):
        call_for_per_sample_grads(layer)(images())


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
