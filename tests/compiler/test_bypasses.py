"""Pre-activation and densely connected blocks add their gradients within the norms' passes."""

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
    operators_run,
    step,
    twins,
)
from test_same_bits import assert_same_bits
from torch import nn
from torch.utils.checkpoint import checkpoint

from operator_checks import notes_of
from tileconv import _C

WIDTH, DEPTH = 16, 3


def preactivated(m, x):
    x = m.stem(x)
    for layer in m.layers:
        x = layer(x) + x
    return m.head(x)


def dense(m, x):
    features = [m.stem(x)]
    for layer in m.layers:
        features.append(layer(torch.cat(features, 1)))
    return m.head(torch.cat(features, 1))


def growing(m, x):
    x = m.stem(x)
    for layer in m.layers:
        x = torch.cat([x, layer(x)], 1)
    return m.head(x)


BLOCKS = pytest.mark.parametrize("block", [preactivated, dense, growing], ids=lambda f: f.__name__)


def model_of(function, grows=None, norm=nn.BatchNorm2d, width=WIDTH):
    grows = function is not preactivated if grows is None else grows
    *widths, last = (width * (1 + grows * n) for n in range(DEPTH + 1))
    layers = nn.ModuleList(nn.Sequential(norm(n), nn.ReLU(), conv(n, width, 1)) for n in widths)
    return Net(function, stem=conv(4, width), layers=layers, head=conv(last, 4))


def group_norm(channels):
    return nn.GroupNorm(4, channels)


@BLOCKS
@pytest.mark.parametrize("norm", [nn.BatchNorm2d, group_norm])
def test_autograd_has_no_maps_left_to_add(block, norm):
    stock, compiled = twins(model_of(block, norm=norm))
    input = maps()
    assert_same_step(stock, compiled, input)
    compiled.zero_grad()
    loss = compiled(input).sum()
    with operators_run() as counts:
        loss.backward()
    # Those of the features that the block returns, which come from two concatenations, remain.
    assert counts["aten::add"] + counts["aten::add_"] <= (block is dense)
    assert_same_bits(compiled.float(), input.float())


@BLOCKS
def test_wide_blocks_skip_their_zeros(block):
    stock, compiled = twins(model_of(block, width=128))
    input = maps(3, 4, 20, 20)
    assert_same_step(stock, compiled, input)
    if _C.default_isa().startswith(("avx", "amx")):
        assert {"zeros along steps", "zeros along rows"} <= notes_of(lambda: step(compiled, input))
    assert_same_bits(compiled.float(), input.float())


@BLOCKS
@pytest.mark.parametrize("frozen", ["stem", "layers", "layers.1.0", "layers.1.2"])
def test_frozen_layers(block, frozen):
    def gradients(model):
        model.get_submodule(frozen).requires_grad_(False).eval()
        loss_of([model(input)]).backward()
        return [parameter.grad for parameter in model.parameters()]

    input = maps()
    assert_equal(*map(gradients, twins(model_of(block))))


@BLOCKS
def test_each_gradient_alone_and_a_penalty(block):
    def gradients(model):
        leaf = input.clone().requires_grad_()
        loss = loss_of([model(leaf).tanh()])
        tensors = leaf, *model.parameters()
        alone = [torch.autograd.grad(loss, tensor, retain_graph=True) for tensor in tensors]
        (gradient,) = torch.autograd.grad(loss, leaf, create_graph=True)
        return alone, torch.autograd.grad(loss + gradient.square().sum(), tensors)

    input = maps()
    assert_equal(*map(gradients, twins(model_of(block))), 1e-7)


@BLOCKS
def test_in_a_checkpoint_and_under_autocast(block):
    def checked(m, x):
        return checkpoint(block, m, x, use_reentrant=False)

    input = maps()
    assert_same_step(*twins(model_of(checked, block is not preactivated)), input)
    stock, compiled = twins(model_of(block), torch.float32)
    exact = step(stock, input.float())["gradients"][0]
    rounded = torch.autocast("cpu", torch.bfloat16)(step)(compiled, input.float())["gradients"][0]
    assert (rounded - exact).norm() < 0.15 * exact.norm()


@pytest.mark.parametrize("gradient", ["expanded", "contiguous", "cropped"])
def test_the_other_gradient_may_have_any_strides(gradient):
    def gradient_of(model):
        leaf = input.clone().requires_grad_()
        return torch.autograd.grad(model(leaf), leaf, upstream)

    input = maps(2, WIDTH, 6, 5).contiguous(memory_format=torch.channels_last)
    upstream = {
        "expanded": maps(1, WIDTH, 1, 1).contiguous().expand_as(input),
        "contiguous": maps(*input.shape),
        "cropped": maps(2, 6, 9, WIDTH).permute(0, 3, 1, 2)[..., 2:7],
    }[gradient]
    assert_equal(*map(gradient_of, twins(model_of(lambda m, x: m.layers[0](x) + x, grows=False))))


@pytest.mark.parametrize(
    "change",
    [lambda piece: piece.mul_(2), lambda piece: piece.view(torch.int64).bitwise_and_(-(2**50))],
)
def test_a_piece_that_changes_is_concatenated_anew(change):
    def function(m, x):
        first, second = m.stem(x), m.stem(x + 1)
        third = m.layers[1](torch.cat([first, second], 1))
        change(first)
        return m.layers[2](torch.cat([first, second, third], 1))

    assert_same_step(*twins(model_of(function, grows=True)), maps())


def test_running_statistics_are_concatenated_anew():
    def function(m, x):
        statistics = [m.norm.running_mean, m.norm.running_var]
        last = m.linear(torch.cat(statistics))
        return m.norm(x), torch.cat([*statistics, last])

    model = Net(function, norm=nn.BatchNorm2d(4), linear=nn.Linear(8, 2)).requires_grad_(False)
    assert_same_step(*twins(model), maps())


def test_a_given_piece_gets_a_dense_gradient():
    def function(m, first, second):
        third = m.layers[1](torch.cat([first, second], 1))
        return m.layers[2](torch.cat([first, second, third], 1))

    _, compiled = twins(model_of(function))
    pieces = [maps(2, WIDTH, 6, 5).requires_grad_() for _ in range(2)]
    gradients = torch.autograd.grad(loss_of([compiled(*pieces)]), pieces)
    assert all(gradient.is_contiguous() for gradient in gradients)


def test_a_returned_concatenation_keeps_its_own_gradient():
    def function(m, x):
        first, second = m.stem(x), m.stem(x + 1)
        both = torch.cat([first, second], 1)
        return both, m.layers[2](torch.cat([first, second, m.layers[1](both)], 1))

    def gradient(model):
        both, output = model(input)
        return torch.autograd.grad(loss_of([output]), both)

    input = maps()
    assert_equal(*map(gradient, twins(model_of(function, grows=True))))


def test_a_branch_without_a_gradient_leaves_its_layers_out():
    def function(m, x):
        y = m.stem(x)
        return F.relu(m.layers[0](y)).detach() + y

    _, compiled = twins(model_of(function, grows=False))
    output = compiled(maps())
    reached = []
    compiled.layers[0][2].weight.register_hook(reached.append)
    output.sum().backward()
    assert not reached
    assert compiled.stem.weight.grad is not None
