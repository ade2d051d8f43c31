import copy
import random

import pytest
import torch
import torch.nn.functional as F
from compiled_models import Net, assert_same_step, block, classifier, conv, maps, twins
from torch import nn

import tileconv


def test_a_model_that_is_all_ours():
    assert tileconv.report(classifier().double(), maps()).splitlines() == [
        "Sequential runs as one graph.",
        "tileconv does 100% of its multiply-adds, and computes 100% of its values.",
        "Fused:",
        "  1 × batch norm + ReLU + convolution",
        "  1 × batch norm + add + ReLU",
        "Ours, on their own:",
        "  2 × convolution",
        "  1 × max pool",
        "  1 × average pool",
        "  1 × linear",
        "Left to torch: nothing.",
        "Known to depend on the number of threads: nothing.",
    ]


def test_what_is_left_and_why():
    def function(m, x):
        y = F.mish(m.a(x))  # 240 values of 36 multiply-adds each.
        y[:, :2].relu_()
        return (y - m.a.bias[:, None, None]).flatten() @ x.new_ones(240, 108)

    text = tileconv.report(Net(function, a=conv()).double(), maps())
    assert "does 25% of its multiply-adds" in text
    assert "1 × relu: it works in place, on a shared tensor" in text
    assert text.endswith("threads: 1 × mish, 1 × sub (broadcast), 1 × matmul.")


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_only_the_mode_of_an_upsampling_that_depends_on_threads_is_named(mode):
    text = tileconv.report(nn.Upsample(scale_factor=2, mode=mode), maps())
    assert text.endswith("nothing." if mode == "nearest" else "1 × interpolate (bilinear).")


def test_where_the_graph_broke():
    def function(m, x):
        for layer in m.a:
            x = layer(x)
            print(end="")
        return x

    text = tileconv.report(Net(function, a=block()).double(), maps())
    assert f"test_report.py:{function.__code__.co_firstlineno + 3}, `print(" in text
    assert "2 × convolution" in text
    assert "1 × batch_norm, 1 × relu: it is in no graph" in text


def test_it_changes_nothing():
    class Busy(nn.Sequential):
        def forward(self, input, *, model):
            self.last = super().forward(input.add_(model))
            self[0].weight.data.mul_(random.random())
            return F.dropout(self.last)

    model, input = tileconv.compile(Busy(*block()).double()), maps()
    parameters, attributes = list(map(id, model.parameters())), dict(vars(model))
    before = copy.deepcopy([model.state_dict(), input, torch.get_rng_state()]), random.getstate()
    assert "convolution" in tileconv.report(model, input, model=1)
    torch.testing.assert_close(
        [model.state_dict(), input, torch.get_rng_state()], before[0], rtol=0, atol=0
    )
    assert random.getstate() == before[1]
    assert (list(map(id, model.parameters())), vars(model)) == (parameters, attributes)


def test_a_compiled_model_stays_compiled():
    stock, compiled = twins(block())
    assert tileconv.report(compiled, maps()) == tileconv.report(stock, maps())
    assert "_norm_convolution" in assert_same_step(stock, compiled, maps())


def test_bad_arguments():
    with pytest.raises(TypeError, match=r"model must be a torch.nn.Module, but got Tensor"):
        tileconv.report(maps())
    with pytest.raises(ValueError, match="call it once first"):
        tileconv.report(nn.LazyConv2d(4, 3), maps())


@pytest.mark.parametrize("inputs", [[], [torch.ones(1)]])
def test_explain_points_to_it(inputs):
    with pytest.raises(TypeError, match=r"got a Conv2d\. For a model, call tileconv\.report"):
        tileconv.explain(conv(), *inputs)
