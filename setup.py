"""Builds the two binaries with CMake and Ninja, once for each torch that find_torch.py finds."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
sys.path.insert(0, str(ROOT / "cmake"))

from find_cuda import choose  # noqa: E402
from find_torch import Torch, find_torches  # noqa: E402


def check_tools() -> None:
    if sys.platform in ("win32", "cygwin"):
        sys.exit(
            "tileconv does not build on Windows. Install it in WSL, where it is as on Linux: "
            "https://learn.microsoft.com/windows/wsl/install"
        )
    compiler = os.environ.get("CXX", "c++").split()[0]
    if shutil.which(compiler) is None:
        sys.exit(
            f"tileconv needs a C++20 compiler, and `{compiler}` was not found. Install one (on "
            "Debian or Ubuntu: apt install g++; on macOS: xcode-select --install), or name it in "
            "CXX."
        )


class CMakeBuild(build_ext):
    def run(self) -> None:
        check_tools()
        first, *others = find_torches()
        if self.inplace or self.editable_mode:
            package = ROOT / "python" / "tileconv"
        else:
            package = Path(self.build_lib).resolve() / "tileconv"
            # An earlier build may have left binaries of older sources, for another torch.
            shutil.rmtree(package / "_binaries", ignore_errors=True)
        for outdated in package.glob("*.so"):  # Version 0.1.0 kept them here.
            outdated.unlink()
        self.build_for(first, package, {})
        # The first torch decides on CUDA kernels for all.
        nvcc = choose(first.cuda, os.environ).nvcc
        cuda = {"TILECONV_CUDA": "1", "CUDACXX": nvcc} if nvcc else {"TILECONV_CUDA": "0"}
        for torch in others:
            self.build_for(torch, package, cuda)

    def build_for(self, torch: Torch, package: Path, variables: dict[str, str]) -> None:
        """All torches share a build folder, so Ninja compiles only what includes torch again."""
        # --fresh: the cache would name the tools of an earlier isolated build, which are gone.
        configure = ["cmake", "--fresh", "-S", str(ROOT), "-B", self.build_temp, "-G", "Ninja"]
        configure += [f"-DPython_EXECUTABLE={sys.executable}", f"-DTILECONV_OUTPUT_DIR={package}"]
        configure += [f"-DTILECONV_TORCH_DIR={torch.folder}"]
        # Without activation, a virtual environment's cmake and ninja are not on PATH.
        path = os.pathsep.join([os.environ["PATH"], str(Path(sys.executable).parent)])
        for command in configure, ["cmake", "--build", self.build_temp]:
            if subprocess.run(command, env={**os.environ, **variables, "PATH": path}).returncode:
                sys.exit(f"tileconv could not be built for torch {torch.version}: see above.")


setup(ext_modules=[Extension("tileconv._C", sources=[])], cmdclass={"build_ext": CMakeBuild})
