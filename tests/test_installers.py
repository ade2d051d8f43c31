"""pip and uv, from each kind of source, never change torch. `make test-install` runs this file.

The installers, the build's files and the loader are the real ones. The C++ and the torches are
miniatures, so that a build takes seconds and an index can always offer a newer torch.
"""

import re
import shutil
import sys
import venv
import zipfile

import pytest

import tileconv
from commands import ROOT, run

pytestmark = pytest.mark.slow

OLD, PRESENT, NEWER, NEWEST = "2.10.0", "2.12.0", "2.13.0", "2.14.0"
BUILD_FILES = "CMakeLists.txt", "LICENSE", "MANIFEST.in", "README.md", "pyproject.toml", "setup.py"
MINIATURE = {
    "csrc/core/CMakeLists.txt": "add_library(tileconv_core STATIC free.cpp)",
    "csrc/core/free.cpp": "int free_of_torch() { return 0; }",
    "csrc/cpu/CMakeLists.txt": "",
    "csrc/sampler/CMakeLists.txt": "",
    "csrc/aten/CMakeLists.txt": """
        add_library(tileconv SHARED facing.cpp)
        target_link_libraries(tileconv PRIVATE tileconv_core torch_libraries)
        tileconv_place_in_package(tileconv)""",
    "csrc/aten/facing.cpp": """
        #include <version.h>
        [[gnu::visibility("default")]] const char* compiled_for() { return VERSION; }""",
    "csrc/bindings/CMakeLists.txt": """
        Python_add_library(_C MODULE WITH_SOABI module.cpp)
        target_link_libraries(_C PRIVATE tileconv)
        tileconv_place_in_package(_C)""",
    "csrc/bindings/module.cpp": """
        #include <Python.h>
        const char* compiled_for();
        static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_C", compiled_for()};
        PyMODINIT_FUNC PyInit__C() { return PyModule_Create(&definition); }""",
    "python/tileconv/__init__.py": (
        f"from tileconv import _native\n__version__ = {tileconv.__version__!r}"
    ),
}
VERSIONS = "import tileconv, torch; print(torch.__version__, tileconv._C.__doc__)"


def write_wheel(folder, name, version, files):
    info = f"{name}-{version}.dist-info"
    files = files | {
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in [*files, f"{info}/RECORD"])
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        for path, content in files.items():
            wheel.writestr(path, content)


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    """A folder of wheels: four torches, and all else that an installation needs."""
    folder = tmp_path_factory.mktemp("index")
    run(sys.executable, "-m", "pip", "download", "setuptools", "cmake", "ninja", cwd=folder)
    write_wheel(folder, "numpy", "2.0", {})
    run("c++", "-shared", "-xc++", "/dev/null", "-o", "empty.so", cwd=folder)
    library = (folder / "empty.so").read_bytes()
    for version in OLD, PRESENT, NEWER, NEWEST:
        files = {
            "torch/__init__.py": "from torch.version import __version__",
            "torch/version.py": f"__version__, cuda = {version!r}, None",
            "torch/include/version.h": f'#define VERSION "{version}"',
            "torch/lib/libc10.so": library,
            "torch/lib/libtorch_cpu.so": library,
        }
        write_wheel(folder, "torch", version, files)
    return folder


class Environment:
    def __init__(self, folder, index):
        venv.create(folder / "venv", symlinks=True)
        self.folder, self.python, self.index = folder, folder / "venv/bin/python", index

    def install(self, installer, *arguments, **options):
        command = {
            "pip": ["pip", "--python", self.python, "install", "--no-compile"],
            "uv": ["uv", "pip", "install", "--python", self.python],
        }[installer]
        # uv's cache spares each build the unpacking of CMake.
        caches = {"UV_CACHE_DIR": self.index.with_name("uv-cache"), "PIP_NO_CACHE_DIR": 1}
        sources = "--no-index", "--find-links", self.index
        return self.run(sys.executable, "-m", *command, *sources, *arguments, **caches, **options)

    def set_torch(self, version):
        self.install("uv", f"torch=={version}")

    def versions(self):
        """Of the torch that is installed, and of the one that the loaded binaries were made for."""
        return self.run(self.python, "-c", VERSIONS).split()

    def run(self, *command, **options):
        return run(*command, cwd=self.folder, **options)


def write_project(folder):
    shutil.copytree(ROOT / "cmake", folder / "cmake")
    for path, text in MINIATURE.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text + "\n")
    for path in *BUILD_FILES, "python/tileconv/_native.py":
        shutil.copy(ROOT / path, folder / path)
    return folder


@pytest.fixture
def project(tmp_path):
    return write_project(tmp_path / "project")


@pytest.fixture
def environment(tmp_path, index):
    environment = Environment(tmp_path, index)
    environment.set_torch(PRESENT)
    return environment


@pytest.fixture(scope="module")
def release(tmp_path_factory, index):
    """A folder with the sdist, a wheel from it for PRESENT and NEWER, and the build's log."""
    folder = tmp_path_factory.mktemp("release")
    for version in PRESENT, NEWER:
        shutil.unpack_archive(next(index.glob(f"torch-{version}-*")), folder / version, "zip")
    command = sys.executable, "-m", "build", "--no-isolation", "--outdir", folder / "dist"
    others = {"PYTHONPATH": folder / PRESENT, "TILECONV_TORCH_DIRS": folder / "*/torch"}
    log = run(*command, cwd=write_project(folder / "project"), **others)
    (folder / "log").write_text(log)
    return folder


@pytest.fixture(params=["folder", "editable", "git", "sdist"])
def source(request, project, release):
    if request.param == "sdist":  # By name, since pip then checks the version in its metadata.
        return "--find-links", release / "dist", "--no-binary", "tileconv", "tileconv"
    if request.param == "git":
        author = "-c", "user.name=Test", "-c", "user.email=test@example.com"
        for command in ["init"], ["add", "."], [*author, "commit", "--message", "All"]:
            run("git", *command, cwd=project)
        return (f"git+{project.as_uri()}",)
    return ("--editable", project) if request.param == "editable" else (project,)


@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_a_source_build_uses_the_torch_there_or_says_how_to(environment, installer, source):
    variables = {}
    output = environment.install(installer, *source, fails=None)
    if advice := re.search(r"export TILECONV_TORCH_DIRS=.*", output):
        activate = environment.python.with_name("activate")
        script = f". {activate} && {advice[0]} && printf %s $TILECONV_TORCH_DIRS"
        variables["TILECONV_TORCH_DIRS"] = environment.run("bash", "-c", script)
        output = environment.install(installer, *source, **variables)
    assert environment.versions() == [PRESENT, PRESENT], output
    assert bool(advice) == (installer == "uv")


def test_a_source_build_does_not_guess_at_a_torch_to_come(tmp_path, index, project):
    output = Environment(tmp_path, index).install("pip", f"torch=={PRESENT}", project, fails=True)
    assert "install it first, in a command of its own" in output


@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_a_rebuild_after_an_upgrade_is_for_the_new_torch_alone(environment, project, installer):
    (torch,) = environment.folder.glob("venv/lib/*/site-packages/torch")
    environment.install(installer, project, TILECONV_TORCH_DIRS=torch)
    (built,) = project.glob("build/lib*/tileconv")
    (built / "libtileconv.so").touch()  # As version 0.1.0 left it.
    environment.set_torch(NEWER)
    advice = environment.run(environment.python, "-c", VERSIONS, fails=True)
    flags = re.search(rf"{installer}( pip)? install (--.*) \.", advice)[2].split()
    environment.install(installer, *flags, project, TILECONV_TORCH_DIRS=torch)
    assert environment.versions() == [NEWER, NEWER]
    assert len(list(environment.folder.glob("venv/**/libtileconv.*"))) == 1


@pytest.mark.parametrize("installer", ["pip", "uv"])
@pytest.mark.parametrize("torch", [OLD, PRESENT])
def test_the_wheel_leaves_torch_alone(environment, release, installer, torch):
    environment.set_torch(torch)
    for flags in [], ["--upgrade", "--force-reinstall"]:
        environment.install(installer, "--find-links", release / "dist", *flags, "tileconv")
        check = f"import torch; assert torch.__version__ == {torch!r}"
        environment.run(environment.python, "-c", check)
    assert list(environment.folder.glob("venv/**/libtileconv.*"))


def test_the_wheel_lives_through_an_upgrade_of_torch(environment, release):
    (wheel,) = release.glob(f"dist/tileconv-{tileconv.__version__}-*.whl")
    environment.install("uv", wheel)
    for version in PRESENT, NEWER:
        environment.set_torch(version)
        assert environment.versions() == [version, version]
    environment.set_torch(NEWEST)
    output = environment.run(environment.python, "-c", VERSIONS, fails=True)
    assert f"has binaries for torch 2.12, 2.13, but this is torch {NEWEST}" in output


def test_only_what_includes_torch_is_compiled_for_each_torch(release):
    compiled = re.findall(
        r"Building CXX object \S+/(free|facing)\.cpp", (release / "log").read_text()
    )
    assert sorted(compiled) == ["facing", "facing", "free"]
