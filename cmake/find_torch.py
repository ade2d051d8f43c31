"""Describes the torch to build for, without the seconds that importing it takes.

The build imports this file, and CMake runs it for the same facts as JSON.
"""

import json
import runpy
import site
import sys
from importlib.machinery import PathFinder
from pathlib import Path
from typing import NamedTuple

OLDEST_MINOR = (2, 11)


class Torch(NamedTuple):
    folder: str
    version: str
    cuda: str  # Empty for a CPU build.

    @property
    def minor(self) -> tuple[int, int]:
        major, minor = self.version.split(".")[:2]
        return int(major), int(minor)


def find_torch() -> Torch | None:
    """This interpreter's torch. Exits with a plain message if it is too old."""
    # pip isolates a build by taking the site folders off sys.path, but `site` still names them.
    user_folders = [site.getusersitepackages()] if sys.prefix == sys.base_prefix else []
    search_path = [*sys.path, *user_folders, *site.getsitepackages()]
    spec = PathFinder.find_spec("torch", search_path)
    if spec is None or spec.origin is None:
        return None
    folder = Path(spec.origin).parent
    facts = runpy.run_path(str(folder / "version.py"))
    torch = Torch(str(folder), facts["__version__"], facts["cuda"] or "")
    if torch.minor < OLDEST_MINOR:
        oldest = ".".join(map(str, OLDEST_MINOR))
        sys.exit(f"tileconv needs torch {oldest} or newer, but {folder} holds {torch.version}.")
    return torch


def require_torch() -> Torch:
    return find_torch() or sys.exit(f"Install torch for {sys.executable} first.")


if __name__ == "__main__":
    print(json.dumps(require_torch()._asdict()))
