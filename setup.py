"""Builds the two binaries with CMake and Ninja, for the torch that is installed."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
PACKAGE = ROOT / "python" / "tileconv"
sys.path.insert(0, str(ROOT / "cmake"))

from find_cuda import choose  # noqa: E402
from find_torch import find_torch  # noqa: E402


class CMakeBuild(build_ext):
    def run(self) -> None:
        compiler = os.environ.get("CXX", "c++").split()[0]
        if shutil.which(compiler) is None:
            sys.exit(
                f"tileconv needs a C++20 compiler, and `{compiler}` was not found. Install one "
                "(on Debian or Ubuntu: apt install g++), or name it in CXX."
            )
        in_place = self.inplace or self.editable_mode
        output = PACKAGE if in_place else Path(self.build_lib).resolve() / "tileconv"
        # --fresh: the cache would name the tools of an earlier isolated build, which are gone.
        configure = ["cmake", "--fresh", "-S", str(ROOT), "-B", self.build_temp, "-G", "Ninja"]
        configure += [f"-DPython_EXECUTABLE={sys.executable}", f"-DTILECONV_OUTPUT_DIR={output}"]
        # Without activation, a virtual environment's cmake and ninja are not on PATH.
        path = os.pathsep.join([os.environ["PATH"], str(Path(sys.executable).parent)])
        for command in configure, ["cmake", "--build", self.build_temp]:
            if subprocess.run(command, env={**os.environ, "PATH": path}).returncode != 0:
                sys.exit("tileconv could not be built: the cause is above.")


def metadata() -> tuple[str, list[str]]:
    """The version and the requirements. A binary loads under one minor release of torch only."""
    version = re.findall(r'__version__ = "(.+)"', (PACKAGE / "__init__.py").read_text())[0]
    torch = find_torch()
    if torch is None or "sdist" in sys.argv:
        return version, ["torch", "numpy"]
    minor = "{}.{}".format(*torch.minor)
    flavour = "cpu"
    if choose(torch.cuda, os.environ).nvcc:
        flavour = "cu" + torch.cuda.replace(".", "") if torch.cuda else "cuda"
    return f"{version}+torch{minor}.{flavour}", [f"torch=={minor}.*", "numpy"]


version, requirements = metadata()
setup(
    version=version,
    install_requires=requirements,
    ext_modules=[Extension("tileconv._C", sources=[])],
    cmdclass={"build_ext": CMakeBuild},
)
