"""Repeat factors from the classes that each image holds."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from tileconv._sampling import arguments
from tileconv._sampling.labels import encode_labels


def repeat_factors(
    image_classes: Iterable[Iterable[Any]],
    threshold: float,
    *,
    sqrt: bool = True,
    instance_aware: bool = False,
) -> torch.Tensor:
    """Each image's repeat factor by the rule of LVIS, as float64.

    A class held by a share f of the images gets `max(1, sqrt(threshold / f))`. An image takes the
    largest of its classes, or 1 if it has none.

    Args:
        image_classes: For each image, the class of each of its annotations, as from `read_coco`.
        threshold: The share under which a class is repeated. LVIS uses 0.001.
        sqrt: Whether to take the square root.
        instance_aware: Makes f the geometric mean of the class's shares of images and of boxes.
    """
    threshold = arguments.non_negative("threshold", threshold)
    sqrt = arguments.boolean("sqrt", sqrt)
    instance_aware = arguments.boolean("instance_aware", instance_aware)
    box_labels, box_counts = _flatten(image_classes)
    labels, box_class = encode_labels("the flattened image_classes", box_labels)
    factors = np.ones(len(box_counts))
    if labels:
        box_image = np.repeat(np.arange(len(box_counts)), box_counts)
        # An image counts once for a class, however many boxes of it it has.
        pairs = np.sort(box_image * len(labels) + box_class)
        share = np.bincount(pairs[np.diff(pairs, prepend=-1) > 0] % len(labels)) / len(box_counts)
        if instance_aware:
            share = np.sqrt(share * (np.bincount(box_class) / len(box_class)))
        by_class = np.sqrt(threshold / share) if sqrt else threshold / share
        np.maximum.at(factors, box_image, by_class[box_class])
    return torch.from_numpy(factors)


def mixed_repeat_factors(
    datasets: Sequence[Sequence[Iterable[Any]]],
    dataset_weights: Any,
    threshold: float | None,
) -> torch.Tensor:
    """Repeat factors for a ConcatDataset, as d2go balances classes over several datasets.

    Each item gets its dataset's weight times its `repeat_factors` within that dataset alone, and
    all are divided by the smallest positive one.

    Args:
        datasets: Each dataset's `image_classes`.
        dataset_weights: A number for each dataset. Zero leaves it out, and keeps its indices.
        threshold: As for `repeat_factors`. With None, each item gets its dataset's weight as it is.
    """
    weights = [
        arguments.non_negative(f"dataset_weights[{index}]", weight)
        for index, weight in enumerate(arguments.float_vector("dataset_weights", dataset_weights))
    ]
    if len(weights) != len(datasets):
        raise ValueError(f"there are {len(weights)} dataset_weights for {len(datasets)} datasets")
    factors = np.repeat(weights, [len(dataset) for dataset in datasets])
    if not factors.any():
        raise ValueError(
            f"no item is in a dataset of positive weight: dataset_weights is {weights}"
        )
    if threshold is not None:
        factors *= np.concatenate([repeat_factors(dataset, threshold) for dataset in datasets])
        factors /= factors[factors > 0].min()
    return torch.from_numpy(factors)


def _flatten(image_classes: Iterable[Any]) -> tuple[list[Any], list[int]]:
    """The labels of all boxes, and how many belong to each image."""
    if not _is_collection(image_classes):
        raise TypeError(
            "image_classes must hold a list of classes for each image, as from read_coco, but its "
            f"type is {type(image_classes).__name__}"
        )
    labels: list[Any] = []
    counts = []
    for image, classes in enumerate(image_classes):
        if isinstance(classes, torch.Tensor | np.ndarray):
            classes = classes.tolist()
        if not _is_collection(classes):
            raise TypeError(
                f"image_classes[{image}] must be a list of classes, but is {classes!r:.80}. "
                "For one class an image, pass [[label] for label in labels]"
            )
        before = len(labels)
        labels.extend(classes)
        counts.append(len(labels) - before)
    return labels, counts


def _is_collection(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)
