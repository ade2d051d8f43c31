"""What "auto" does on a GPU, played on the CPU, and `python -m tileconv --check`."""

import runpy
import sys
import warnings
from dataclasses import replace

import pytest
import torch

import tileconv
from conv_cases import Case, check
from tileconv import _C

DEPTHWISE = Case((2, 32, 9, 9), (32, 1, 3, 3), padding=1, groups=32)
CHANNELS_LAST = ("channels_last",) * 3


def hand_overs_in(case, dtype=torch.float32):
    """Of the forward and the backward pass. Their results must be right, whoever made them."""
    before = _C.count_hand_overs()
    check(case, dtype)
    return _C.count_hand_overs() - before


@pytest.mark.parametrize(
    "case, dtype, reason",
    [
        (DEPTHWISE, torch.float32, None),
        (DEPTHWISE, torch.bfloat16, None),
        (replace(DEPTHWISE, weight=(64, 1, 3, 3)), torch.float32, None),
        (Case((2, 32, 40), (32, 1, 4), groups=32, layouts=CHANNELS_LAST), torch.float32, None),
        (replace(DEPTHWISE, layouts=CHANNELS_LAST), torch.float64, None),
        (replace(DEPTHWISE, dilation=2), torch.float16, None),
        (Case((2, 8, 9, 9), (8, 1, 3, 3), groups=8), torch.float16, None),
        (DEPTHWISE, torch.float16, "float16"),
        (replace(DEPTHWISE, layouts=CHANNELS_LAST), torch.float32, "channels_last"),
        (replace(DEPTHWISE, layouts=CHANNELS_LAST), torch.bfloat16, "channels_last"),
        (replace(DEPTHWISE, transposed=True), torch.float32, "transposed"),
        (replace(DEPTHWISE, weight=(32, 2, 3, 3), groups=16), torch.float32, "grouped"),
        (Case((2, 1, 9, 9), (4, 1, 3, 3)), torch.float32, "dense"),
    ],
)
def test_auto_keeps_just_what_torch_gives_its_simple_kernel(rehearse, case, dtype, reason):
    rehearse("gpu")
    input, weight, *_ = case.tensors(dtype)
    text = tileconv.explain(input, weight, transposed=case.transposed, **case.keywords)
    assert text.count("handed over") == (3 if reason else 0)
    assert reason is None or f"{reason} " in text.splitlines()[1]
    if dtype.itemsize > 2:  # torch's CPU kernels for the half types aren't held to our bounds.
        assert hand_overs_in(case, dtype) == (2 if reason else 0)
    with tileconv.algorithm("tiled"):
        assert hand_overs_in(case, dtype) == 0


def test_the_check_runs_once_and_leaves_the_random_state(rehearse):
    rehearse("gpu")
    tensors = DEPTHWISE.tensors()
    state = torch.get_rng_state()
    first, second = (_C.observe(lambda: DEPTHWISE.ours(*tensors)).notes for _ in range(2))
    assert sum(first.values()) > 8 * sum(second.values())
    assert torch.equal(torch.get_rng_state(), state)


def test_a_failed_check_warns_once_and_hands_everything_over(rehearse):
    rehearse("faulty gpu")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        counts = [hand_overs_in(DEPTHWISE, dtype) for dtype in (torch.float32, torch.float64) * 2]
    assert counts == [2] * 4
    assert ["--check" in str(warning.message) for warning in caught] == [True]


def test_nothing_unchecked_is_captured(rehearse):
    rehearse("capturing gpu")
    assert not _C.observe(lambda: check(DEPTHWISE)).notes
    assert "captured" in tileconv.explain(*DEPTHWISE.tensors()[:2], groups=32)


def test_the_command_passes_here(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["tileconv", "--check"])
    runpy.run_module("tileconv", run_name="__main__")
    output = capsys.readouterr().out
    assert output.count("winograd") == len(_C.available_isas())
    assert output.endswith("checks passed.\n")


def test_the_command_finds_one_wrong_gradient(rehearse, monkeypatch, capsys):
    rehearse("faulty gpu")
    monkeypatch.setattr(sys, "argv", ["tileconv", "--check"])
    with pytest.raises(SystemExit, match="1"):
        runpy.run_module("tileconv", run_name="__main__")
    output = capsys.readouterr().out
    assert output.count("WRONG") == 3 * len(_C.available_isas())
    assert "checks FAILED" in output
