"""Inside a graph activations are channels-last, and nothing outside it can tell."""

import weakref

import pytest
import torch
import torch.nn.functional as F
from compiled_models import Net, assert_equal, block, check, conv, loss_of, maps, twins
from torch import nn

from tileconv._compiler import strides


@pytest.fixture
def copies(monkeypatch):
    """The orders of the copies that forward passes make."""
    orders, apply = [], strides._Copy.apply
    monkeypatch.setattr(
        strides._Copy, "apply", lambda x, order: orders.append(order) or apply(x, order)
    )
    return orders


def test_a_chain_changes_its_layout_once_on_each_side(copies):
    model = Net(
        lambda m, x: m.b(torch.cat([m.a(x), x], 1)[:, 2:6].tanh()) + x, a=block(), b=block()
    )
    twins(model)[1](maps())
    assert copies == [(0, 2, 3, 1), (0, 1, 2, 3)]


def test_a_single_convolution_and_a_channels_last_model_copy_nothing(copies):
    twins(conv())[1](maps())
    last = torch.channels_last
    twins(block().to(memory_format=last))[1](maps().contiguous(memory_format=last))
    assert copies == []


def test_what_notices_strides_gets_eagers():
    def function(m, x):
        y, z, w = m.a(x), m.a(x), m.a(x)
        return (
            m.a(F.dropout(y, 0.5)),
            m.a(z + torch.rand_like(z)),
            w.view(2, -1),
            m.a(x).as_strided((3, 3), (7, 2)),
            m.a(x).permute(0, 2, 3, 1)[:, 1:],
            m.a(x).permute(0, 2, 3, 1).contiguous().mul_(2),
            x * w.stride(1) * w.is_contiguous(),
        )

    check(Net(function, a=block()))


def norm_that_stays_torchs(x):
    mean = x.new_zeros(4)
    result = F.instance_norm(x, mean, x.new_ones(4))
    mean.zero_()
    return result


@pytest.mark.parametrize("sizes", [(1, 4, 70, 70), (1, 4, 4, 6, 6)])
def test_operations_whose_kernels_differ_between_the_layouts(sizes):
    functions = [
        lambda x: F.interpolate(x, scale_factor=1.01),
        lambda x: F.interpolate(x, scale_factor=[2.2] * (x.dim() - 2)),
        lambda x: F.pixel_unshuffle(F.pixel_shuffle(x, 2), 2),
        lambda x: F.instance_norm(x, eps=0.0),  # Our operator hands this to torch.
        norm_that_stays_torchs,
        lambda x: torch.split(tensor=x, split_size_or_sections=4, dim=1)[0].view(-1).view_as(x),
    ]
    layer = (nn.Conv2d if len(sizes) == 4 else nn.Conv3d)(4, 4, 1)
    model = Net(lambda m, x: [m.a(f(m.a(m.a(x)))) for f in functions], a=layer)
    counts = check(model, maps(*sizes))
    assert counts["convolution"] + counts["_norm_convolution"] == 3 * len(functions)
    assert "_norm" not in counts


@pytest.mark.parametrize("norm", [nn.InstanceNorm2d(4), nn.BatchNorm2d(4), nn.GroupNorm(2, 4)])
def test_second_derivatives_of_a_norm_on_a_single_sample(norm):
    model = Net(lambda m, x: m.a(m.norm(m.a(x)) + x), a=conv(), norm=norm)
    input, results = maps(1, 4, 6, 5).requires_grad_(), []
    for twin in twins(model):
        (first,) = torch.autograd.grad(loss_of([twin(input)]), input, create_graph=True)
        results.append([first, *torch.autograd.grad(first.square().sum(), twin.a.weight)])
    assert_equal(*results)


def test_a_norm_of_a_transposed_tensor_has_eagers_strides():
    def function(m, x):
        y = m.norm(x.transpose(2, 3)).relu_()
        return m.a(F.dropout(y.transpose(2, 3) * 2)), y

    assert "_norm_convolution" in check(Net(function, a=block(), norm=nn.BatchNorm2d(4)))


@pytest.mark.parametrize("learns", [True, False])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_operations_whose_fakes_have_other_strides_than_their_kernels(rank, learns):
    pool = getattr(F, f"max_pool{rank}d")
    functions = [
        lambda x: F.pad(x, (1, 1) * rank, "reflect"),
        lambda x: F.pad(x, (1, 1) * rank, mode="replicate"),
        lambda x: F.interpolate(x, scale_factor=2),
        lambda x: F.interpolate(x, scale_factor=2, mode="nearest-exact"),
        lambda x: x.roll(1, 2),
        lambda x: x.roll(1),
        lambda x: 2**x,
        lambda x: pool(x, 2),
    ]

    def forward(self, *inputs):
        results = [f(x.relu()) for x in inputs for f in functions]
        return results, [F.dropout(self.a(y)) for y in results]  # The mask follows the strides.

    input = maps(2, 4, *[4] * rank)
    swapped = [input.movedim(1, to).contiguous().movedim(to, 1) for to in (-1, 0)]
    model = Net(forward, a=getattr(nn, f"Conv{rank}d")(4, 4, 1))
    with torch.set_grad_enabled(learns):
        check(model, *swapped)


def test_outputs_that_are_views_of_each_other_stay_so():
    def function(m, x):
        y = m.a(x)
        return y, y.flatten(1), y.contiguous()

    whole, flat, same = twins(Net(function, a=block()))[1](maps())
    whole.zero_()
    assert not flat.any() and not same.any()


def test_a_returned_feature_map_lies_on_the_way_to_the_loss():
    def function(m, x):
        features = m.a(x)
        return features, m.b(features).sum()

    input = maps()
    results = [model(input) for model in twins(Net(function, a=block(), b=block()))]
    assert_equal(*(torch.autograd.grad(loss, features) for features, loss in results))


@pytest.mark.parametrize("between", [lambda y, z: y, lambda y, z: y + z, lambda y, z: y.clone()])
def test_the_gradient_behind_a_mean_is_dense_where_it_can_be_seen(between):
    def forward(self, x):
        features = self.a(x)
        pooled = F.adaptive_avg_pool2d(between(features, self.a(x)), 1)
        return features, pooled.sum() + x.mean((2, 3)).sum()

    features, score = twins(Net(forward, a=conv()))[1](maps().requires_grad_())
    assert torch.autograd.grad(score, features)[0].is_contiguous()


def test_the_gradient_of_an_input_has_its_layout():
    input = maps().requires_grad_()
    model = twins(Net(lambda m, x: m.a(m.a(x) + x), a=block()))[1]
    assert torch.autograd.grad(model(input).square().sum(), input)[0].is_contiguous()


def test_a_new_layout_of_the_weights_is_noticed():
    stock, compiled = twins(block())
    compiled(maps())
    for model in stock, compiled:
        model.to(memory_format=torch.channels_last)
    assert compiled(maps()).stride() == stock(maps()).stride()


def test_intermediates_are_freed_as_they_are_passed():
    alive, counts = [], []

    @torch.library.custom_op("tileconv_test::watched", mutates_args=())
    def watched(input: torch.Tensor) -> torch.Tensor:
        counts.append(sum(reference() is not None for reference in alive))
        alive.append(weakref.ref(output := input.clone()))
        return output

    watched.register_fake(torch.empty_like)
    model = Net(lambda m, x: watched(m.a(watched(m.a(watched(m.a(x)))))), a=nn.Sequential(block()))
    with torch.no_grad():
        twins(model)[1](maps())
    assert counts == [0, 0, 0]
