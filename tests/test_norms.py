"""The operators _norm, _norm_convolution and _layer_norm."""

import random
import re
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from norm_cases import (
    KINDS,
    LAYOUTS,
    TOLERANCES,
    Norm,
    assert_equals_stock,
    assert_near,
    channels_last,
    draw_norm,
    draw_sizes,
    norm_convolution,
    operands,
    ops,
    results_of,
    running,
    stock_norm_convolution,
    widened,
)
from operator_checks import (
    assert_derivatives_hold,
    assert_same_bits_on_any_threads,
    notes_of,
    saved_bytes,
)

both_layouts = pytest.mark.parametrize("layout", LAYOUTS[:2])


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_random_norms_equal_stock(dtype):
    for seed in range(80):
        draw = random.Random(seed)
        shape = [draw.randint(1, 4), draw.choice([1, 3, 8, 12, 20, 48]), *draw_sizes(draw)]
        norm = draw_norm(draw, shape[1])
        layouts = draw.choices(LAYOUTS, k=3)
        x, residual, upstream = (layout(torch.randn(shape).to(dtype)) for layout in layouts)
        kept = draw.choice([dtype, torch.float32]) if dtype.itemsize == 2 else dtype
        weight, bias = (3 * torch.randn(2, shape[1])).to(kept)
        tensors = [x, *draw.choice([(weight, bias), (weight, None), (None, None)])]
        if tensors[2] is None and norm.activation in ("relu", "relu6", "leaky_relu"):
            tensors[1:] = weight, bias  # A value that equals its mean would lie on the kink.
        # A 16-bit sum is rounded before any activation but ReLU, and may so cross a kink.
        rounds = dtype.itemsize == 2 and norm.activation not in ("none", "relu", "silu")
        tensors.append(None if rounds else draw.choice([None, residual]))
        buffers = running(shape[1]) if not norm.training or draw.random() < 0.7 else {}
        ours = {name: buffer.to(kept) for name, buffer in buffers.items()}
        stock = dict(zip(ours, widened(ours.values()), strict=True))
        frozen = draw.sample(range(4), draw.choice([0, 0, 1, 2]))

        result, *_ = assert_equals_stock(
            partial(norm.ours, **ours), partial(norm.stock, **stock), tensors, upstream, frozen
        )
        assert_near(ours.values(), stock.values(), TOLERANCES[kept])
        assert result.dtype == dtype
        assert result.movedim(1, -1 if layouts[0] is channels_last else 1).is_contiguous()


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_random_layer_norms_equal_stock(dtype):
    for seed in range(50):
        draw = random.Random(seed)
        sizes = draw.choice([[5], [16], [96], [771], [3, 7], [9, 30, 31]])
        shape = [*draw.choice([[], [1], [20], [2, 3, 25 if len(sizes) < 3 else 1]]), *sizes]
        x, upstream = (draw.choice(LAYOUTS[::2])(torch.randn(shape).to(dtype)) for _ in range(2))
        kept = draw.choice([dtype, torch.float32]) if dtype.itemsize == 2 else dtype
        parameters = [draw.choice([None, one, one]) for one in torch.randn(2, *sizes).to(kept)]
        result, *_ = assert_equals_stock(
            lambda x, *others, sizes=sizes: ops._layer_norm(x, sizes, *others, 1e-5),
            lambda x, *others, sizes=sizes: F.layer_norm(x, sizes, *others),
            [x, *parameters],
            upstream,
            draw.sample(range(3), draw.randint(0, 1)),
        )
        assert result.is_contiguous() and result.dtype == dtype


def layer_norm(x, weight=None, bias=None):
    return ops._layer_norm(x, x.shape[-1:], weight, bias, 1e-5)


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_our_kernels_do_the_work(dtype):
    x, weight, bias = (tensor.to(dtype) for tensor in operands(2, 6, 5, 6))
    passes = {"norm moments", "norm apply", "norm gate", "norm correct"}
    for function, notes in [
        *((Norm(kind, "silu", 2).ours, passes) for kind in KINDS),
        (partial(norm_convolution, Norm(), filters=torch.ones(6, 6, 1, 1, dtype=dtype)), passes),
        (layer_norm, {"layer norm forward", "layer norm backward"}),
    ]:
        assert notes <= notes_of(partial(results_of, function, [x, weight, bias], x))


@both_layouts
def test_group_norm_of_a_small_spread_around_a_large_mean(layout):
    x, norm = layout(100 + 0.01 * torch.randn(2, 32, 40, 40)), Norm("group", groups=4)
    assert (norm.ours(x) - norm.stock(*widened([x]))).abs().max() < 1e-5


@both_layouts
def test_batch_norm_of_a_million_values_around_a_large_mean(layout):
    x, weight, bias = operands(4, 2, 512, 512)
    tensors = [layout(x + 100), weight, bias]
    assert_equals_stock(Norm().ours, Norm().stock, tensors, torch.randn_like(x), tolerance=2e-6)


def test_layer_norm_of_a_small_spread_around_a_large_mean():
    x = 100 + 0.01 * torch.randn(9, 1000)
    stock = partial(F.layer_norm, normalized_shape=[1000])
    assert_equals_stock(layer_norm, stock, [x], torch.randn_like(x), tolerance=2e-6)


@both_layouts
@pytest.mark.parametrize("dtype", TOLERANCES)
def test_a_constant_gives_exactly_zero(layout, dtype):
    x = layout(torch.full((3, 12, 19, 23), 1234.567, dtype=dtype))
    for function in layer_norm, *(Norm(kind, groups=4).ours for kind in KINDS):
        assert not function(x).any()


def test_outliers_cost_no_digits_wherever_they_lie():
    # Some channel has them at two of the positions from which the mean is guessed.
    x = torch.randn(1, 20, 20, 400)
    first, second = torch.meshgrid(torch.arange(20), torch.arange(20), indexing="ij")
    x[0, first, second, 40 + 2 * first] = x[0, first, second, 200 + second] = 1e4
    x = x.flatten(1, 2)
    assert "norm measured again" in notes_of(lambda: Norm().ours(x))
    assert_near([Norm().ours(x)], [Norm().stock(x.double())], 5e-7)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("activation", "adds"), [("silu", False), ("relu", True)])
def test_16_bit_results_are_rounded_once(dtype, activation, adds):
    x, weight, bias = operands(3, 20, 9, 9)
    x, residual, upstream = (channels_last(one.to(dtype)) for one in (x, x.flip(0), x.flip(2)))
    norm = Norm(activation=activation)
    narrow, wide = (
        results_of(
            norm.ours, [x.to(t), weight, bias, residual.to(t) if adds else None], upstream.to(t)
        )
        for t in (dtype, torch.float32)
    )
    for rounded, exact in zip(narrow, wide, strict=True):
        half_a_step = max(0.51 * torch.finfo(rounded.dtype).eps, 2e-6)
        torch.testing.assert_close(rounded.float(), exact, rtol=half_a_step, atol=1e-5)


@pytest.mark.parametrize("create_graph", [False, True])
def test_each_pass_keeps_its_own_statistics(create_graph):
    x, weight, bias = widened(operands(3, 4, 5))
    x.requires_grad_()
    buffers = {name: buffer.double() for name, buffer in running(4).items()}
    passes = []
    for scale, training in (1, False), (2, True), (3, True), (4, False):
        norm, copies = (
            Norm("batch", "silu", training=training),
            {k: v.clone() for k, v in buffers.items()},
        )
        passes.append(
            (
                norm.ours(x * scale, weight, bias, **buffers),
                norm.stock(x * scale, weight, bias, **copies),
            )
        )
    for ours, stock in passes:
        actual, expected = (
            torch.autograd.grad(y.sin().sum(), x, create_graph=create_graph) for y in (ours, stock)
        )
        torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(buffers, copies)


@pytest.mark.parametrize("activation", ["none", "relu", "relu6", "silu"])
def test_scales_that_are_zero_or_negative(activation):
    x, _, bias = operands(3, 4, 5, 5)
    norm, weight = Norm(activation=activation), torch.tensor([0.0, -2.0, 0.0, -0.0])
    bias[0] = 0
    assert_equals_stock(norm.ours, norm.stock, [x, weight, bias], torch.randn_like(x))


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("kind", KINDS)
def test_a_nan_or_infinity_spoils_just_its_group(kind, value):
    x, norm = channels_last(torch.randn(2, 6, 5, 5)), Norm(kind, "relu", 3)
    x[1, 2, 3, 3] = value
    assert_near([norm.ours(x)], [norm.stock(*widened([x]))], 1e-5)


@pytest.mark.parametrize("activation", ["none", "relu", "hardswish"])
@pytest.mark.parametrize(
    "shape", [(4, 1, 1), (3, 4, 1, 1), (6,), (3, 1, 5, 6), (), (2, 3, 4, 5, 6)]
)
def test_a_residual_may_broadcast(activation, shape):
    norm, tensors = Norm(activation=activation), [*operands(3, 4, 5, 6), torch.randn(shape)]
    assert_equals_stock(norm.ours, norm.stock, tensors, torch.randn_like(norm.stock(*tensors)))


@pytest.mark.parametrize("activation", ["none", "relu", "silu"])
@pytest.mark.parametrize(
    ("kind", "training"), [*((kind, True) for kind in KINDS), ("batch", False)]
)
def test_derivatives_of_any_order(kind, training, activation):
    norm = Norm(kind, activation, 2, training)
    buffers = {} if training else {name: one.double() for name, one in running(4).items()}
    x, weight, bias = operands(2, 4, 3, 3)
    function = partial(norm.ours, **buffers)
    assert_derivatives_hold(function, channels_last(x), weight, bias, torch.randn_like(x))
    assert_derivatives_hold(lambda x, weight: function(x * weight[0], weight, weight, x), x, weight)
    filters = torch.randn(3, 4, 3, 3), torch.randn(3)
    function = partial(norm_convolution, norm, **buffers)
    # Batched gradients fail in the second derivative of torch's own group norm.
    assert_derivatives_hold(function, x, weight, bias, *filters, batched=kind != "group")


def test_derivatives_of_layer_norm():
    assert_derivatives_hold(layer_norm, *operands(3, 7))


@both_layouts
@pytest.mark.parametrize("kind", KINDS)
def test_same_bits_on_any_threads(kind, layout):
    x, weight, bias = operands(5, 40, 33, 31)
    norm = Norm(kind, "silu", 8)

    def with_buffers(*tensors):
        mean, var = torch.zeros(2, 40)
        return norm.ours(*tensors, mean=mean, var=var) + (mean + var).view(-1, 1, 1)

    assert_same_bits_on_any_threads(with_buffers, layout(x), weight, bias)
    for filters, groups in (torch.randn(40, 1, 3, 3), 40), (torch.randn(24, 40, 1, 1), 1):
        function = partial(norm_convolution, norm, groups=groups)
        assert_same_bits_on_any_threads(function, layout(x), weight, bias, filters)


def test_layer_norm_has_the_same_bits_on_any_threads():
    assert_same_bits_on_any_threads(layer_norm, *operands(3000, 100))


def test_little_is_saved():
    x, weight, bias = (tensor.requires_grad_() for tensor in operands(4, 8, 32, 32))
    filters = torch.randn(8, 8, 1, 1, requires_grad=True)
    for call, tensors in [
        (lambda: Norm(activation="silu").ours(x, weight, bias), 1),
        (lambda: Norm().ours(x, weight, bias, x), 1),
        (lambda: Norm(activation="relu").ours(x, weight, bias, x), 2),
        (lambda: norm_convolution(Norm(activation="relu6"), x, weight, bias, filters), 1),
    ]:
        assert saved_bytes(call) == pytest.approx(tensors * x.nbytes, rel=0.01)


@pytest.mark.parametrize("activation", ["none", "silu"])
def test_a_result_and_a_residual_may_be_changed_afterwards(activation):
    def changing(function, x, residual):
        residual = residual * 2
        result = function(x, residual=residual)
        return result.mul_(3) + residual.mul_(5)

    norm, (x, residual, upstream) = Norm(activation=activation), torch.randn(3, 2, 4, 5)
    assert_equals_stock(
        partial(changing, norm.ours), partial(changing, norm.stock), [x, residual], upstream
    )


def test_an_undefined_gradient_gives_none():
    class Drop(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.clone())
        backward = staticmethod(lambda *_: None)

    leaves = [tensor.requires_grad_() for tensor in operands(2, 4, 5)]
    Drop.apply(Norm().ours(*leaves)).sum().backward()
    assert all(leaf.grad is None for leaf in leaves)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast_gives_torchs_types(dtype):
    x, weight, bias = operands(2, 6, 5, 6)
    tensors, norm = [x.to(dtype), weight, bias], Norm(activation="silu")
    filters = torch.randn(6, 6, 3, 3)
    for ours, stock, last in [
        (norm.ours, norm.stock, x),
        (partial(norm_convolution, norm), partial(stock_norm_convolution, norm), filters),
        (lambda *t: layer_norm(*t[:3]), lambda *t: F.layer_norm(t[0], [6], *t[1:3]), None),
    ]:
        with torch.autocast("cpu"):
            actual, expected = (results_of(f, [*tensors, last], x) for f in (ours, stock))
        assert [one.dtype for one in actual] == [one.dtype for one in expected]
        assert_near(actual, widened(expected), 0.03)


def test_torch_runs_what_our_kernels_do_not():
    norm, (x, weight, bias) = Norm("group", "silu", 2), operands(3, 4, 5)
    for run in [
        lambda f: f(x[:0], weight, bias),
        lambda f: f(x.to("meta")).shape,
        lambda f: torch.vmap(f)(torch.stack([x, 2 * x])),
        lambda f: torch.func.grad(lambda x: f(x, weight, bias, x).sum())(x),
    ]:
        assert not notes_of(partial(run, norm.ours))
        torch.testing.assert_close(run(norm.ours), run(norm.stock))


@pytest.mark.parametrize(
    ("norm", "shape", "changes"),
    [
        (Norm(), (1, 4, 1, 1), {}),
        (Norm("instance"), (3, 4, 1), {}),
        (Norm("group", groups=3), (3, 4, 5), {}),
        (Norm(eps=-1.5), (3, 4, 5), {}),
        (Norm(training=False), (3, 4, 5), {"mean": None, "var": None}),
        (Norm(), (3, 4, 5), {"weight": torch.ones(5)}),
        (Norm(), (3, 4, 5), {"weight": torch.ones(4).double()}),
        (Norm(), (3, 5, 5), {}),
    ],
)
def test_bad_arguments_give_torchs_error_and_move_nothing(norm, shape, changes):
    x, buffers = torch.randn(shape), running(4)
    before = widened(buffers.values())
    with pytest.raises((ValueError, RuntimeError)) as stock:
        norm.stock(x, **running(4) | changes)
    with pytest.raises(stock.type, match=re.escape(str(stock.value)[:24])):
        norm.ours(x, **buffers | changes)
    assert all(map(torch.equal, before, widened(buffers.values())))


def test_other_errors_name_what_is_wrong():
    x = torch.randn(2, 4, 5)
    for call, message in [
        (lambda: Norm("layer").ours(x), "kind .* 'layer'"),
        (lambda: Norm(activation="mish").ours(x), "activation .* 'mish'"),
        (lambda: Norm("group", groups=0).ours(x), "groups .* 0"),
        (lambda: ops._layer_norm(x, [4], None, None, 1e-5), r"normalized_shape=\[4\]"),
    ]:
        with pytest.raises((ValueError, RuntimeError), match=message):
            call()
