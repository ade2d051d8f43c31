"""Finds the classes, the split and the files of a folder of images."""

import re
from collections.abc import Iterator
from pathlib import Path

TRAIN_WORDS = {"train", "training"}
VALIDATION_WORDS = {"val", "valid", "validation", "dev", "eval", "evaluation"}
TEST_WORDS = {"test", "testing"}


def entries(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX")))


def subfolders(folder: Path) -> list[Path]:
    return [path for path in entries(folder) if path.is_dir()]


def files_under(folder: Path, visited: set[Path]) -> Iterator[Path]:
    """Follows links, but not into a `visited` folder, so that one which leads back up ends."""
    visited.add(folder.resolve())
    for path in entries(folder):
        if not path.is_dir():
            yield path
        elif path.resolve() not in visited:
            yield from files_under(path, visited)


def find_split(root: Path) -> tuple[Path, Path | None]:
    """The folder that holds the classes for training, and that for testing if there is one."""
    folders = subfolders(root)
    training = named(folders, TRAIN_WORDS)
    held_out = named(folders, VALIDATION_WORDS) + named(folders, TEST_WORDS)
    if not training:
        return root, None
    classes = {folder.name for folder in subfolders(training[0])}
    # A class may have such a name too, as "bullet train" and "test tube" do in ImageNet.
    if set(folders) != {*training, *held_out} and not (held_out and len(classes) > 1):
        return root, None
    labelled = (part for part in held_out if classes & {path.name for path in subfolders(part)})
    return training[0], next(labelled, None)


def named(folders: list[Path], words: set[str]) -> list[Path]:
    """Those with one of the words in their name, such as Train, seg_train or train2017."""
    return [folder for folder in folders if words & set(re.findall("[a-z]+", folder.name.lower()))]
