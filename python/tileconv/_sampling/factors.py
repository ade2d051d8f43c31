"""Repeat factors from the classes that each image holds."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from tileconv._sampling import arguments
from tileconv._sampling.annotations import Annotations, read_annotations


def repeat_factors(
    image_classes: Iterable[Iterable[Any]],
    threshold: float,
    *,
    sqrt: bool = True,
    instance_aware: bool = False,
    multi_hot: bool | None = None,
) -> torch.Tensor:
    """Each image's repeat factor by the rule of LVIS, as float64.

    A class held by a share f of the images gets `max(1, sqrt(threshold / f))`. An image takes the
    largest of its classes, or 1 if it has none.

    Args:
        image_classes: For each image, the class of each of its annotations, as from `read_coco`.
        threshold: The share under which a class is repeated. LVIS uses 0.001.
        sqrt: Whether to take the square root.
        instance_aware: Makes f the geometric mean of the class's shares of images and of boxes.
        multi_hot: Whether each image is a row of 0 and 1, with a column for each class. By
            default only a bool matrix is, and any other matrix of 0 and 1 gets a warning.
    """
    threshold = arguments.non_negative("threshold", threshold)
    sqrt = arguments.boolean("sqrt", sqrt)
    instance_aware = arguments.boolean("instance_aware", instance_aware)
    multi_hot = arguments.optional_boolean("multi_hot", multi_hot)
    boxes = read_annotations("image_classes", image_classes, multi_hot)
    return torch.from_numpy(_factors(boxes, threshold, sqrt, instance_aware))


def mixed_repeat_factors(
    datasets: Sequence[Sequence[Iterable[Any]]],
    dataset_weights: Any,
    threshold: float | None,
    *,
    multi_hot: bool | None = None,
) -> torch.Tensor:
    """Repeat factors for a ConcatDataset, as d2go balances classes over several datasets.

    Each item gets its dataset's weight times its `repeat_factors` within that dataset alone, and
    all are divided by the smallest positive one.

    Args:
        datasets: Each dataset's `image_classes`.
        dataset_weights: A number for each dataset. Zero leaves it out, and keeps its indices.
        threshold: As for `repeat_factors`. With None, each item gets its dataset's weight as it is.
        multi_hot: As for `repeat_factors`, for each dataset.
    """
    multi_hot = arguments.optional_boolean("multi_hot", multi_hot)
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
        threshold = arguments.non_negative("threshold", threshold)
        within_datasets = []
        for index, dataset in enumerate(datasets):
            boxes = read_annotations(f"datasets[{index}]", dataset, multi_hot)
            within_datasets.append(_factors(boxes, threshold, sqrt=True, instance_aware=False))
        factors *= np.concatenate(within_datasets)
        factors /= factors[factors > 0].min()
    return torch.from_numpy(factors)


def _factors(boxes: Annotations, threshold: float, sqrt: bool, instance_aware: bool) -> np.ndarray:
    factors = np.ones(boxes.image_count)
    box_counts = np.bincount(boxes.classes)
    if class_count := len(box_counts):
        # An image counts once for a class, however many boxes of it it has.
        pairs = np.sort(boxes.images * class_count + boxes.classes)
        share = np.bincount(pairs[np.diff(pairs, prepend=-1) > 0] % class_count) / boxes.image_count
        if instance_aware:
            share = np.sqrt(share * (box_counts / len(boxes.classes)))
        by_class = np.sqrt(threshold / share) if sqrt else threshold / share
        np.maximum.at(factors, boxes.images, by_class[boxes.classes])
    return factors
