"""Builds tileconv for the torch and the GPU that are here, then tests and times its CUDA kernels.

It needs no network: only nvcc, CMake, Ninja, and pytest with hypothesis beside torch. Each stage
can run alone, once `build` has. All that it writes is in build/gpu.
"""

import argparse
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[1]
BUILD = ROOT / "build" / "gpu"
SITE = BUILD / "site"  # The package goes here, and leaves an in-place build as it is.
NATIVE_TESTS = BUILD / "tests" / "cuda" / "cuda_tests"
# These tests import more than the others do.
NEEDS = {
    "test_compile_and_export.py": ["onnx", "onnxruntime", "onnxscript"],
    "test_torch_samples.py": ["expecttest"],
}


def tool(name: str) -> str:
    cuda = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
    folders = [Path(sys.executable).parent, *os.get_exec_path(), cuda / "bin"]
    found = shutil.which(name, path=os.pathsep.join(map(str, folders)))
    return found or sys.exit(f"`{name}` is neither on PATH nor in {cuda / 'bin'}.")


def run(*command: object, **variables: str) -> bool:
    words = [str(word) for word in command]
    print("$", shlex.join(words), flush=True)
    environment = {**os.environ, "PYTHONPATH": str(SITE), "PYTHONUNBUFFERED": "1", **variables}
    return subprocess.run(words, cwd=ROOT, env=environment).returncode == 0


def accesses_stay_wide() -> bool:
    """No element is one byte, so such an access is a wide one that nvcc has taken apart."""
    listings = {path.name: path.read_text() for path in BUILD.glob("csrc/cuda/*.ptx")}
    by_bytes = re.compile(r"\b(ld|st)\.(shared|global)\S*\.[usb]8\b")
    split = [name for name, text in listings.items() if by_bytes.search(text)]
    print(f"{len(split)} of {len(listings)} PTX files move single bytes", *split)
    return bool(listings) and not split


def build(options: argparse.Namespace) -> bool:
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
        f"-DTILECONV_CUDA_STRICT={options.strict}",
        "-DCMAKE_CUDA_FLAGS=-lineinfo",  # For compute-sanitizer. The code stays the same.
    ]
    loads = "from tileconv import _C; assert _C.has_cuda_kernels()"
    return (
        run(cmake, "-S", ROOT, "-B", BUILD, "-G", "Ninja", *settings, **switches)
        and run(cmake, "--build", BUILD, "--target", "all", "cuda_tests", **switches)
        and (not options.strict or accesses_stay_wide())
        and run(sys.executable, "-c", loads)
        and run(sys.executable, "-m", "tileconv")
    )


def test(options: argparse.Namespace) -> bool:
    """The primitives and kernels without torch, and then every Python test that takes a device."""
    files = []
    for path in sorted(ROOT.glob("tests/test_*.py")):
        if "device" not in path.read_text():  # Its imports then need not be installed.
            continue
        if missing := [name for name in NEEDS.get(path.name, []) if find_spec(name) is None]:
            print(f"Leaving out {path.name}, which needs {', '.join(missing)}.")
        else:
            files.append(path.relative_to(ROOT))
    # The project's own path would put python/ ahead of this build.
    pytest = [sys.executable, "-m", "pytest", "-o", "pythonpath=benchmarks", "-k", "cuda"]
    pytest += ["--tb=short", "--continue-on-collection-errors"]
    return all([run(NATIVE_TESTS), run(*pytest, *files)])


def sanitize(options: argparse.Namespace) -> bool:
    """Reaches every path of every kernel, without the slack that torch's allocator leaves."""
    sanitizer = [tool("compute-sanitizer"), "--error-exitcode=1"]
    tests = [NATIVE_TESTS, "every_path", "every_phase", "empty"]
    passed = [run(*sanitizer, f"--tool={check}", *tests) for check in ("memcheck", "racecheck")]
    return all(passed)


def bench(options: argparse.Namespace) -> bool:
    return run(sys.executable, ROOT / "benchmarks" / "gpu_layers.py")


STAGES: dict[str, Callable[[argparse.Namespace], bool]] = {
    stage.__name__: stage for stage in (build, test, sanitize, bench)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", metavar="stage", help=f"{', '.join(STAGES)} (all)")
    parser.add_argument(
        "--strict", action="store_true", help="fail the build on a register spill or a split access"
    )
    options = parser.parse_args()
    stages = options.stages or list(STAGES)
    if unknown := [stage for stage in stages if stage not in STAGES]:
        parser.error(f"there is no stage {unknown[0]!r}: choose from {', '.join(STAGES)}")
    if stages != ["build"] and not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} sees no GPU. Only `build` works without one.")
    if stages[0] != "build" and not NATIVE_TESTS.exists():
        sys.exit("Run the stage `build` first.")

    failed = []
    for stage in stages:
        start = time.perf_counter()
        passed = STAGES[stage](options)
        seconds = time.perf_counter() - start
        print(f"== {stage} {'passed' if passed else 'FAILED'} in {seconds:.0f} s", flush=True)
        failed += [] if passed else [stage]
        if "build" in failed:
            break
    sys.exit(f"Failed: {', '.join(failed)}." if failed else 0)


if __name__ == "__main__":
    main()
