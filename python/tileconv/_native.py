"""Loads the binaries, once it is sure that they fit the running torch."""

from pathlib import Path

import torch

PACKAGE_DIR = Path(__file__).resolve().parent

_REBUILD = (
    "In a checkout of tileconv, rebuild it with\n"
    "    pip install --force-reinstall --no-deps --no-cache-dir ."
)


def _minor(version: str) -> str:
    return ".".join(version.split(".")[:2])


def built_for_torch() -> str:
    """The version of torch that the binaries were compiled against."""
    try:
        return (PACKAGE_DIR / "built_for_torch.txt").read_text().strip()
    except FileNotFoundError:
        raise ImportError(
            f"{PACKAGE_DIR} holds tileconv's source, but no build. Run `make build`, or "
            "`pip install .` and import it from another folder."
        ) from None


# ATen's ABI changes with each minor release, and the loader would only name an undefined symbol.
if _minor(built_for_torch()) != _minor(torch.__version__):
    raise ImportError(
        f"tileconv was built for torch {_minor(built_for_torch())}, but this is torch "
        f"{torch.__version__}. {_REBUILD}"
    )

from tileconv import _C  # noqa: E402, F401
