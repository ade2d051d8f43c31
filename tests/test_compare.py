"""compare, and the report of `python -m tileconv`."""

import copy
import random
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import tileconv
from conv_models import images
from tileconv import _C


class Restless(nn.Module):
    """It changes its input, its buffers and three random states."""

    def __init__(self):
        super().__init__()
        self.first = nn.utils.spectral_norm(nn.Conv2d(3, 4, 3))
        self.middle = nn.Sequential(nn.BatchNorm2d(4), nn.Dropout())
        self.twice = nn.ConvTranspose2d(4, 4, 2, stride=2)
        self.unused = nn.Conv1d(1, 1, 1)

    def forward(self, input, gain):
        hidden = self.middle(self.first(input.mul_(gain))) + random.random() + np.random.rand()
        return {"image": self.twice(self.twice(hidden), output_size=[32, 40]), "count": 1}


def random_draws():
    return torch.rand(1).item(), random.random(), np.random.rand()


def seed_all():
    for seed in torch.manual_seed, random.seed, np.random.seed:
        seed(1)


@pytest.mark.parametrize("prepare", [tileconv.revert, tileconv.convert, tileconv.compile])
def test_compare_reports_each_layer_and_changes_nothing(device, prepare, capsys):
    model, input = Restless().to(device), images(device=device)
    model(input, 1.0)  # Leaves a computed weight, which deepcopy refuses.
    forward = prepare(model).forward
    before = copy.deepcopy([model.state_dict(), input]), [type(m) for m in model.modules()]
    seed_all()
    draws = random_draws()
    seed_all()

    result = tileconv.compare(model, input, gain=2.0)

    assert random_draws() == draws
    torch.testing.assert_close([model.state_dict(), input], before[0], rtol=0, atol=0)
    assert [type(module) for module in model.modules()] == before[1]
    assert model.forward == forward
    assert all(parameter.grad is None for parameter in model.parameters())
    names = ["first 2x3x10x12", "twice 2x4x8x10", "twice 2x4x16x20"]
    assert [row.name for row in result.layers] == names
    assert all(set(row.algorithm.split("+")) <= {"direct", "depthwise"} for row in result.layers)
    for row in *result.layers, result.step, result.compiled_step:
        assert min(row.stock_seconds, row.our_seconds) > 0
        assert row.difference < 1e-4
    lines = capsys.readouterr().out.splitlines()
    steps = ["whole step", "whole step, compiled"]
    assert [line.split("  ")[0] for line in lines[1:]] == [*names, *steps]


def test_compare_times_tiled_where_auto_would_hand_over(rehearse):
    rehearse("gpu")
    layer = nn.Conv2d(3, 4, 3)
    [handed_over] = tileconv.compare(layer, images()).layers
    with tileconv.algorithm("tiled"):
        before = tileconv._C.count_hand_overs()
        [tiled] = tileconv.compare(layer, images()).layers
    assert tileconv._C.count_hand_overs() == before > 0
    assert tiled.algorithm == "direct" != handed_over.algorithm


def test_compare_groups_equal_layers_and_compiles_the_last_row(capsys):
    def layer(**settings):
        return nn.Conv2d(3, 3, 3, padding="same", **settings)

    odd_ones = [layer(dilation=2), layer(bias=False), layer().requires_grad_(False), layer()]
    odd_ones[-1].register_forward_hook(lambda module, input, output: 2 * output)
    direct = tileconv.convert(layer(), "direct")
    model = nn.Sequential(layer(), layer(), *odd_ones, direct, layer(), nn.MaxPool2d(2), layer())
    results = []
    seen = _C.observe(lambda: results.append(tileconv.compare(model, images().requires_grad_())))
    counts = {row.name.split()[0]: row.count for row in results[0].layers}
    assert counts == {"0": 3, "2": 1, "3": 1, "4": 1, "5": 1, "6": 1, "9": 1}
    assert "0 2x3x10x12 and 2 like it" in capsys.readouterr().out
    assert "pool gradient" in seen.notes


def test_compare_shows_a_real_difference():
    class Biased(nn.Conv2d):
        def forward(self, input):
            return super().forward(input) * (1.5 if isinstance(self, tileconv.nn.Conv2d) else 1)

    result = tileconv.compare(Biased(3, 4, 3), images())
    assert [result.layers[0].difference, result.step.difference] == pytest.approx([0.5] * 2, 1e-4)


def test_compare_keeps_a_chosen_algorithm_and_works_without_gradients():
    with torch.inference_mode():
        layer = tileconv.nn.Conv2d(64, 64, 3, padding=1, algorithm="direct")
        result = tileconv.compare(layer, torch.randn(1, 64, 28, 28))
    assert result.layers[0].algorithm == "direct"


def report(monkeypatch, capsys, *arguments):
    monkeypatch.setattr(sys, "argv", ["tileconv", *arguments])
    runpy.run_module("tileconv", run_name="__main__")
    return capsys.readouterr().out


def test_the_report_has_what_a_bug_report_needs(monkeypatch, capsys):
    text = report(monkeypatch, capsys)
    for fact in tileconv.__version__, torch.__version__, _C.default_isa(), "threads:", "CUDA":
        assert fact in text
    assert Path(report(monkeypatch, capsys, "--library").strip()).is_file()
