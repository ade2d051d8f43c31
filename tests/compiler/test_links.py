"""Convolutions do part of the work of the norms beside them, and nobody else can tell."""

import pytest
import torch
import torch.nn.functional as F
from compiled_models import (
    Net,
    assert_equal,
    assert_same_step,
    conv,
    loss_of,
    maps,
    step,
    twins,
)
from test_same_bits import assert_same_bits
from torch import nn
from torch.utils.checkpoint import checkpoint

from operator_checks import notes_of

THIN, WIDE = 16, 48


def inverted(m, x):
    return m.last(m.project(F.relu6(m.second(m.depthwise(F.relu6(m.first(m.expand(x))))))))


def excited(m, x):
    y = F.silu(m.second(m.depthwise(F.silu(m.first(m.expand(x))))))
    return m.last(m.project(m.gate(y.mean((2, 3), keepdim=True)).sigmoid() * y))


def residual(m, x):
    y = F.relu(m.first(m.expand(x)))
    y = F.relu(m.second(m.depthwise(y)) + y)
    return m.last(m.project(y)) + m.project(y)


BLOCKS = pytest.mark.parametrize("block", [inverted, excited, residual], ids=lambda f: f.__name__)


def model_of(function, wide=WIDE, stride=1):
    return Net(
        function,
        expand=conv(THIN, wide, 1),
        first=nn.BatchNorm2d(wide),
        depthwise=conv(wide, wide, groups=wide, stride=stride, bias=False),
        second=nn.BatchNorm2d(wide),
        gate=conv(wide, wide, 1),
        project=conv(wide, THIN, 1, bias=False),
        last=nn.BatchNorm2d(THIN),
    ).to(memory_format=torch.channels_last)


def features(batch=3, side=12, dtype=torch.float64):
    return maps(batch, THIN, side, side, dtype=dtype).contiguous(memory_format=torch.channels_last)


@BLOCKS
def test_the_norms_move_into_the_convolutions(block):
    stock, compiled = twins(model_of(block))
    input = features(8, 64)
    assert_same_step(stock, compiled, input, tolerance=1e-7)
    for norm in compiled.first, compiled.second:  # A nearly constant channel is measured again.
        norm.reset_parameters()
    notes = notes_of(lambda: step(compiled, input))
    assert {"moments in registers", "correction in tiles"} <= notes
    assert not {"norm moments", "norm correct"} & notes
    assert_same_bits(compiled.float(), input.float())


@BLOCKS
def test_tensors_large_enough_to_be_streamed(block):
    stock, compiled = twins(model_of(block, wide=96))
    input = features(2, 106)
    assert_same_step(stock, compiled, input, tolerance=1e-7)


@BLOCKS
def test_a_gradient_penalty_reaches_the_output_by_two_roads(block):
    def penalized(model):
        leaf = input.clone().requires_grad_()
        loss = loss_of([model(leaf).tanh()])
        (gradient,) = torch.autograd.grad(loss, leaf, create_graph=True)
        (loss + gradient.square().sum()).backward()
        return [tensor.grad for tensor in (leaf, *model.parameters())]

    input = features()
    stock, compiled = twins(model_of(block))
    assert_equal(penalized(compiled), penalized(stock), 1e-7)
    assert "correction in tiles" in notes_of(lambda: step(compiled, input))


@BLOCKS
def test_each_gradient_alone_and_from_one_graph(block):
    def gradients(model):
        leaf = input.clone().requires_grad_()
        loss = loss_of([model(leaf)])
        return [
            torch.autograd.grad(loss, tensor, retain_graph=True, allow_unused=True)
            for tensor in (leaf, *model.parameters())
        ]

    input = features()
    stock, compiled = twins(model_of(block))
    assert_equal(gradients(compiled), gradients(stock))


@pytest.mark.parametrize("frozen", ["expand", "first", "depthwise", "second", "gate", "project"])
def test_frozen_layers(frozen):
    stock, compiled = twins(model_of(excited, stride=2))
    for model in stock, compiled:
        getattr(model, frozen).requires_grad_(False).eval()
    assert_same_step(stock, compiled, features())


@BLOCKS
def test_a_checkpoint_changes_no_bit(block):
    _, plain = twins(model_of(block))
    _, checked = twins(model_of(lambda m, x: checkpoint(block, m, x, use_reentrant=False)))
    checked.load_state_dict(plain.state_dict())
    input = features()
    assert_equal(step(checked, input)["gradients"], step(plain, input)["gradients"], 0)


@pytest.mark.parametrize("bias", [1e4, 1e20])
def test_a_mean_far_from_zero_is_measured_again(bias):
    _, compiled = twins(model_of(inverted), torch.float32)
    with torch.no_grad():
        compiled.expand.bias[3] = bias
    compiled.first.reset_running_stats()
    compiled.first.momentum = 1.0
    input = features(8, 64, torch.float32)
    assert {"moments in registers", "norm moments"} <= notes_of(lambda: compiled(input))
    expected = compiled.expand(input).double().var((0, 2, 3))
    assert_equal(compiled.first.running_var.double(), expected, 1e-3)


@BLOCKS
def test_an_infinite_gradient_spreads_as_in_stock(block):
    def finite(model):
        output = model(input)
        upstream = torch.ones_like(output)
        upstream[1, 2, 3, 4] = torch.inf
        output.backward(upstream)
        return [p.grad.isfinite() for p in model.parameters() if p.grad is not None]

    input = features()
    stock, compiled = twins(model_of(block))
    assert_equal(finite(compiled), finite(stock), 0)


def test_a_factor_that_changes_afterwards_is_not_saved():
    def function(m, x):
        y = m.expand(x)
        output = m.project(y * m.mask)
        y += 1
        return output, y

    model = model_of(function)
    model.register_buffer("mask", torch.rand(3, WIDE, 1, 1))
    assert_same_step(*twins(model), features())


@pytest.mark.parametrize("change", [torch.Tensor.float, lambda tensor: tensor[:1]])
def test_a_saved_tensor_that_comes_back_changed_is_refused(change):
    def unpack(tensor):
        return change(tensor) if tensor.dim() == 4 else tensor

    _, compiled = twins(model_of(inverted))
    input = features()
    compiled(input)
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, unpack):
        output = compiled(input)
    with pytest.raises(RuntimeError, match="came back as"):
        output.sum().backward()


def test_weights_may_be_unfrozen_before_a_checkpoint_runs_again():
    def function(m, x):
        return m.last(m.project(F.relu(m.first(x))))

    def gradient(model):
        leaf = input.clone().requires_grad_()
        model.requires_grad_(False)
        output = model(leaf)
        model.requires_grad_(True)
        loss_of([output]).backward()
        return leaf.grad

    input = features()
    model = model_of(lambda m, x: checkpoint(function, m, x, use_reentrant=False), wide=THIN)
    stock, compiled = twins(model)
    assert_equal(gradient(compiled), gradient(stock))


def test_features_from_inference_mode_may_be_scaled():
    stock, compiled = twins(Net(lambda m, x, scale: m.a(x * scale), a=conv(THIN, THIN, 1)))
    with torch.inference_mode():
        inputs = features(), maps(3, THIN, 1, 1)
    for model in stock, compiled:
        loss_of([model(*inputs)]).backward()
    assert_equal(compiled.a.weight.grad, stock.a.weight.grad)


def test_a_hook_that_changes_a_residuals_gradient_in_place_changes_no_other():
    def gradients(model):
        skipped = input.clone().requires_grad_()
        skipped.register_hook(lambda gradient: gradient.mul_(2))
        loss_of([model(input.clone().requires_grad_(), skipped)]).backward()
        return model.project.weight.grad

    input = features()
    model = model_of(lambda m, x, skipped: F.relu(m.last(m.project(x)) + skipped), wide=THIN)
    stock, compiled = twins(model)
    loss_of([stock(input, input)]).backward()
    assert_equal(gradients(compiled), stock.project.weight.grad)


@BLOCKS
def test_the_bits_do_not_depend_on_who_needs_a_gradient(block):
    _, compiled = twins(model_of(block), torch.float32)
    input = features(8, 64, torch.float32)
    expected = compiled(input)
    assert torch.equal(compiled.requires_grad_(False)(input), expected)
    assert torch.equal(compiled(input.requires_grad_()), expected)
