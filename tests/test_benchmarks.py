"""What the CPU benchmarks compute and refuse. No time is judged here."""

import sys
from pathlib import Path

import pytest
import torch

import builds
import fit_costs
import layers
import many_cores
import models
import random_layers
from layer_table import read_layers, write_layers


def test_random_layers_follow_their_seed_and_survive_a_table(tmp_path):
    drawn = random_layers.draw_layers(seed=3, count=300)
    assert drawn[:50] == random_layers.draw_layers(seed=3, count=50)
    assert [layer.input for layer in drawn[:50]] != [
        layer.input for layer in random_layers.draw_layers(seed=4, count=50)
    ]
    assert len({layer.suite for layer in drawn}) == 3 * 3 * 2  # Groupings, ranks, transposed.
    write_layers(drawn, tmp_path / "drawn.csv")
    assert read_layers(tmp_path / "drawn.csv") == drawn


def test_the_fit_finds_known_rates_and_no_negative_one():
    matrix = torch.rand(60, 4, dtype=torch.float64)
    rates = torch.tensor([1.0, 7, 0.5, 3], dtype=torch.float64)
    torch.testing.assert_close(fit_costs.non_negative_least_squares(matrix, matrix @ rates), rates)
    rates[2] = -2
    fitted = fit_costs.non_negative_least_squares(matrix, matrix @ rates)
    others = torch.linalg.lstsq(matrix[:, [0, 1, 3]], matrix @ rates).solution
    assert fitted[2] == 0
    torch.testing.assert_close(fitted[[0, 1, 3]], others)


def test_each_target_has_rows_in_the_table():
    for kind, belongs, *_ in builds.TARGETS:
        assert any(map(belongs, read_layers())), kind


@pytest.mark.parametrize(
    "script, arguments",
    [
        (layers, ["--batch", "0"]),
        (layers, ["--table", "missing.csv"]),
        (random_layers, ["--csv", "missing/slowest.csv"]),
        (random_layers, ["--filter", "unheard-of"]),
        (many_cores, ["--filter", "(("]),
        (fit_costs, ["--random", "-1"]),
        (builds, ["missing"]),
        (models, ["--rounds", "0"]),
        (models, ["--chart", "missing/steps.png"]),
    ],
)
def test_bad_arguments_are_named(script, arguments, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [script.__name__, *arguments])
    with pytest.raises(SystemExit):
        script.main()
    error = capsys.readouterr().err.splitlines()[-1]
    assert all(argument in error for argument in arguments)


def test_this_build_counts_as_a_build(monkeypatch, capsys):
    folder = Path(models.tileconv.__file__).parents[1]
    monkeypatch.setattr(sys, "argv", ["builds", str(folder), "--filter", "unheard-of"])
    with pytest.raises(SystemExit):
        builds.main()
    assert "unheard-of" in capsys.readouterr().err.splitlines()[-1]


def test_saved_bytes_count_each_storage_once_and_no_parameter():
    layer, input = torch.nn.Linear(8, 4), torch.randn(5, 8, requires_grad=True)

    def forward():
        hidden = layer(input).relu()  # It saves the input, the weight and its result.
        return hidden[:2] * hidden[2:4]

    assert models.bytes_saved(layer, forward) == 4 * (5 * 8 + 5 * 4)


def test_a_model_is_held_to_the_faster_stock_side_and_to_eagers_bytes():
    figures = {
        "eager": models.Figures(1.0, 1.0, 100 * 2**20),
        "inductor": models.Figures(0.8, 9.0, None),
        "convert": models.Figures(0.3, 0.3, 100 * 2**20),
        "compile": models.Figures(0.4, 3.4, 60 * 2**20),
    }
    line = models.describe(models.Side("resnet18", "compile", "contiguous", 16), figures)
    assert line.endswith(
        "400 ms, 2.00× (target 2.1, MISSED), saved 60 MiB = 0.60 (target 0.7), "
        "first step +3.0 s, SLOWER THAN convert"
    )


@pytest.mark.parametrize("isa, target", [("amx", " (target 1.4{})"), ("avx512", "")])
def test_autocast_has_its_targets_on_a_unit_alone(isa, target, monkeypatch):
    monkeypatch.setattr(models.tileconv._C, "default_isa", lambda: isa)
    seconds = {"eager": 0.5, "compile": 0.4, "float32": 0.8}
    figures = {name: models.Figures(time, time, None) for name, time in seconds.items()}
    line = models.describe(models.Side("resnet50", "compile", "contiguous", 16, True), figures)
    assert f"1.25×{target.format(', MISSED')}, 2.00× float32{target.format('')}, first" in line
