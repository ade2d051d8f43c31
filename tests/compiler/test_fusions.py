"""Each kind of graph is fused in each of its spellings, and nothing is fused that must not be."""

import copy

import pytest
import torch
import torch.nn.functional as F
from compiled_models import (
    Net,
    Residual,
    assert_equal,
    assert_same_step,
    block,
    check,
    conv,
    forward_operators,
    loss_of,
    maps,
    twins,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

import tileconv


def layers():
    return {"a": conv(), "b": conv(), "norm": nn.BatchNorm2d(4)}


def one_after_another(functions, x):
    """One graph for many cases, since each capture takes a while."""
    return [function(x) for function in functions]


ACTIVATIONS = [
    *(F.relu, torch.relu, torch.Tensor.relu, torch.relu_, torch.Tensor.relu_, F.relu6),
    *(F.silu, F.gelu, F.hardswish, F.hardsigmoid, F.sigmoid, torch.sigmoid, F.leaky_relu),
    lambda x: F.relu(input=x, inplace=True),
    lambda x: F.hardtanh(x, 0, 6, True),
    lambda x: F.hardtanh_(x, min_val=0.0, max_val=6.0),
    lambda x: F.leaky_relu(x, negative_slope=0.3, inplace=True),
    lambda x: F.leaky_relu_(x, 0.3),
    lambda x: F.silu(x, True),
    lambda x: F.gelu(x, approximate="tanh"),
    lambda x: x.sigmoid_(),
    lambda x: x * torch.sigmoid(x),
    lambda x: x.sigmoid().mul(x),
    lambda x: F.dropout(F.relu(F.dropout(x, 0.0), True), 0.5, training=False),
    lambda x: x.contiguous().double().relu(),
]


def test_every_activation_joins_a_norm_and_the_next_convolution():
    model = Net(lambda m, x: [m.a(f(m.norm(x))) for f in ACTIVATIONS], **layers())
    assert check(model) == {"_norm_convolution": len(ACTIVATIONS)}


def iadd(y, x):
    y += x
    return y


def with_unused_result(y, x):
    y.add_(x)
    y.relu_()
    return y


RESIDUALS = [
    lambda y, x: F.relu(y + x),
    lambda y, x: F.silu(x + y),
    lambda y, x: torch.add(input=y, other=x),
    lambda y, x: F.relu(iadd(y, x), inplace=True),
    lambda y, x: F.gelu((y + x) / 1.0),
    with_unused_result,
]


def test_every_residual_joins_a_norm():
    model = Net(lambda m, x: [f(m.norm(x), x) for f in RESIDUALS], **layers())
    assert check(model) == {"_norm": len(RESIDUALS)}


def test_torchs_own_spellings_of_the_norms():
    def function(m, x):
        tensors = m.norm.weight, m.norm.bias, m.norm.running_mean, m.norm.running_var
        return (
            torch.batch_norm(x, *tensors, True, 0.3, 1e-3, False).relu(),
            torch.instance_norm(x, *tensors[:2], None, None, True, 0.3, 1e-3, False).relu(),
            torch.group_norm(x, 2, *tensors[:2]).relu(),
            torch.layer_norm(x, [5]),
            F.batch_norm(x, None, None, training=True, bias=tensors[1]).relu(),
        )

    assert check(Net(function, **layers())) == {"_norm": 4, "_layer_norm": 1}


def test_pools_and_means():
    functions = [
        lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
        lambda x: torch.max_pool2d(x, (2, 1), dilation=2),
        lambda x: F.max_pool1d(x[0], kernel_size=2),
        lambda x: F.avg_pool2d(x, 3, 2, 1, True, False),
        lambda x: F.avg_pool3d(x, 2, divisor_override=3),
        lambda x: F.adaptive_avg_pool2d(x, (3, 2)),
        lambda x: x.mean((-2, -1), keepdim=True),
        lambda x: torch.mean(x),
        lambda x: F.adaptive_avg_pool2d(x, (None, 2)),  # These stay torch's.
        lambda x: F.max_pool2d(x, 2, return_indices=True),
        lambda x: x.mean(1, dtype=torch.float64),
    ]
    model = Net(lambda m, x: one_after_another(functions, x))
    assert check(model) == {"_max_pool": 3, "_avg_pool": 2, "_adaptive_avg_pool": 1, "_mean": 2}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_every_kind_of_convolution():
    def function(m, x):
        return (
            m.even(x),
            m.valid(x[0]),
            m.up(x, output_size=(12, 10)),
            m.line(x.flatten(2)),
            m.volume(m.volume(x[:, :, None]).relu()),
            F.conv2d(weight=m.even.weight, input=x, stride=[2]),
        )

    model = Net(
        function,
        even=nn.Conv2d(4, 4, 2, padding="same"),
        valid=nn.Conv2d(4, 2, 3, padding="valid", groups=2),
        up=nn.ConvTranspose2d(4, 2, 3, stride=2, padding=1),
        line=nn.Conv1d(4, 4, 3, dilation=2, padding_mode="circular", padding=1),
        volume=nn.Conv3d(4, 4, 3, padding=1),
    )
    assert check(model) == {"convolution": 7, "_activate": 1}


def test_only_zeros_on_the_spatial_axes_fold_into_a_convolution():
    def padded(m, x):
        return m.a(F.pad(m.norm(x), (0, 1, 2, 0))), m.a(F.pad(x, (1, 1), value=0.0))

    def others(m, x):
        return (
            m.a(F.pad(x, (1, 1), value=1.0)),
            m.a(F.pad(x, (1, 1, 1, 1), mode="replicate")),
            m.a(F.pad(x[:, 1:], (0, 0, 0, 0, 1, 0))),
            m.a(F.pad(x, (-1, 1))),
        )

    for function, copies in (padded, 0), (others, 4):
        stock, compiled = twins(Net(function, **layers()))
        assert_same_step(stock, compiled, maps())
        assert forward_operators(compiled, maps())["aten::pad"] == copies


def test_padding_that_follows_from_the_sizes():
    def function(m, x):
        return m.a(F.pad(x, (x.size(3) % 3 - 1, 1, 0, x.size(2) % 2)))

    stock, compiled = twins(Net(function, a=conv(padding=0)))
    for height, width in (6, 5), (7, 9), (8, 7):
        input = maps(2, 4, height, width)
        assert_same_step(stock, compiled, input)
        assert "aten::pad" not in forward_operators(compiled, input)


def squeeze_and_excite(m, x):
    x = F.silu(m.norm(m.a(x)))
    gate = m.excite(F.relu(m.squeeze(F.adaptive_avg_pool2d(x, 1).flatten(1))))
    return m.b(x * F.hardsigmoid(gate).view(2, 4, 1, 1).expand_as(x))


def convnext(m, x):
    y = m.mix(F.gelu(m.mix(m.layer_norm(m.a(x).permute(0, 2, 3, 1))))).permute(0, 3, 1, 2)
    y = m.gain * y
    y += x
    return m.b(y)


def unet(m, x):
    time = m.mix(x.mean((2, 3)))[:, :, None, None]
    y = m.a(F.silu(m.group_norm(x))) + time
    return (x + m.b(F.silu(m.group_norm(y)))) / 1.0


def concatenating(m, x):
    x = torch.cat([x[:, :2], m.a(F.relu(m.norm(x)))[:, :2]], 1)
    return m.b(F.relu(m.norm(x), inplace=True))


def standardised(m, x):
    y = F.relu(m.group_norm(x))
    weight = F.batch_norm(m.a.weight.reshape(1, 4, -1), None, None, training=True, momentum=0.0)
    return F.conv2d(y, weight.reshape_as(m.a.weight))


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (
            squeeze_and_excite,
            {"convolution": 2, "_norm": 1, "_adaptive_avg_pool": 1, "_linear": 2, "_activate": 3},
        ),
        (convnext, {"convolution": 2, "_layer_norm": 1, "_linear": 2, "_activate": 2}),
        (unet, {"_norm_convolution": 2, "_mean": 1, "_linear": 1, "_activate": 1}),
        (concatenating, {"_norm_convolution": 2}),
        (standardised, {"_norm_convolution": 1, "_norm": 1}),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_kinds_of_block(function, expected):
    model = Net(
        function,
        **layers(),
        **{name: nn.Linear(4, 4) for name in ("squeeze", "excite", "mix")},
        layer_norm=nn.LayerNorm(4),
        group_norm=nn.GroupNorm(2, 4),
        gain=nn.Parameter(torch.randn(4, 1, 1)),
    )
    assert check(model) == expected


# What has gone wrong in other libraries' fusions.


def test_a_value_with_a_second_user_still_exists():
    def function(m, x):
        y = m.a(x)
        z = m.norm(y)
        return m.b(F.relu(z)), y, z

    assert check(Net(function, **layers())) == {"convolution": 2, "_norm": 1, "_activate": 1}


def test_residuals_of_every_shape_and_layout():
    def function(m, x, other):
        residuals = x, other, x[:1], x[:, :1], x[0, :, :1, :1], x[0, 0, 0], x[0, 0, 0, 0]
        outputs = [iadd(m.norm(m.a(x)), residual).relu_() for residual in residuals]
        return outputs, m.norm(x[:1]) + x, torch.add(m.norm(x), x, alpha=2)

    other = maps(2, 4, 5, 6).transpose(2, 3)
    assert check(Net(function, **layers()), maps(), other)["_norm"] == 9


def test_writes_reach_every_alias_and_no_earlier_reader():
    def function(m, x):
        y = m.norm(m.a(x))
        half, before = y[:, :2], y * 2
        y.relu_()
        z = m.norm(x)
        read = F.relu(z)
        z.add_(1)
        x = x + 0
        sum = m.norm(m.b(z)) + x
        x.mul_(3)
        F.dropout(z := m.a(x), 0.0).double().relu_()
        return half, before, read, F.relu(sum), m.b(z)

    check(Net(function, **layers()))


def test_writes_that_are_easy_to_miss():
    def forward(self, x):
        y, z = self.a(x), self.b(x)
        truthy = self.b(F.relu(y, 4)) + y  # As nn.ReLU(channels) calls it.
        padded = self.a(F.pad(z, (0, 1, 0, 1)))
        z.tensor_split(2, 1)[0].mul_(2)
        return truthy, padded, z.sum()

    check(Net(forward, **layers()))


def test_statistics_are_read_before_a_norm_moves_them():
    def forward(self, x):
        shifted = x + self.norm.running_mean.view(1, 4, 1, 1)
        normalized = self.norm(x + 5)
        return F.relu(shifted) * normalized

    check(Net(forward, **layers()))


def test_an_expanded_number_keeps_its_say_in_the_type():
    model = Net(lambda self, x, scale: self.a(x) * scale.expand_as(x), a=conv())
    inputs = maps(dtype=torch.float32), torch.tensor(1.5, dtype=torch.float64)
    assert_same_step(*twins(model, torch.float32), *inputs, tolerance=1e-4)


@pytest.mark.parametrize("door", [tileconv.compile, torch.compile], ids=["compile", "backend"])
def test_a_checkpoint_around_the_model_may_recompute_in_a_newer_graph(door, nothing_compiled_yet):
    def gradients(model, call):
        outputs = [checkpoint(call, input, use_reentrant=False) for input in inputs]
        return torch.autograd.grad(loss_of(outputs), list(model.parameters()))

    def forward(self, x):
        factor = x.shape[-1] ** -0.5
        return self.b(F.relu(self.norm(self.a(x))) * factor) * factor

    stock, inputs = Net(forward, **layers()).double(), [maps(2, 4, side, side) for side in (8, 6)]
    ours = copy.deepcopy(stock)
    call = door(ours, backend="tileconv") if door is torch.compile else door(ours)
    assert_equal(gradients(ours, call), gradients(stock, stock))


def test_an_input_is_written_where_eager_code_writes_it():
    assert check(Net(lambda m, x: m.b(m.a(x.relu_())), **layers())) == {"convolution": 2}


def test_a_shared_norm_moves_its_statistics_in_eagers_order():
    def function(m, x):
        first, second = m.norm(x), m.norm(3 * x + 1)
        mean = m.norm.running_mean.clone()
        return m.a(second), m.b(first), mean

    assert check(Net(function, **layers()))["_norm"] >= 1


def test_no_work_moves_across_a_change_of_grad_mode_or_autocast():
    def function(m, x):
        y, z = m.norm(m.a(x)), m.norm(x)
        with torch.no_grad():
            constant = m.b(m.a(x))
            y.add_(x)
            frozen = m.norm(x)
        with torch.autocast("cpu"):
            low = m.b(z)
        return m.b(y.relu()), m.b(m.a(x)), constant, m.a(frozen), low.float()

    check(Net(function, **layers()))


def test_an_expanded_view_keeps_its_place_in_autograd():
    def function(m, x):
        y = m.a(x)
        with torch.no_grad():
            constant = m.norm.weight[:, None, None].expand_as(y)
        shown = m.b(x).mean((2, 3), keepdim=True).expand_as(y)
        return y * constant, y * shown, shown

    check(Net(function, **layers()))
    input, gradients = maps(), []
    for model in twins(Net(function, **layers())):
        _, product, shown = model(input)
        gradients.append(torch.autograd.grad(product.sum() + shown.sum(), shown))
    torch.testing.assert_close(*gradients)


def test_padding_of_an_empty_axis():
    model = Net(lambda m, x: m.a(F.pad(x, (2, 2))), a=nn.Conv1d(4, 4, 3))
    assert check(model, maps(2, 4, 0)) == {"convolution": 1}


def test_in_place_arithmetic_keeps_its_type():
    def function(m, x):
        y = m.norm(x).float()
        y += x
        return y

    check(Net(function, **layers()))


def test_in_place_operations_keep_all_their_arguments():
    functions = [
        lambda y, x: y.add_(x, alpha=0.5),
        lambda y, x: torch.ops.aten.add_.Scalar(y, 2, 3),
        lambda y, x: torch.ops.aten.sub_.Scalar(y, 2, 3),
        lambda y, x: y.div_(3, rounding_mode="trunc") + x,
        lambda y, x: F.hardtanh(y, -0.2, 0.3, True),
        lambda y, x: F.leaky_relu(y, 0.3, True),
        lambda y, x: F.elu(y, 0.3, True),
    ]
    model = Net(lambda m, x: [f(m.norm(x), x) for f in functions], **layers())
    assert check(model)["_norm"] == len(functions)


def test_a_tensor_that_is_reshaped_in_place():
    def function(m, x):
        y = m.a(x)
        z = m.b(y.relu())
        y.transpose_(0, 1).unsqueeze_(0)
        return y, z

    assert check(Net(function, **layers())) == {"convolution": 2}


class ShiftedNorm(nn.BatchNorm2d):
    def forward(self, input):
        statistics = self.running_mean, self.running_var
        return F.batch_norm(input, *statistics, self.weight + 1, None, self.training)


def test_every_setting_of_a_norm():
    frozen, untracked = nn.BatchNorm2d(4).requires_grad_(False), nn.BatchNorm2d(4)
    untracked.track_running_stats = False
    zero_scale = nn.BatchNorm2d(4)
    norms = [
        *(frozen, untracked, zero_scale, ShiftedNorm(4), nn.SyncBatchNorm(4)),
        nn.BatchNorm2d(4).eval(),
        nn.BatchNorm2d(4, affine=False),
        nn.BatchNorm2d(4, track_running_stats=False),
        nn.InstanceNorm2d(4, track_running_stats=True),
    ]
    stock, compiled = twins(nn.Sequential(*(Residual(*block(norm)) for norm in norms)))
    for model in stock, compiled:
        model[2][1].weight.data[:2] = torch.tensor([0, -1])
    assert assert_same_step(stock, compiled, maps())["_norm_convolution"] == len(norms)


def test_a_cumulative_average():
    stock, compiled = twins(block(nn.BatchNorm2d(4, momentum=None)))
    for _ in range(2):
        assert assert_same_step(stock, compiled, maps())["convolution"] == 2


def test_one_value_a_channel_is_torchs_error_and_moves_no_statistic():
    stock, compiled = twins(block())
    for model in stock, compiled:
        with pytest.raises(ValueError, match="Expected more than 1 value per channel"):
            model(maps(1, 4, 1, 1))
    assert_equal(compiled.state_dict(), stock.state_dict())
    assert "_norm_convolution" in assert_same_step(stock, compiled, maps())


def test_several_passes_before_one_backward():
    results = []
    for model in twins(block()):
        torch.manual_seed(1)
        outputs = [model.train(training)(maps()) for training in (True, True)]
        loss_of(outputs).backward()
        results.append([parameter.grad for parameter in model.parameters()])
    assert_equal(*results)


def test_an_eval_pass_keeps_its_statistics_through_a_training_pass():
    stock, compiled = twins(block())
    input, other = maps(), 5 * maps()
    expected = torch.autograd.grad(loss_of([stock.eval()(input)]), list(stock.parameters()))
    output = compiled.eval()(input)
    compiled.train()(other)
    assert_equal(torch.autograd.grad(loss_of([output]), list(compiled.parameters())), expected)


def test_nan_and_infinities():
    def function(m, x):
        return (
            F.max_pool2d(F.relu6(x), 2),
            F.max_pool2d(x, 2, ceil_mode=True),
            F.relu(m.norm(x[:1])),
        )

    input = maps().round()
    input[0, 0, 0, 0], input[1, 1] = torch.nan, -torch.inf
    check(Net(function, **layers()), input)
