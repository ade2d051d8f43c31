"""Describes the torches to build for, without the seconds that importing one takes.

The build imports this file. CMake runs it, with or without a torch's folder, and reads JSON.
"""

import glob
import json
import os
import runpy
import site
import sys
from importlib.machinery import PathFinder
from pathlib import Path
from typing import NamedTuple

OLDEST_MINOR = (2, 11)

# Fetching a torch here would give binaries for the newest one, and not for the user's.
NONE_IN_SIGHT = """\
tileconv is compiled for the torch that you use, and this build sees none.
If you have no torch yet, install it first, in a command of its own.
If your installer hides it, as uv and `python -m build` do, run this in your environment:

    export TILECONV_TORCH_DIRS="$(python -c 'import torch; print(torch.__path__[0])')"

Then repeat your command."""


class Torch(NamedTuple):
    folder: str
    version: str
    cuda: str  # Empty for a CPU build.

    @property
    def minor(self) -> tuple[int, int]:
        major, minor = self.version.split(".")[:2]
        return int(major), int(minor)


def describe(folder: Path) -> Torch:
    """Exits with a plain message if the folder holds no torch that tileconv can use."""
    if not (folder / "version.py").is_file():
        sys.exit(f"{folder} is not torch's folder, the one that holds version.py and include/.")
    facts = runpy.run_path(str(folder / "version.py"))
    torch = Torch(str(folder.absolute()), facts["__version__"], facts["cuda"] or "")
    if torch.minor < OLDEST_MINOR:
        oldest = ".".join(map(str, OLDEST_MINOR))
        sys.exit(f"tileconv needs torch {oldest} or newer, but {folder} holds {torch.version}.")
    return torch


def installed_folders() -> list[Path]:
    # pip isolates a build by taking the site folders off sys.path, but `site` still names them.
    user_folders = [site.getusersitepackages()] if sys.prefix == sys.base_prefix else []
    spec = PathFinder.find_spec("torch", [*sys.path, *user_folders, *site.getsitepackages()])
    return [Path(spec.origin).parent] if spec and spec.origin else []


def named_folders() -> list[Path]:
    entries = filter(None, os.environ.get("TILECONV_TORCH_DIRS", "").split(os.pathsep))
    return [Path(folder) for entry in entries for folder in sorted(glob.glob(entry)) or [entry]]


def find_torches() -> list[Torch]:
    """This interpreter's, then those in TILECONV_TORCH_DIRS: the first of each minor release."""
    by_minor: dict[tuple[int, int], Torch] = {}
    for torch in map(describe, [*installed_folders(), *named_folders()]):
        by_minor.setdefault(torch.minor, torch)
    return list(by_minor.values()) or sys.exit(NONE_IN_SIGHT)


if __name__ == "__main__":
    chosen = describe(Path(sys.argv[1])) if sys.argv[1:] else find_torches()[0]
    print(json.dumps(chosen._asdict()))
