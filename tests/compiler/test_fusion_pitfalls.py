"""Nothing is fused that must not be: what has gone wrong in other libraries' fusions."""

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
    iadd,
    layers,
    loss_of,
    maps,
    twins,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

import tileconv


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
