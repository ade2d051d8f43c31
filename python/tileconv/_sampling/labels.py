"""Numbers the classes of labels of any sort."""

from itertools import pairwise
from numbers import Number
from typing import Any

import numpy as np
import torch

from tileconv._sampling import arguments

_MAY_HOLD_TENSORS = (torch.Tensor, np.ndarray, tuple, frozenset)


def encode_labels(name: str, labels: Any) -> tuple[list[Any], np.ndarray]:
    """The distinct labels, and each item's index into them.

    Equal labels get one order, and so one stream, in any container and any process.
    """
    if isinstance(labels, list | tuple) and any(
        issubclass(kind, str | bytes) for kind in set(map(type, labels))
    ):
        # Left to itself, NumPy would turn 1 and NaN into text, and pad all to the longest.
        labels = np.fromiter(labels, dtype=object, count=len(labels))
    array = arguments.vector(name, labels)
    if array.dtype == object:
        return _encode_objects(name, array.tolist())
    missing = np.flatnonzero(array != array)
    if missing.size:
        raise _missing_label(name, missing[0], array[missing[0]])
    distinct, classes = np.unique(array, return_inverse=True)
    return distinct.tolist(), classes.astype(np.int64, copy=False)


def by_value(label: Any) -> Any:
    """The label with numbers in place of tensors, which hash by identity."""
    if isinstance(label, torch.Tensor | np.ndarray):
        return label.tolist()
    if type(label) in (tuple, frozenset):
        return type(label)(map(by_value, label))
    return label


def _encode_objects(name: str, labels: list[Any]) -> tuple[list[Any], np.ndarray]:
    if any(issubclass(kind, _MAY_HOLD_TENSORS) for kind in set(map(type, labels))):
        labels = list(map(by_value, labels))
    try:
        distinct = set(labels)
    except TypeError as error:
        raise TypeError(f"{name} must hold one label for each item: {error}") from error
    if any(map(_is_missing, distinct)):
        item = next(item for item, label in enumerate(labels) if _is_missing(label))
        raise _missing_label(name, item, labels[item])
    try:
        ordered = sorted(distinct)
    except TypeError as error:
        kinds = " and ".join(sorted({type(label).__name__ for label in distinct}))
        raise TypeError(f"{name} must be of one sortable type, but holds {kinds}") from error
    # Sets have no total order, so sorting leaves them in an order that depends on their hashes.
    # Saved states hold that order for sets of numbers, which hash alike in every process.
    if not all(a < b for a, b in pairwise(ordered)) and not all(map(_is_numeric, ordered)):
        ordered = list(dict.fromkeys(labels))
    class_of = {label: index for index, label in enumerate(ordered)}
    return ordered, np.fromiter(map(class_of.__getitem__, labels), np.int64, len(labels))


def _is_numeric(label: Any) -> bool:
    if isinstance(label, tuple | frozenset):
        return all(map(_is_numeric, label))
    return isinstance(label, Number) and not _is_missing(label)


def _is_missing(label: Any) -> bool:
    # NaN differs from itself, and comparing pandas' NA gives NA.
    same = label == label
    return label is None or not (isinstance(same, bool | np.bool_) and same)


def _missing_label(name: str, item: int, label: Any) -> ValueError:
    return ValueError(f"{name}[{item}] is {label}, but every item needs a label")
