"""Building and installing. `make test-install` runs the slow tests that CI runs."""

import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest
import torch

import tileconv

ROOT = Path(__file__).parents[1]
TORCH_VERSION = torch.__version__.split("+")[0]
TORCH_MINOR = TORCH_VERSION.rsplit(".", 1)[0]

TRAIN = """
import importlib.metadata, sys, torch, tileconv

assert not tileconv.__file__.startswith(sys.argv[1]), tileconv.__file__
model = tileconv.convert(torch.nn.Conv2d(3, 3, 3, padding=1), "tiled")
optimizer, images = torch.optim.SGD(model.parameters(), 0.5), torch.randn(8, 3, 32, 32)
for _ in range(40):
    optimizer.zero_grad()
    loss = (model(images) - images).square().mean()
    loss.backward()
    optimizer.step()
assert loss < 1e-4, loss
assert len(list(tileconv.WeightedSampler([1.0, 2.0], 5))) == 5
assert len({line.split()[-1] for line in open("/proc/self/maps") if "libgomp" in line}) == 1
print(importlib.metadata.version("tileconv"))
"""


def run(*command, cwd, fails=False, **variables):
    """Runs a command that can't see the checkout's package, and returns all that it printed."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env={**environment, **{name: str(value) for name, value in variables.items()}},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert (done.returncode != 0) == fails, done.stdout
    return done.stdout


def test_import_under_another_torch_says_how_to_rebuild(tmp_path):
    package = shutil.copytree(Path(tileconv.__file__).parent, tmp_path / "tileconv")
    (package / "built_for_torch.txt").write_text("2.1.0\n")
    (package / "libtileconv.so").write_text("Loading this would fail.")
    output = run(sys.executable, "-c", "import tileconv", cwd=tmp_path, fails=True)
    assert "ImportError: tileconv was built for torch 2.1, but this is torch" in output
    assert "pip install" in output


def build_output(tmp_path, **variables):
    command = sys.executable, "setup.py", "build_ext", "-t", tmp_path, "-b", tmp_path
    output = run(*command, cwd=ROOT, fails=True, **variables)
    assert "Traceback" not in output
    return output


def test_a_missing_compiler_gets_a_plain_message(tmp_path):
    assert "needs a C++20 compiler, and `no-such++`" in build_output(tmp_path, CXX="no-such++")


def test_an_old_torch_gets_a_plain_message(tmp_path):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/__init__.py").touch()
    (tmp_path / "torch/version.py").write_text("__version__ = '2.4.1'\ncuda = None\n")
    assert "needs torch 2.11 or newer" in build_output(tmp_path, PYTHONPATH=tmp_path)


def installed_version(folder, *pip_arguments):
    """Installs into a new environment that has this torch, and trains a model there."""
    venv.create(folder / "venv", with_pip=True)
    python = folder / "venv/bin/python"
    pip = python, "-m", "pip", "install", "--no-compile"
    run(*pip, f"torch=={TORCH_VERSION}", cwd=folder)
    run(*pip, *pip_arguments, cwd=folder)
    return run(python, "-c", TRAIN, ROOT, cwd=folder).splitlines()[-1]


@pytest.mark.slow
def test_wheel(tmp_path):
    (wheel,) = ROOT.glob("dist/*.whl")  # From `make wheel`.
    assert "manylinux" in wheel.name
    version = installed_version(tmp_path, wheel)
    assert version.startswith(f"{tileconv.__version__}+torch{TORCH_MINOR}.")


@pytest.mark.slow
@pytest.mark.parametrize("editable", [False, True])
def test_install_from_git(tmp_path, editable):
    run("git", "clone", ROOT, "clone", cwd=tmp_path)
    source = ["-e", "./clone"] if editable else [f"git+{(tmp_path / 'clone').as_uri()}"]
    assert f"+torch{TORCH_MINOR}." in installed_version(tmp_path, *source)


@pytest.mark.slow
def test_cpp_example_trains_as_python_does(tmp_path):
    example, package = ROOT / "examples/cpp", Path(tileconv.__file__).parents[1]
    run(sys.executable, example / "save_model.py", "model.pt", cwd=tmp_path, PYTHONPATH=package)
    library = run(sys.executable, "-m", "tileconv", "--library", cwd=package).splitlines()[-1]
    options = (
        f"-DTILECONV_LIBRARY={library}",
        f"-DCMAKE_PREFIX_PATH={torch.utils.cmake_prefix_path}",
    )
    run("cmake", "-S", example, "-B", ".", *options, cwd=tmp_path)
    run("cmake", "--build", ".", cwd=tmp_path)
    linked = run("ldd", "fine_tune", cwd=tmp_path)
    assert "libtileconv" in linked
    assert "libpython" not in linked and "libtorch_python" not in linked
    lines = run("./fine_tune", "model.pt", cwd=tmp_path).splitlines()

    layers = (
        torch.nn.Conv2d(3, 32, 4, 2, 1),
        torch.nn.ReLU(),
        torch.nn.ConvTranspose2d(32, 3, 4, 2, 1),
    )
    stock = torch.nn.Sequential(*layers)
    stock.load_state_dict(torch.jit.load(tmp_path / "model.pt").state_dict())
    torch.manual_seed(0)
    optimizer, images = torch.optim.SGD(stock.parameters(), 0.2), torch.randn(4, 3, 32, 32)
    assert len(lines) == 20
    for line in lines:
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(stock(images), images)
        loss.backward()
        optimizer.step()
        assert float(line.split()[1]) == pytest.approx(loss.item(), rel=1e-3)
