"""Loads the binaries that fit the running torch, whose ABI changes with each minor release."""

import importlib.util
import sys
from importlib.machinery import PathFinder
from pathlib import Path

PACKAGE_DIR = Path(__file__).resolve().parent

# An installer's cache would hand back its earlier build, even one for another environment.
_REBUILD = (
    "build tileconv for this torch, from a clone (.), a git URL or the sdist:\n"
    "    pip install --force-reinstall --no-deps --no-cache-dir .\n"
    "or uv pip install --reinstall --no-deps --no-cache ."
)


def _built_minors() -> list[str]:
    stamps = PACKAGE_DIR.glob("_binaries/torch*/built_for_torch.txt")
    minors = [stamp.parent.name.removeprefix("torch") for stamp in stamps]
    return sorted(minors, key=lambda minor: [int(number) for number in minor.split(".")])


def _find_binaries() -> Path:
    minors = _built_minors()
    if not minors:
        raise ImportError(
            f"{PACKAGE_DIR} holds tileconv's source, but no build. Run `make build`, or "
            "`pip install .` and import it from another folder."
        )
    offer = f"This tileconv has binaries for torch {', '.join(minors)}"
    install = f"    pip install 'torch=={minors[-1]}.*'"
    if importlib.util.find_spec("torch") is None:
        raise ModuleNotFoundError(f"{offer}, but torch is not installed:\n{install}", name="torch")
    import torch

    minor = ".".join(torch.__version__.split(".")[:2])
    if minor not in minors:
        raise ImportError(
            f"{offer}, but this is torch {torch.__version__}. Install a newer wheel of tileconv, "
            f"or {_REBUILD}\nOr change torch:\n{install}"
        )
    return PACKAGE_DIR / "_binaries" / f"torch{minor}"


BINARIES_DIR = _find_binaries()
LIBRARY = BINARIES_DIR / f"libtileconv.{'dylib' if sys.platform == 'darwin' else 'so'}"


def built_for_torch() -> str:
    """The version of torch that the loaded binaries were compiled against."""
    return (BINARIES_DIR / "built_for_torch.txt").read_text().strip()


def _load(name: str) -> None:
    spec = PathFinder.find_spec(name, [str(BINARIES_DIR)])
    if spec is None or spec.loader is None:
        raise ImportError(f"{BINARIES_DIR} has no module for this Python. So {_REBUILD}")
    try:
        module = importlib.util.module_from_spec(spec)
    except ImportError as error:  # A nightly or home-made torch may differ within a minor release.
        raise ImportError(
            f"tileconv's binaries for torch {built_for_torch()} don't load here: {error}\n"
            f"So {_REBUILD}"
        ) from None
    spec.loader.exec_module(module)
    package, _, attribute = name.rpartition(".")
    sys.modules[name] = module
    setattr(sys.modules[package], attribute, module)


_load("tileconv._C")
