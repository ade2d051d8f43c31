import math

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tileconv import mixed_repeat_factors, repeat_factors

pytestmark = pytest.mark.filterwarnings("error:each row")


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

    options = {"sqrt": sqrt, "instance_aware": instance_aware, "multi_hot": False}
    found = repeat_factors(images, threshold, **options)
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


MATRIX = [[1, 0, 0]] * 99 + [[0, 0, 1]]
MATRIX_FACTORS = [1] * 99 + [math.sqrt(50)]
every_matrix = pytest.mark.parametrize(
    "container",
    [
        np.asarray,
        np.asfortranarray,
        np.ndarray.tolist,
        list,
        torch.tensor,
        lambda matrix: list(torch.tensor(matrix)),
        lambda matrix: pd.DataFrame(matrix, columns=list("abc")),
        lambda matrix: pd.DataFrame(matrix).convert_dtypes(),
        lambda matrix: pd.Series(list(matrix)),
    ],
)


@every_matrix
@pytest.mark.parametrize(("dtype", "multi_hot"), [(int, True), (np.float32, True), (bool, None)])
def test_a_multi_hot_matrix_has_a_column_for_each_class(container, dtype, multi_hot):
    matrix = container(np.array(MATRIX, dtype))
    assert repeat_factors(matrix, 0.5, multi_hot=multi_hot).tolist() == MATRIX_FACTORS
    mixed = mixed_repeat_factors([matrix, []], [3, 1], 0.5, multi_hot=multi_hot)
    assert mixed.tolist() == pytest.approx(MATRIX_FACTORS)


def test_a_multi_hot_matrix_equals_its_lists_of_classes():
    matrix = torch.rand(50, 7) < torch.linspace(0, 0.5, 7)
    lists = [row.nonzero()[:, 0] for row in matrix]
    found, expected = (repeat_factors(each, 0.9, instance_aware=True) for each in (matrix, lists))
    assert torch.equal(found, expected)


@every_matrix
def test_any_other_matrix_of_0_and_1_gets_a_warning_that_names_the_keyword(container):
    matrix = container(np.array(MATRIX))
    with pytest.warns(UserWarning, match="multi_hot=True") as caught:
        assert repeat_factors(matrix, 0.5).tolist() == [1] * 100
        mixed_repeat_factors([matrix], [1], 0.5)
    assert [warning.filename for warning in caught] == [__file__] * 2
    assert repeat_factors(matrix, 0.5, multi_hot=False).tolist() == [1] * 100


@pytest.mark.parametrize(
    ("images", "last"),
    [
        ([[0], [0], [1]], 3),
        ([[False], [False], [True]], 3),
        ([[0, 0], [0], [1, 0]], 3),
        ([{0, 1}] * 3, 1),
        (np.array([[0, 1], [0, 1], [0, 2]]), 3),
    ],
)
def test_class_ids_that_cannot_be_a_multi_hot_matrix_get_no_warning(images, last):
    assert repeat_factors(images, 1, sqrt=False)[-1] == last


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
        (lambda: repeat_factors(A, 1, multi_hot="yes"), "multi_hot .* 'yes'"),
        (lambda: repeat_factors(A, 1, multi_hot=True), "holds sets"),
        (lambda: repeat_factors([[0, 1], [1]], 1, multi_hot=True), r"2 and .*\[1\] has 1"),
        (lambda: repeat_factors([[0, 1], [-1, 0]], 1, multi_hot=True), r"\[1\]\[0\] is -1"),
        (lambda: repeat_factors([[0, None]], 1, multi_hot=True), r"\[0\]\[1\] is nan"),
        (lambda: repeat_factors([["a", "b"]], 1, multi_hot=True), "real numbers"),
        (lambda: mixed_repeat_factors([A, [0]], [1, 1], 1), r"datasets\[1\]\[0\] .* is 0"),
        (lambda: mixed_repeat_factors([A, B], [1], 1), "1 dataset_weights for 2 datasets"),
        (lambda: mixed_repeat_factors([A, B], [1, -1], 1), r"dataset_weights\[1\] .* -1"),
        (lambda: mixed_repeat_factors([A, []], [0, 1], None), "no item"),
        (lambda: mixed_repeat_factors([], [], 1), "no item"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
