"""Turns each image's classes, as lists or as a multi-hot matrix, into one array of annotations."""

import warnings
from collections.abc import Iterable, Mapping, Set
from typing import Any, NamedTuple

import numpy as np
import torch

from tileconv._sampling import arguments
from tileconv._sampling.labels import encode_labels


class Annotations(NamedTuple):
    image_count: int
    images: np.ndarray
    classes: np.ndarray  # Numbered from 0, without gaps.


class _Rows(NamedTuple):
    values: Any  # Of all rows, end to end.
    lengths: np.ndarray
    has_sets: bool


def read_annotations(name: str, image_classes: Any, multi_hot: bool | None) -> Annotations:
    rows = _flatten(name, image_classes)
    if multi_hot or (multi_hot is None and _is_matrix(rows) and _is_boolean(rows.values)):
        return _from_multi_hot(name, rows)
    labels, classes = encode_labels(f"the flattened {name}", rows.values)
    if multi_hot is None and _is_matrix(rows) and set(labels) <= {0, 1}:
        warnings.warn(
            f"each row of {name} has {rows.lengths[0]} values, all 0 or 1, which are read as class "
            "ids. If each column is a class, pass multi_hot=True, and otherwise multi_hot=False",
            stacklevel=3,
        )
    images = np.repeat(np.arange(len(rows.lengths)), rows.lengths)
    return Annotations(len(rows.lengths), images, classes)


def _is_matrix(rows: _Rows) -> bool:
    # A single column is `[[label] for label in labels]`.
    widths = np.unique(rows.lengths)
    return not rows.has_sets and len(widths) == 1 and widths[0] > 1


def _is_boolean(values: Any) -> bool:
    if isinstance(values, np.ndarray) and values.dtype != object:
        return values.dtype == bool
    return all(isinstance(value, bool | np.bool_) for value in values)


def _from_multi_hot(name: str, rows: _Rows) -> Annotations:
    if rows.has_sets:
        raise TypeError(f"with multi_hot=True, {name} must hold rows of 0 and 1, but holds sets")
    width = rows.lengths[0] if len(rows.lengths) else 0
    for image in np.flatnonzero(rows.lengths != width)[:1]:
        raise ValueError(
            f"with multi_hot=True, each row needs a value for each class, but {name}[0] has "
            f"{width} and {name}[{image}] has {rows.lengths[image]}"
        )
    values = arguments.vector(f"the flattened {name}", rows.values)
    if values.dtype.kind not in "biuf":
        values = arguments.float_vector(name, values)
    places = np.flatnonzero(values)
    for place in places[values[places] != 1][:1]:
        raise ValueError(
            f"{name}[{place // width}][{place % width}] is {values[place]}, but a multi-hot "
            "matrix holds only 0 and 1"
        )
    images, columns = np.divmod(places, width)
    return Annotations(len(rows.lengths), images, np.unique(columns, return_inverse=True)[1])


def _flatten(name: str, image_classes: Any) -> _Rows:
    if not _is_collection(image_classes):
        raise TypeError(
            f"{name} must hold a list of classes for each image, as from read_coco, but its "
            f"type is {type(image_classes).__name__}"
        )
    if getattr(image_classes, "ndim", None) == 2 and hasattr(image_classes, "__array__"):
        # As a list, a matrix would be many times its size. A data frame iterates over its names.
        matrix = arguments.as_array(image_classes)
        return _Rows(matrix.ravel(), np.full(len(matrix), matrix.shape[1]), False)
    values: list[Any] = []
    lengths, has_sets = [], False
    for image, classes in enumerate(image_classes):
        if isinstance(classes, torch.Tensor | np.ndarray):
            classes = classes.tolist()
        if not _is_collection(classes):
            raise TypeError(
                f"{name}[{image}] must be a list of classes, but is {classes!r:.80}. "
                "For one class an image, pass [[label] for label in labels]"
            )
        before = len(values)
        values.extend(classes)
        lengths.append(len(values) - before)
        has_sets |= isinstance(classes, Set)
    return _Rows(values, np.array(lengths, np.int64), has_sets)


def _is_collection(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)
