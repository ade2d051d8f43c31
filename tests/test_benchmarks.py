"""What the CPU benchmarks compute and refuse. No time is judged here."""

import sys

import pytest
import torch

import builds
import fit_costs
import layers
import many_cores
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
    ],
)
def test_bad_arguments_are_named(script, arguments, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [script.__name__, *arguments])
    with pytest.raises(SystemExit):
        script.main()
    error = capsys.readouterr().err.splitlines()[-1]
    assert all(argument in error for argument in arguments)
