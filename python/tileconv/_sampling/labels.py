"""Numbers the classes of labels of any sort."""

from typing import Any

import numpy as np

from tileconv._sampling import arguments


def encode_labels(name: str, labels: Any) -> tuple[list[Any], np.ndarray]:
    """The distinct labels, and each item's index into them.

    They are sorted, so that equal labels give one stream whatever container holds them.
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


def _encode_objects(name: str, labels: list[Any]) -> tuple[list[Any], np.ndarray]:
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
    class_of = {label: index for index, label in enumerate(ordered)}
    return ordered, np.fromiter(map(class_of.__getitem__, labels), np.int64, len(labels))


def _is_missing(label: Any) -> bool:
    # NaN differs from itself, and comparing pandas' NA gives NA.
    same = label == label
    return label is None or not (isinstance(same, bool | np.bool_) and same)


def _missing_label(name: str, item: int, label: Any) -> ValueError:
    return ValueError(f"{name}[{item}] is {label}, but every item needs a label")
