"""Writes and aliases that a graph's examples don't show, under `compile` and `freeze`."""

import pytest
import torch
import torch.nn.functional as F
from compiled_models import Net, assert_same_step, conv, maps, randomized, tensors_in, twins
from test_frozen_layers import assert_same
from torch import nn

import tileconv


def model_of(function):
    model = Net(function, a=conv(), b=conv(), norm=nn.BatchNorm2d(4)).double()
    model.register_buffer("table", maps(2, 4))
    model.register_buffer("row", model.table[0])
    return randomized(model)


def constrained_weight(m, x):
    m.a.weight.data = torch.renorm(m.a.weight.data, 2, 0, 0.25)
    return m.norm(m.a(x))


def assigned_buffer(m, x):
    m.norm.running_mean.data = m.norm.running_mean.data + x.mean((0, 2, 3))
    return m.norm(m.a(x))


def adapted_statistics(m, x):
    F.batch_norm(m.a(x), m.norm.running_mean, m.norm.running_var, training=True)
    return m.norm(m.b(x))


def scratch_statistics(m, x):
    mean, variance = torch.zeros(4).double(), torch.ones(4).double()
    y = F.batch_norm(x, mean, variance, training=True, momentum=1.0)
    return m.a(y) * variance.sqrt()[:, None, None]


def list_of_buffers(m, x):
    torch._foreach_add_([m.norm.running_mean], [x.mean((0, 2, 3))])
    return m.norm(m.a(x))


def renormalized_embedding(m, x):
    return F.embedding((x[0, 0] > 0).long(), m.table, max_norm=0.1) @ (m.table * 2).T


def buffers_that_overlap(m, x):
    m.table.add_(x.mean((0, 2, 3)))
    return m.a(x) + m.row[:, None, None]


def second_of_two_views(m, x):
    sums = torch.zeros(4).double()
    means, view = torch.broadcast_tensors(x.mean((0, 2, 3)), sums)
    view += means
    return sums * 2


def idle_dropout_of_a_slice(m, x):
    sums = torch.zeros(2, 8).double()
    F.dropout(sums[:, :4], training=False).add_(x.mean((0, 2, 3)))
    return sums * 2


def constants_among_the_results(m, x):
    return m.a(x), torch.zeros(()).double().type_as(x), torch.arange(3.0).double().to(x)


@pytest.mark.parametrize(
    "function",
    [
        constrained_weight,
        assigned_buffer,
        adapted_statistics,
        scratch_statistics,
        list_of_buffers,
        renormalized_embedding,
        buffers_that_overlap,
        second_of_two_views,
        idle_dropout_of_a_slice,
        constants_among_the_results,
    ],
)
def test_freeze_folds_nothing_that_changes(function):
    model = model_of(function).eval()
    frozen = tileconv.freeze(model)
    for input in maps(), maps(3, 4, 7, 8):
        with torch.no_grad():
            expected = model(input)
        found = frozen(input)
        torch.testing.assert_close(found, expected)
        for tensor in tensors_in(found):
            tensor.add_(1)


def test_one_input_that_is_passed_twice_stays_one():
    model = Net(lambda m, first, second: m.a(second) + first.relu_() + second, a=conv()).double()
    ours = maps().transpose(2, 3)
    theirs = ours.clone()
    with torch.no_grad():
        torch.testing.assert_close(tileconv.freeze(model)(ours, ours), model(theirs, theirs))


def test_a_constant_is_folded_only_where_that_changes_nothing():
    def function(m, x):
        turned = (m.a.weight.transpose(0, 3) * m.row).transpose(0, 3)
        weight = turned.view(4, -1).view(4, 4, 3, 3)
        return F.conv2d(x, weight) * torch.arange(4.0).double().log()[:, None, None]

    model = model_of(function).eval()
    assert_same(tileconv.freeze(model), model, maps())


def test_a_result_that_is_changed_through_its_data():
    def function(m, x):
        y = m.b(m.a(x)).sigmoid()
        y.data.round_()
        return y

    stock, compiled = twins(model_of(function))
    assert_same_step(stock, compiled, maps())
    assert "changes a result through `.data`" in tileconv.report(compiled, maps())


def test_a_weight_that_is_changed_through_its_data_costs_no_fusion():
    stock, compiled = twins(model_of(constrained_weight))
    assert "_norm" in assert_same_step(stock, compiled, maps())
