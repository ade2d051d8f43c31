"""When the build has CUDA kernels, and for which GPUs."""

import runpy
from pathlib import Path

import pytest

RULES = runpy.run_path(str(Path(__file__).parents[1] / "cmake" / "find_cuda.py"))
architectures, choose = RULES["architectures"], RULES["choose"]


@pytest.fixture
def toolkit(tmp_path):
    """Makes a folder whose nvcc tells this version, and gives the variable that names it."""

    def make(version):
        nvcc = tmp_path / version / "bin" / "nvcc"
        nvcc.parent.mkdir(parents=True)
        nvcc.write_text(f"#!/bin/sh\necho 'Cuda compilation tools, release {version}, V'\n")
        nvcc.chmod(0o755)
        return {"CUDA_HOME": str(nvcc.parents[1])}

    return make


@pytest.mark.parametrize(
    ("arch_list", "expected"),
    [
        ("", "75-real;80-real;90-real;90-virtual"),
        ("8.6", "86-real"),
        ("5.0;7.0+PTX;7.5; 8.0 12.0+PTX", "75-real;80-real;120-real;120-virtual"),
        ("9.0a 9.0a", "90a-real"),
        ("Volta;Ampere", "80-real;86-real;86-virtual"),
        ("6.1", ""),
    ],
)
def test_architecture_lists(arch_list, expected):
    assert architectures(arch_list) == expected


def test_built_for_a_torch_with_the_same_major_version(toolkit):
    home = toolkit("12.4")
    assert choose("12.8", home) == (f"{home['CUDA_HOME']}/bin/nvcc", architectures(""), "")


def test_left_out_quietly_for_a_cpu_torch_or_when_switched_off(toolkit):
    home = toolkit("13.0")
    assert choose("", home) == choose("13.0", {**home, "TILECONV_CUDA": "0"}) == ("", "", "")


def test_left_out_with_a_warning_that_names_the_cause(toolkit, tmp_path):
    for environment, cause in [
        (toolkit("12.8"), "no nvcc for torch's CUDA 13.0"),
        ({"CUDACXX": str(tmp_path / "gone")}, "gone"),
        ({**toolkit("13.0"), "TORCH_CUDA_ARCH_LIST": "7.0"}, "'7.0' names no GPU"),
    ]:
        choice = choose("13.0", environment)
        assert not choice.nvcc
        assert cause in choice.warning


def test_the_switch_builds_beside_any_torch(toolkit):
    environment = {**toolkit("12.8"), "TILECONV_CUDA": "1"}
    assert choose("", environment).nvcc
    assert choose("13.0", environment).nvcc


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"TILECONV_CUDA": "yes"}, "must be 0 or 1, but is 'yes'"),
        ({"TILECONV_CUDA": "1"}, "no nvcc for CUDA 12 or newer"),
        ({"TORCH_CUDA_ARCH_LIST": "8.0 sm_90"}, "holds 'sm_90'"),
    ],
)
def test_refusals(toolkit, variables, message):
    with pytest.raises(SystemExit, match=message):
        choose("11.8", {**toolkit("11.8"), **variables})
