"""The parts of the GPU scripts in benchmarks/ that need neither a GPU nor nvcc."""

import csv
import importlib
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    return importlib.import_module


def exit_of(module, monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", [module.__name__, *arguments])
    with pytest.raises(SystemExit) as stop:
        module.main()
    return stop.value.code


class HostEvent:
    def __init__(self, enable_timing):
        self.time = None

    def record(self):
        self.time = time.perf_counter()

    def synchronize(self):
        pass

    def elapsed_time(self, end):
        return (end.time - self.time) * 1e3


@pytest.fixture
def layers_on_cpu(script, monkeypatch):
    """The benchmark, with the CPU in the GPU's place and small layers of each kind."""
    module = script("gpu_layers")
    kinds = {module.kind_of(layer): layer for layer in module.read_layers() if layer.input[1:]}
    small = [replace(layer, batch=1, input=(3,) * len(layer.input)) for layer in kinds.values()]
    monkeypatch.setattr(module, "read_layers", lambda: small)
    monkeypatch.setattr(module, "DEVICE", "cpu")
    monkeypatch.setattr(module, "fresh_process", lambda: ThreadPoolExecutor(1))
    monkeypatch.setattr(module, "captured", lambda call, _: SimpleNamespace(replay=call))
    monkeypatch.setattr(torch.cuda, "Event", HostEvent)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "no GPU")
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: None)
    return module


def test_the_benchmark_reports_each_target(layers_on_cpu, monkeypatch, capsys):
    assert exit_of(layers_on_cpu, monkeypatch, "--rounds=1", "--dtype=float32", "--no-tf32") == 0
    output = capsys.readouterr().out
    for target in "2×", "1.2×", "0.6×", "0.95×":
        assert f"(target {target})" in output


def test_the_benchmark_fails_on_a_wrong_result(layers_on_cpu, monkeypatch):
    right = layers_on_cpu.tileconv.conv3d
    monkeypatch.setattr("tileconv.conv3d", lambda *args, **kwargs: right(*args, **kwargs) * 1.01)
    message = exit_of(layers_on_cpu, monkeypatch, "--rounds=1", "--dtype=float32", "--filter=x3d")
    assert "exceeds its bound in x3d/dw" in message


def test_a_failing_row_ends_neither_the_benchmark_nor_its_table(
    layers_on_cpu, monkeypatch, tmp_path, capsys
):
    right, calls = layers_on_cpu.measure, []

    def measure(*arguments):
        calls.append(arguments)
        if len(calls) == 1:
            raise RuntimeError("an illegal memory access")
        return right(*arguments)

    monkeypatch.setattr(layers_on_cpu, "measure", measure)
    table = tmp_path / "rows.csv"
    message = exit_of(layers_on_cpu, monkeypatch, "--rounds=1", "--dtype=float32", f"--csv={table}")
    assert "1 rows went wrong" in message
    assert "illegal memory access" in message
    rows = list(csv.DictReader(table.read_text().splitlines()))
    assert len(rows) == len(calls) - 1 == 5
    assert all(float(row["tiled"]) > 0 for row in rows)
    assert "geometric mean" in capsys.readouterr().out


def test_the_summary_names_missed_targets_and_wrong_rules(script):
    module = script("gpu_layers")
    rows = [
        module.Row("depthwise", "a", 1, tiled=0.5, auto=0.5, handed_over=False, error=0),
        module.Row("depthwise", "b", 1, tiled=18, auto=18, handed_over=False, error=0),
        module.Row("dense", "c", 1, tiled=1.5, auto=1, handed_over=True, error=0),
    ]
    assert module.summary(rows) == [
        "depthwise, geometric mean: 3.00× (target 2×)",
        "dense, geometric mean: 1.50× (target 0.6×)",
        "weakest under auto, a: 0.50× (target 0.95×)  MISSED",
        "kept, but ours is slower: a, 0.50×",
        "handed over, but ours is faster: c, 1.50×",
    ]


@pytest.mark.parametrize(
    ("failing", "ran"),
    [("build", ["build"]), ("test", ["build", "test", "sanitize", "bench"])],
)
def test_only_a_failed_build_stops_the_later_stages(script, monkeypatch, tmp_path, failing, ran):
    module, seen = script("gpu"), []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    for name in module.STAGES:
        monkeypatch.setitem(module.STAGES, name, lambda _, n=name: seen.append(n) or n != failing)
    assert exit_of(module, monkeypatch, f"--out={tmp_path}") == f"Failed: {failing}."
    assert seen == ran


def test_a_stage_stops_at_its_limit_and_leaves_a_log_and_a_summary(
    script, monkeypatch, tmp_path, capsys
):
    module = script("gpu")
    hangs = "echo so far; sleep 600"
    monkeypatch.setitem(module.STAGES, "build", lambda stage: stage.run("sh", "-c", hangs))
    assert (
        exit_of(module, monkeypatch, "build", f"--out={tmp_path}", "--limit=1") == "Failed: build."
    )
    assert (tmp_path / "build.log").read_text().endswith("\nso far\n")
    summary = capsys.readouterr().out.split("Summary")[1]
    assert "time limit" in summary
    assert summary.endswith("so far\n")


def test_the_script_runs_each_file_of_the_native_tests(script):
    sources = (Path(__file__).parent / "cuda" / "CMakeLists.txt").read_text()
    files = script("gpu").NATIVE_FILES
    assert files[0] == "test_primitives.cu"
    assert set(files) == set(re.findall(r"test_\w+\.c\w+", sources))


@pytest.mark.parametrize(
    ("listing", "passes"),
    [
        ("ld.shared.v4.u32 {%r1", True),
        ("ld.shared.u8 %rs1, [%r2];", False),
        ("st.u32 [%rd1+4], %r2;", False),
        ("st.global.v4.b32 [%rd1], {%r1", True),
        (None, False),
    ],
)
def test_the_strict_build_refuses_split_accesses(script, monkeypatch, tmp_path, listing, passes):
    module = script("gpu")
    monkeypatch.setattr(module, "BUILD", tmp_path)
    if listing:
        (tmp_path / "csrc/cuda").mkdir(parents=True)
        (tmp_path / "csrc/cuda/merge.ptx").write_text(listing)
    assert module.accesses_stay_wide() == passes


def as_listing(*lines):
    return "".join(
        f"        /*{16 * index:04x}*/    {line} ;\n" for index, line in enumerate(lines)
    )


def run_listing(module, lines, threads, regions=None):
    machine = module.Machine(b"", [0], threads, 16, regions)
    machine.run(module.parse(as_listing(*lines)))
    return machine


def test_a_warp_issues_what_any_of_its_threads_reaches(script):
    # Thread t goes round the loop max(t, 1) times, so the two warps go 31 and 63 times.
    lines = [
        "S2R R0, SR_TID.X",
        "BSSY B0, 0x60",
        "IADD3 R0, R0, -0x1, RZ",
        "ISETP.GT.AND P0, PT, R0, RZ, PT",
        "@P0 BRA 0x20",
        "BSYNC B0",
        "@P0 MOV R1, 0x7",
        "EXIT",
    ]
    assert run_listing(script("machine_code"), lines, 64).issued == 2 * 5 + 3 * (31 + 63)


def test_threads_meet_again_after_code_that_lies_out_of_line(script):
    lines = [
        "S2R R0, SR_TID.X",
        "ISETP.GE.AND P0, PT, R0, 0x1, PT",
        "@P0 BRA 0x60",
        "BSYNC B0",
        "MOV R1, 0x7",
        "EXIT",
        "BRA 0x30",
    ]
    assert run_listing(script("machine_code"), lines, 32).issued == len(lines) + 1


@pytest.mark.parametrize("line", ["@!P0 EXIT P1", "@!P0 BRA P1, 0x30"])
def test_a_jump_with_two_predicates_takes_both(script, line):
    lines = [line, "MOV R1, 0x7", "MOV R2, 0x7", "EXIT"]
    assert run_listing(script("machine_code"), lines, 32).issued == len(lines)


@pytest.mark.parametrize(
    ("line", "fault"),
    [
        ("POPC R0, R1", "doesn't know"),
        ("LDS R0, [0x410]", "bounds"),
        ("LDS R0, [0x402]", "aligned"),
    ],
)
def test_the_interpreter_refuses_what_it_cannot_run(script, line, fault):
    with pytest.raises(RuntimeError, match=fault):
        run_listing(script("machine_code"), [line, "EXIT"], 32)


def test_the_counts_fail_on_a_wrong_result_or_past_a_limit(script, monkeypatch):
    module = script("gpu_counts")
    monkeypatch.setattr(module, "LIST_LAUNCHES", Path(__file__))
    # A kernel that exits at once writes no result.
    launch = module.Launch("idle", 0, 1, 32, 0, "")
    monkeypatch.setattr(module, "list_launches", lambda _: [launch])
    monkeypatch.setattr(module, "code_of", lambda _: module.parse(as_listing("EXIT")))
    monkeypatch.setattr(module, "count", lambda job: 31 if job.channels_last else 30)
    faults = exit_of(module, monkeypatch, "--limits", "--filter=block3.dw", "--dtype=float32")
    assert [line.split(":")[0] for line in faults.splitlines()] == [
        "a wrong forward",
        "more than 30 instructions an output",
    ]
