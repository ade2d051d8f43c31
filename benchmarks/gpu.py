"""Builds tileconv for the torch and the GPU that are here, then tests and times its CUDA kernels.

It needs no network: only nvcc, CMake, Ninja, and pytest with hypothesis beside torch. Each stage
can run alone, once `build` has. It builds in build/gpu, writes each stage's log and the benchmark's
table to --out, and prints a summary last.
"""

import argparse
import math
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[1]
BUILD = ROOT / "build" / "gpu"
SITE = BUILD / "site"  # The package goes here, and leaves an in-place build as it is.
NATIVE_TESTS = BUILD / "tests" / "cuda" / "cuda_tests"
COUNTS = ROOT / "benchmarks" / "gpu_counts.py"
# Each file has a process of its own, since one illegal address fails all that follows it.
NATIVE_FILES = [
    "test_primitives.cu",
    "test_planner.cpp",
    "test_random_passes.cpp",
    "test_lean_kernels.cpp",
    "test_large_tensors.cpp",
]
# In seconds. With one architecture and many cores, a build and one more stage fit into ten minutes.
BUILD_LIMIT, STAGE_LIMIT = 1800, 300
# These tests import more than the others do.
NEEDS = {
    "test_compile_and_export.py": ["onnx", "onnxruntime", "onnxscript"],
    "test_torch_samples.py": ["expecttest"],
}


def tool(name: str) -> str:
    cuda = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
    wheels = Path(torch.__file__).parents[1].glob("nvidia/cu*/bin")
    folders = [Path(sys.executable).parent, *os.get_exec_path(), cuda / "bin", *wheels]
    found = shutil.which(name, path=os.pathsep.join(map(str, folders)))
    if found is None:
        raise FileNotFoundError(f"`{name}` is neither on PATH nor in {cuda / 'bin'}.")
    return found


@dataclass
class Stage:
    """Runs a stage's commands into its log, and keeps what the summary says of them."""

    options: argparse.Namespace
    log: Path
    deadline: float
    findings: list[str] = field(default_factory=list)

    def run(self, *command: object, last_lines: int = 0, **variables: str) -> bool:
        words = [str(word) for word in command]
        line = f"$ {shlex.join(words)}"
        print(line, flush=True)
        paths = os.pathsep.join(filter(None, [str(SITE), os.environ.get("PYTHONPATH")]))
        environment = {**os.environ, "PYTHONPATH": paths, "PYTHONUNBUFFERED": "1", **variables}
        with self.log.open("a") as log:
            print(line, file=log, flush=True)
            start = self.log.stat().st_size
            process = subprocess.Popen(
                words, cwd=ROOT, env=environment, stdout=log, stderr=log, start_new_session=True
            )
            try:
                outcome = f"exit status {process.wait(self.deadline - time.monotonic())}"
            except subprocess.TimeoutExpired:
                outcome = "stopped at the stage's time limit"
            finally:
                if process.returncode is None:
                    os.killpg(process.pid, signal.SIGKILL)  # With its compilers and workers.
                    process.wait()
        lines = self.log.read_bytes()[start:].decode(errors="replace").splitlines()
        if process.returncode != 0:
            print(*lines[-40:], sep="\n", flush=True)
            self.findings.append(f"{outcome}: {line[:100]}")
            last_lines = max(last_lines, 3)
        self.findings += [text[:150] for text in lines[max(0, len(lines) - last_lines) :]]
        return process.returncode == 0


def accesses_stay_wide() -> bool:
    """No element is one byte, so such an access is a wide one that nvcc has taken apart.

    It also takes apart a store for which it doesn't know the kind of memory.
    """
    listings = {path.name: path.read_text() for path in BUILD.glob("csrc/cuda/*.ptx")}
    narrow = re.compile(r"\b(ld|st)\.(shared|global)\S*\.[usb]8\b|\bst(\.v\d)?\.[usbf]\d+\b")
    split = [name for name, text in listings.items() if narrow.search(text)]
    print(f"{len(split)} of {len(listings)} PTX files have split accesses", *split)
    return bool(listings) and not split


def build(stage: Stage) -> bool:
    """For TORCH_CUDA_ARCH_LIST, or else for the GPUs that are here."""
    gpus = {torch.cuda.get_device_capability(index) for index in range(torch.cuda.device_count())}
    here = " ".join(f"{major}.{minor}" for major, minor in sorted(gpus))
    switches = {
        "TILECONV_CUDA": "1",
        "TORCH_CUDA_ARCH_LIST": os.environ.get("TORCH_CUDA_ARCH_LIST", here),
    }
    built = shutil.ignore_patterns("*.so", "built_for_torch.txt", "__pycache__")
    shutil.copytree(ROOT / "python/tileconv", SITE / "tileconv", ignore=built, dirs_exist_ok=True)
    cmake = tool("cmake")
    settings = [
        f"-DCMAKE_MAKE_PROGRAM={tool('ninja')}",
        f"-DPython_EXECUTABLE={sys.executable}",
        f"-DTILECONV_OUTPUT_DIR={SITE / 'tileconv'}",
        f"-DTILECONV_CUDA_STRICT={stage.options.strict}",
        "-DCMAKE_CUDA_FLAGS=-lineinfo",  # For compute-sanitizer. The code stays the same.
    ]
    loads = "from tileconv import _C; assert _C.has_cuda_kernels()"
    targets = ["all", "cuda_tests", "list_launches"]
    counts = stage.options.strict and "9.0" in switches["TORCH_CUDA_ARCH_LIST"]
    return (
        stage.run(cmake, "-S", ROOT, "-B", BUILD, "-G", "Ninja", *settings, **switches)
        and stage.run(cmake, "--build", BUILD, "--target", *targets, **switches)
        and (not stage.options.strict or accesses_stay_wide())
        and (not counts or stage.run(sys.executable, COUNTS, "--limits", last_lines=10))
        and stage.run(sys.executable, "-c", loads)
        and stage.run(sys.executable, "-m", "tileconv")
    )


def test(stage: Stage) -> bool:
    """The primitives and kernels without torch, and then every Python test that takes a device."""
    files = []
    for path in sorted(ROOT.glob("tests/test_*.py")):
        if "device" not in path.read_text():  # Its imports then need not be installed.
            continue
        if missing := [name for name in NEEDS.get(path.name, []) if find_spec(name) is None]:
            stage.findings.append(f"left out {path.name}, which needs {', '.join(missing)}")
        else:
            files.append(path.relative_to(ROOT))
    # The project's own path would put python/ ahead of this build.
    pytest = [sys.executable, "-m", "pytest", "-o", "pythonpath=benchmarks", "-k", "cuda"]
    pytest += ["--tb=short", "--continue-on-collection-errors"]
    passed = [stage.run(NATIVE_TESTS, file, last_lines=1) for file in NATIVE_FILES]
    return all([*passed, stage.run(*pytest, *files, last_lines=8)])


def sanitize(stage: Stage) -> bool:
    """Reaches every path of every kernel, without the slack that torch's allocator leaves."""
    sanitizer = [tool("compute-sanitizer"), "--error-exitcode=1"]
    tests = [NATIVE_TESTS, "every_path", "every_phase", "empty"]
    passed = [
        stage.run(*sanitizer, f"--tool={check}", *tests, last_lines=2)
        for check in ("memcheck", "racecheck")
    ]
    return all(passed)


def bench(stage: Stage) -> bool:
    script, table = ROOT / "benchmarks" / "gpu_layers.py", stage.log.with_suffix(".csv")
    return stage.run(sys.executable, script, "--csv", table, last_lines=30)


STAGES: dict[str, Callable[[Stage], bool]] = {
    stage.__name__: stage for stage in (build, test, sanitize, bench)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", metavar="stage", help=f"{', '.join(STAGES)} (all)")
    parser.add_argument(
        "--strict",
        action="store_true",
        help="fail on a spill, a split access or too many instructions",
    )
    parser.add_argument("--out", type=Path, default=BUILD / "logs", help="a folder for the logs")
    parser.add_argument(
        "--limit",
        type=float,
        help=f"seconds for each stage ({STAGE_LIMIT}, and {BUILD_LIMIT} for the build)",
    )
    options = parser.parse_args()
    if options.limit is not None and not 0 < options.limit < math.inf:
        parser.error(f"--limit must be a positive number of seconds, but is {options.limit:g}")
    stages = options.stages or list(STAGES)
    if unknown := [stage for stage in stages if stage not in STAGES]:
        parser.error(f"there is no stage {unknown[0]!r}: choose from {', '.join(STAGES)}")
    if stages != ["build"] and not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} sees no GPU. Only `build` works without one.")
    if stages[0] != "build" and not NATIVE_TESTS.exists():
        sys.exit("Run the stage `build` first.")

    try:
        options.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"--out: {error}")

    failed, summary = [], [f"\nSummary. The logs are in {options.out}."]
    for name in stages:
        start = time.monotonic()
        limit = options.limit or (BUILD_LIMIT if name == "build" else STAGE_LIMIT)
        stage = Stage(options, options.out.resolve() / f"{name}.log", start + limit)
        stage.log.write_text("")
        try:
            passed = STAGES[name](stage)
        except FileNotFoundError as error:
            passed = False
            stage.findings.append(str(error))
        seconds = time.monotonic() - start
        summary.append(f"== {name} {'passed' if passed else 'FAILED'} in {seconds:.0f} s")
        summary += [f"   {finding}" for finding in stage.findings]
        failed += [] if passed else [name]
        if "build" in failed:
            break
    print(*summary, sep="\n", flush=True)
    sys.exit(f"Failed: {', '.join(failed)}." if failed else 0)


if __name__ == "__main__":
    main()
