"""A compiled model with the rest of torch's training features."""

import copy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from compiled_models import (
    Net,
    assert_equal,
    assert_same_step,
    block,
    check,
    classifier,
    conv,
    forward_operators,
    maps,
    operators_run,
    ours_in,
    step,
    twins,
)
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint, checkpoint_sequential
from torch.utils.flop_counter import FlopCounterMode

from conv_models import run_python


def test_autocast():
    stock, compiled = twins(classifier(), torch.float32)
    exact, input = copy.deepcopy(stock), maps(8, 4, 12, 12, dtype=torch.float32)
    with torch.autocast("cpu"):
        ours, theirs = step(compiled, input), step(stock, input)
        assert "_norm_convolution" in ours_in(forward_operators(compiled, input))
    assert ours["outputs"][0].dtype == torch.bfloat16
    assert_equal(ours["outputs"], theirs["outputs"], 0.05)
    expected = torch.cat([g.flatten() for g in step(exact, input)["gradients"]])
    errors = [
        (torch.cat([g.flatten() for g in r["gradients"]]) - expected).norm() for r in (ours, theirs)
    ]
    assert errors[0] <= 2 * errors[1]


def test_distributed_data_parallel(tmp_path):
    code = """
        import copy, sys, torch, torch.distributed as dist
        import torch.distributed.nn
        sys.path.append(sys.argv[3])
        from compiled_models import *
        from torch.nn.parallel import DistributedDataParallel

        rank = int(sys.argv[2])
        dist.init_process_group("gloo", f"file://{sys.argv[1]}", rank=rank, world_size=2)
        stock, compiled = twins(nn.Sequential(conv(4, 128), conv(128, 128), conv(128), block()))
        small_buckets = {"bucket_cap_mb": 1}  # torch.compile cuts its graph at each.
        models = [DistributedDataParallel(m, **small_buckets) for m in (stock, compiled)]
        by_backend = torch.compile(copy.deepcopy(stock), backend="tileconv")
        models.append(DistributedDataParallel(by_backend, **small_buckets))
        batch = maps(4, 4, 6, 5)[rank::2]
        for _ in range(2):
            expected, *results = [step(model, batch) for model in models]
            assert_equal(results, [expected] * 2)
        assert "_norm_convolution" in ours_in(forward_operators(models[1], batch))
        assert ours_in(forward_operators(models[2], batch))
        del models  # They hold the group.
        dist.destroy_process_group()
    """
    folder = Path(__file__).parent
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda rank: run_python(code, tmp_path / "store", rank, folder), range(2)))


def noisy_block():
    return nn.Sequential(block(), nn.Dropout(0.5), conv())


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_is_fused_and_runs_again_with_the_same_masks(reentrant):
    def function(m, x):
        for _ in range(2):
            x = checkpoint(m.a, x, use_reentrant=reentrant)
        return x

    stock, compiled = twins(Net(function, a=noisy_block()))
    assert assert_same_step(stock, compiled, maps())["_norm_convolution"] == 2
    output = compiled(maps().requires_grad_().clone())
    with operators_run() as counts:
        output.sum().backward()
    assert ours_in(counts)["_norm_convolution"] == 2


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_a_compiled_model_or_around_a_break(reentrant):
    def broken(m, x):
        def inner(x):
            torch._dynamo.graph_break()
            return m.a(x)

        return checkpoint(inner, m.a(x), use_reentrant=reentrant)

    check(Net(broken, a=noisy_block()))
    stock, compiled = (
        Net(lambda m, x: checkpoint(m.a, x, use_reentrant=reentrant), a=model)
        for model in twins(noisy_block())
    )
    assert assert_same_step(stock, compiled, maps())["_norm_convolution"] == 1


def test_checkpoint_sequential():
    model = Net(
        lambda m, x: checkpoint_sequential(m.a, 2, x, use_reentrant=False),
        a=nn.Sequential(noisy_block(), block()),
    )
    assert check(model) == {"convolution": 3, "_norm_convolution": 2}


class Exp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, input):
        ctx.save_for_backward(output := input.exp())
        return output

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0]


HOOKS_REACH_SECOND_DERIVATIVES = bool(torch.__version__ >= "2.13")


def with_a_custom_function(m, x):
    y = Exp.apply(m.a(x))
    if HOOKS_REACH_SECOND_DERIVATIVES:
        y.register_hook(lambda gradient: 2 * gradient)
    return m.b(y)


@pytest.mark.parametrize(
    "make", [classifier, lambda: Net(with_a_custom_function, a=conv(), b=block())]
)
def test_a_gradient_penalty(make):
    def penalised(model, input):
        input = input.detach().requires_grad_()
        (gradient,) = torch.autograd.grad(model(input).square().sum(), input, create_graph=True)
        gradient.square().sum().backward()
        return input.grad, [p.grad for p in model.parameters()], list(model.buffers())

    stock, compiled = twins(make())
    assert_equal(penalised(compiled, input := maps()), penalised(stock, input), 1e-7)
    assert "_norm_convolution" in assert_same_step(stock, compiled, input)


def test_forward_mode_torch_func_and_dispatch_modes():
    def results(model):
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(model(forward_ad.make_dual(input, direction))).tangent
        leaf, upstream = input.clone().requires_grad_(), torch.stack([input, direction])
        batched = torch.autograd.grad(model(leaf), leaf, upstream, is_grads_batched=True)
        with FlopCounterMode(display=False) as counter:
            model(input)
        by_func = torch.func.vmap(torch.func.grad(lambda x: model(x[None]).square().sum()))(input)
        return tangent, batched, by_func, counter.get_total_flops()

    input, direction = maps(), maps()
    stock, compiled = twins(block().eval())
    assert_equal(results(compiled), results(stock))


def test_torch_func_inside_the_model():
    model = Net(lambda m, x: m.a(torch.func.vmap(m.a)(m.a(x))), a=conv())
    assert check(model)["convolution"] == 3


def test_parametrizations():
    first, second = parametrizations.weight_norm(conv()), parametrizations.spectral_norm(conv())
    assert check(nn.Sequential(first, nn.ReLU(), second)) == {"convolution": 2, "_activate": 1}


class Image(torch.Tensor):
    pass


def test_a_subclass_of_tensor():
    stock, compiled = twins(block())
    input = maps().as_subclass(Image)
    ours, expected = compiled(input), stock(input)
    assert type(ours) is Image and ours.stride() == expected.stride()
    assert_equal(ours, expected)
