"""What users may pass, and the errors for the rest."""

import subprocess
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from sampler_cases import every_sampler

from launching import ENVIRONMENT, PYTHON
from tileconv import _C, ClassBalancedSampler, RepeatFactorSampler, WeightedSampler

NAN, INF = float("nan"), float("inf")


@pytest.mark.parametrize("kind", [WeightedSampler, RepeatFactorSampler])
@pytest.mark.parametrize(
    "weights",
    [
        (0, 1, 2, 3),
        range(4),
        np.arange(4, dtype=np.uint8),
        np.arange(4, dtype=">f4"),
        np.arange(0, 4, 0.5)[::2],
        np.frombuffer(b"\0" + np.arange(4.0).tobytes(), offset=1),
        torch.arange(4, dtype=torch.bfloat16),
        torch.arange(4.0, requires_grad=True),
        list(torch.arange(4)),
        list(torch.arange(4.0, requires_grad=True)),
        pd.Series(list(torch.arange(4))),
        pd.Series([0, 1, 2, 3], index=[9, 7, 5, 3], dtype="Int64"),
    ],
)
def test_weights_come_in_any_container(kind, weights):
    assert list(kind(weights)) == list(kind([0.0, 1.0, 2.0, 3.0]))


@pytest.mark.parametrize(
    "kind", [WeightedSampler, lambda w: WeightedSampler(w, 1, False), RepeatFactorSampler]
)
class TestWeights:
    @pytest.mark.parametrize(
        ("weights", "error", "message"),
        [
            ([1, -2.5], ValueError, r"\[1\] is -2.5"),
            ([1, 1, NAN], ValueError, r"\[2\] is nan"),
            ([1, None], ValueError, r"\[1\] is nan"),
            ([INF, 1], ValueError, r"\[0\] is inf"),
            ([0, 0], ValueError, "all 2 are zero"),
            ([], ValueError, "is empty"),
            (torch.ones(3, 1), ValueError, r"shape \(3, 1\)"),
            ([[1], [1, 2]], ValueError, "one value for each item"),
            ({0: 1.0}, TypeError, "dict"),
            (["1", "2"], TypeError, "real numbers"),
            ([1j], TypeError, "real numbers"),
            ([10**400], TypeError, "real numbers"),
        ],
    )
    def test_bad_ones_are_refused_at_construction(self, kind, weights, error, message):
        with pytest.raises(error, match=message):
            kind(weights)

    def test_later_writes_do_not_reach_the_sampler(self, kind):
        weights = np.array([1.0, 0, 1, 0])
        sampler = kind(weights)
        weights[:] = [0, 1, 0, 1]
        assert set(sampler) <= {0, 2}


def test_without_replacement_the_draws_must_fit_the_positive_weights():
    with pytest.raises(ValueError, match="num_samples is 4, but only 2 can be drawn"):
        WeightedSampler([0, 10, 3, 0], 4, replacement=False)
    with pytest.warns(UserWarning, match="balance nothing") as caught:
        assert sorted(WeightedSampler([1, 10, 3], replacement=False)) == [0, 1, 2]
    assert caught[0].filename == __file__
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        WeightedSampler([1, 10, 3], 2, replacement=False)


def test_weights_must_fit_the_dataset_and_a_refusal_changes_nothing():
    with pytest.raises(ValueError, match="2 weights, but the dataset has 3 items"):
        WeightedSampler([1, 2], dataset=range(3))
    sampler = WeightedSampler([0, 1, 0], dataset=range(3))
    for weights in ([1, 2], [1, 2, NAN]):
        with pytest.raises(ValueError, match="weights"):
            sampler.set_weights(weights)
    assert list(sampler) == [1, 1, 1]


CLASSES = [2, 0, 0, 1, 0, 2, 0]
NAMES = [["ant", "bee", "éland"][c] for c in CLASSES]


@pytest.mark.parametrize(
    "labels",
    [
        torch.tensor(CLASSES, dtype=torch.uint8),
        torch.tensor(CLASSES, dtype=torch.float16),
        list(torch.tensor(CLASSES)),
        np.array(CLASSES) * 10**15 - 1,
        [c * 10**30 for c in CLASSES],
        NAMES,
        np.array(NAMES),
        pd.Series(NAMES, index=range(7, 0, -1)),
        pd.Series(NAMES, dtype=pd.CategoricalDtype(["éland", "unused", "bee", "ant"])),
        pd.Series(CLASSES, dtype="Int64"),
        pd.Series(list(torch.tensor(CLASSES))),
        pd.Series([np.array(c) for c in CLASSES], dtype=object),
        pd.Series([(torch.tensor(c), "a") for c in CLASSES]),
        list(torch.tensor(CLASSES, dtype=torch.bfloat16)),
        [frozenset("abc"[: c + 1]) for c in CLASSES],
    ],
)
def test_labels_come_in_any_container(labels):
    assert list(ClassBalancedSampler(labels, 40)) == list(ClassBalancedSampler(CLASSES, 40))


def test_shares_may_be_keyed_by_tensors():
    labels = torch.tensor([0, 0, 1])
    shares = dict(zip(labels.unique(), [0, 1], strict=True))
    assert list(ClassBalancedSampler(labels, shares=shares)) == [2, 2, 2]


SETS_OF_NAMES = """
import pandas, tileconv
sets = [frozenset(names) for names in "ab c ab bd e c f ag".split()]
for labels in (sets, pandas.Series([(1, each) for each in sets])):
    print(list(tileconv.ClassBalancedSampler(labels, 40)))
"""


def test_sets_as_labels_give_one_stream_in_any_process():
    expected = list(ClassBalancedSampler([0, 1, 0, 2, 3, 1, 4, 5], 40))
    environment = ENVIRONMENT | {"PYTHONHASHSEED": "1"}
    output = subprocess.check_output([*PYTHON, "-c", SETS_OF_NAMES], env=environment, text=True)
    assert output.splitlines() == [str(expected)] * 2


@pytest.mark.parametrize(
    ("labels", "options", "error", "message"),
    [
        ([], {}, ValueError, "labels is empty"),
        ([1.0, NAN], {}, ValueError, r"labels\[1\] is nan"),
        (["a", NAN], {}, ValueError, r"labels\[1\] is nan"),
        ([0, 1, None], {}, ValueError, r"labels\[2\] is None"),
        (pd.Series(["a", None], dtype="string"), {}, ValueError, r"labels\[1\] is <NA>"),
        ([1, "1"], {}, TypeError, "int and str"),
        (np.eye(3), {}, ValueError, r"shape \(3, 3\)"),
        (pd.Series([[1], [1, 2]]), {}, TypeError, "one label for each item"),
        (pd.Series(list(torch.eye(2))), {}, TypeError, "one label for each item"),
        (pd.Series(list(torch.tensor([1, NAN]))), {}, ValueError, r"labels\[1\] is nan"),
        ("label", {}, TypeError, "its type is str"),
        ([0, 1], {"power": NAN}, ValueError, "power .* nan"),
        ([0, 1], {"power": -1}, ValueError, "power .* -1"),
        ([0, 1], {"num_samples": 0}, ValueError, "num_samples .* 0"),
        ([0, 1], {"num_samples": 2.0}, TypeError, "num_samples .* 2.0"),
        ([0, 1], {"num_samples": 2**64}, ValueError, "num_samples"),
        ([0, 1], {"shares": [1, 1]}, TypeError, "shares must be"),
        ([0, 1], {"shares": {0: 1}}, ValueError, "lacks the label 1"),
        ([0, 1], {"shares": {"0": 1, "1": 1}}, ValueError, "names '0'"),
        (["a", "b"], {"shares": {"a": 1, "b": -1}}, ValueError, r"shares\['b'\] .* -1"),
        ([0, 1], {"shares": {0: 0, 1: 0}}, ValueError, "all 2 are zero"),
        ([0, 1], {"shares": {0: 1, 1: 1}, "power": 0.5}, ValueError, "not both"),
    ],
)
def test_bad_labels_and_shares_are_refused(labels, options, error, message):
    with pytest.raises(error, match=message):
        ClassBalancedSampler(labels, **options)


def test_extreme_powers_and_shares_do_not_overflow():
    assert set(ClassBalancedSampler([0, 0, 0, 1], power=1e6)) == {3}
    assert sorted(ClassBalancedSampler([0, 1], shares={0: 1e308, 1: 1e308})) == [0, 1]


@pytest.mark.parametrize(
    ("factors", "message"),
    [([0.2, 0.2], "empty epoch"), ([1, 1e300], r"2\^53.*\[1\]"), ([2.0**52] * 3, r"2\^53")],
)
def test_repeat_factors_must_give_a_countable_epoch(factors, message):
    with pytest.raises(ValueError, match=message):
        RepeatFactorSampler(factors)


@every_sampler
def test_bad_options_name_the_argument(make):
    for options, message in [
        ({"seed": 0.5}, "seed .* 0.5"),
        ({"seed": 2**64}, "seed"),
        ({"endless": "no"}, "endless .* 'no'"),
        ({"num_replicas": 0, "rank": 0}, "num_replicas .* 0"),
        ({"num_replicas": 2, "rank": 2}, "rank must be from 0 to 1, but is 2"),
        ({"num_replicas": 2}, "pass rank too"),
        ({"rank": -1}, "rank .* -1"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            make(**options)
    for method, name in [("set_epoch", "epoch"), ("indices", "start"), ("state_dict", "consumed")]:
        for value in [-1, 2**63, 1.0]:
            with pytest.raises((TypeError, ValueError), match=f"{name} .* {value}"):
                getattr(make(), method)(value)


ONES = np.ones(3)
LARGEST = 2**63 - 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: _C.AliasStream(ONES, 0), "num_samples"),
        (lambda: _C.AliasStream(ONES, LARGEST), "num_samples"),
        (lambda: _C.AliasStream(np.ones((2, 2)), 1), "one dimension"),
        (lambda: _C.AliasStream(np.full(3, 3, np.uint64), 1), r"buckets\[0\]"),
        (lambda: _C.AliasStream(np.empty(0, np.uint64), 1), "empty"),
        (lambda: _C.RaceStream(np.frombuffer(bytes(9), offset=1), 1), "aligned"),
        (lambda: _C.RaceStream(ONES, -1), "num_samples"),
        (lambda: _C.ClassStream(np.array([0, 3]), ONES, 1), r"classes\[1\] is 3"),
        (lambda: _C.ClassStream(np.array([-1]), ONES, 1), r"classes\[0\] is -1"),
        (lambda: _C.ClassStream(np.array([0, 2]), ONES, 1), "class 1 has no item"),
        (lambda: _C.RepeatStream(ONES).draw(0, -1, 0, 1, 1, False), "epoch"),
        (lambda: _C.RepeatStream(ONES).draw(0, 0, -1, 1, 1, False), "first"),
        (lambda: _C.RepeatStream(ONES).draw(0, 0, 0, 0, 1, False), "step"),
        (lambda: _C.RepeatStream(ONES).draw(0, 0, 0, 1, -1, False), "number of indices"),
        (lambda: _C.RepeatStream(ONES).draw(0, 0, 0, 1, 2**61, False), "number of indices"),
        (lambda: _C.RepeatStream(ONES).draw(0, 0, 1, LARGEST, 2, False), r"pass 2\^63"),
        (lambda: _C.RepeatStream(ONES).draw(0, LARGEST, 3, 1, 1, True), r"pass 2\^63"),
    ],
)
def test_the_native_functions_check_their_own_arguments(call, message):
    with pytest.raises((ValueError, OverflowError), match=message):
        call()
