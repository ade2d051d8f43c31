"""Building and installing. `make test-install` runs the slow tests that CI runs."""

import shutil
import sys
import venv
from pathlib import Path

import pytest
import torch

import tileconv
from commands import ROOT, run
from tileconv import _native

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
if sys.platform == "linux":
    assert len({line.split()[-1] for line in open("/proc/self/maps") if "libgomp" in line}) == 1
print(importlib.metadata.version("tileconv"))
"""


@pytest.fixture
def binaries(tmp_path):
    """Those for this torch, in a copy of the package that holds no others."""
    package, folder = tmp_path / "tileconv", _native.BINARIES_DIR
    shutil.copytree(_native.PACKAGE_DIR, package, ignore=shutil.ignore_patterns("_binaries"))
    return shutil.copytree(folder, package / folder.relative_to(_native.PACKAGE_DIR))


def import_error(folder, *flags):
    output = run(sys.executable, *flags, "-c", "import tileconv", cwd=folder, fails=True)
    return output[output.rindex("Error: ", 0, output.rindex("pip install")) :]


def test_import_under_another_torch_says_what_there_is_and_how_to_rebuild(tmp_path, binaries):
    shutil.copytree(binaries, binaries.with_name("torch1.13"))
    binaries.rename(binaries.with_name("torch1.9"))
    message = import_error(tmp_path)
    assert f"binaries for torch 1.9, 1.13, but this is torch {torch.__version__}" in message
    assert "--no-cache-dir ." in message and "pip install 'torch==1.13.*'" in message


def test_import_without_torch_says_which_to_install(tmp_path, binaries):
    assert f"pip install 'torch=={TORCH_MINOR}.*'" in import_error(tmp_path, "-S")


def test_binaries_that_do_not_load_get_a_plain_message(tmp_path, binaries):
    (binaries / _native.LIBRARY.name).write_text("Loading this fails.")
    assert f"binaries for torch {_native.built_for_torch()} don't load" in import_error(tmp_path)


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


def test_a_folder_without_torch_gets_a_plain_message(tmp_path):
    assert "is not torch's folder" in build_output(tmp_path, TILECONV_TORCH_DIRS=tmp_path)


def test_windows_is_sent_to_wsl():
    script = (
        "import runpy, sys, setuptools; setuptools.setup = lambda **given: None;"
        "setup = runpy.run_path('setup.py'); sys.platform = 'win32';"
        "setup['CMakeBuild'](setuptools.Distribution()).run()"
    )
    assert "Install it in WSL" in run(sys.executable, "-c", script, cwd=ROOT, fails=True)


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
    assert "manylinux" in wheel.name or sys.platform != "linux"
    assert installed_version(tmp_path, wheel) == tileconv.__version__


@pytest.mark.slow
@pytest.mark.parametrize("editable", [False, True])
def test_install_from_git(tmp_path, editable):
    run("git", "clone", ROOT, "clone", cwd=tmp_path)
    source = ["-e", "./clone"] if editable else [f"git+{(tmp_path / 'clone').as_uri()}"]
    assert installed_version(tmp_path, *source) == tileconv.__version__


@pytest.fixture(scope="module")
def cpp_examples(tmp_path_factory):
    """A folder with the programs of examples/cpp, and a model for each."""
    folder = tmp_path_factory.mktemp("examples")
    example, package = ROOT / "examples/cpp", Path(tileconv.__file__).parents[1]
    for arguments in ["model.pt"], ["--frozen", "frozen.pt"]:
        run(sys.executable, example / "save_model.py", *arguments, cwd=folder, PYTHONPATH=package)
    library = run(sys.executable, "-m", "tileconv", "--library", cwd=package).splitlines()[-1]
    options = (
        f"-DTILECONV_LIBRARY={library}",
        f"-DCMAKE_PREFIX_PATH={torch.utils.cmake_prefix_path}",
    )
    run("cmake", "-S", example, "-B", ".", *options, cwd=folder)
    run("cmake", "--build", ".", cwd=folder)
    for program in "fine_tune", "serve":
        linked = run("ldd", program, cwd=folder)
        assert "libtileconv" in linked
        assert "libpython" not in linked and "libtorch_python" not in linked
    return folder


@pytest.mark.slow
def test_cpp_example_serves_as_python_does(cpp_examples):
    lines = run("./serve", "frozen.pt", cwd=cpp_examples).splitlines()
    model = torch.jit.load(cpp_examples / "frozen.pt")
    torch.manual_seed(0)
    assert len(lines) == 20
    for line in lines:
        scores = model(torch.randn(1, 3, 224, 224))
        _, label, _, score, *_ = line.split()
        assert int(label) == scores.argmax()
        assert float(score) == pytest.approx(scores.max().item(), 1e-5)


@pytest.mark.slow
def test_cpp_example_trains_as_python_does(cpp_examples):
    lines = run("./fine_tune", "model.pt", cwd=cpp_examples).splitlines()

    layers = (
        torch.nn.Conv2d(3, 32, 4, 2, 1),
        torch.nn.ReLU(),
        torch.nn.ConvTranspose2d(32, 3, 4, 2, 1),
    )
    stock = torch.nn.Sequential(*layers)
    stock.load_state_dict(torch.jit.load(cpp_examples / "model.pt").state_dict())
    torch.manual_seed(0)
    optimizer, images = torch.optim.SGD(stock.parameters(), 0.2), torch.randn(4, 3, 32, 32)
    assert len(lines) == 20
    for line in lines:
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(stock(images), images)
        loss.backward()
        optimizer.step()
        assert float(line.split()[1]) == pytest.approx(loss.item(), rel=1e-3)
