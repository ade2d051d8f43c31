import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tileconv import mixed_repeat_factors, repeat_factors


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.lists(st.sampled_from([-1, 0, 7, 10**12]), max_size=4), max_size=12),
    st.floats(0, 2),
    st.booleans(),
    st.booleans(),
)
def test_factors_equal_the_rule_written_out(images, threshold, sqrt, instance_aware):
    boxes = [label for image in images for label in image]

    def of_class(label):
        share = sum(label in image for image in images) / len(images)
        if instance_aware:
            share = math.sqrt(share * (boxes.count(label) / len(boxes)))
        return max(1, math.sqrt(threshold / share) if sqrt else threshold / share)

    found = repeat_factors(images, threshold, sqrt=sqrt, instance_aware=instance_aware)
    assert found.dtype == torch.float64
    assert found.tolist() == [max(map(of_class, image), default=1) for image in images]


@pytest.mark.parametrize(
    "images",
    [
        [{0}, {0}, set(), {0, 1}],
        [["a"], ("a",), [], ["b", "a", "b"]],
        [torch.tensor([0]), np.array([0]), torch.tensor([]), list(torch.tensor([0, 1]))],
    ],
)
def test_classes_come_in_any_container(images):
    assert repeat_factors(iter(images), 0.75, sqrt=False).tolist() == [1, 1, 1, 3]


A, B = [{0}, {0}, {0}, {1}], [{0}, {0}]


@pytest.mark.parametrize(
    ("datasets", "weights", "threshold", "expected"),
    [
        ([A, B], [0.5, 2], 1, [1, 1, 1, 1.73205, 3.46410, 3.46410]),
        ([B, [], A], torch.tensor([0, 1, 2]), 1, [0, 0, 1, 1, 1, 1.73205]),
        ([A, B], [0.5, 2], None, [0.5, 0.5, 0.5, 0.5, 2, 2]),
        ([A, B], [3, 2], 0, [1.5, 1.5, 1.5, 1.5, 1, 1]),
    ],
)
def test_mixed_factors(datasets, weights, threshold, expected):
    found = mixed_repeat_factors(datasets, weights, threshold)
    torch.testing.assert_close(found, torch.tensor(expected).double(), rtol=1e-5, atol=0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: repeat_factors(A, -1), "threshold .* -1"),
        (lambda: repeat_factors(A, math.nan), "threshold .* nan"),
        (lambda: repeat_factors(A, None), "threshold .* None"),
        (lambda: repeat_factors("train.json", 1), "read_coco"),
        (lambda: repeat_factors(torch.tensor([0, 1]), 1), r"image_classes\[0\] .* is 0"),
        (lambda: repeat_factors([["cat"], "dog"], 1), r"image_classes\[1\] .* 'dog'"),
        (lambda: repeat_factors([[0], [None]], 1), "is None"),
        (lambda: mixed_repeat_factors([A, B], [1], 1), "1 dataset_weights for 2 datasets"),
        (lambda: mixed_repeat_factors([A, B], [1, -1], 1), r"dataset_weights\[1\] .* -1"),
        (lambda: mixed_repeat_factors([A, []], [0, 1], None), "no item"),
        (lambda: mixed_repeat_factors([], [], 1), "no item"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
