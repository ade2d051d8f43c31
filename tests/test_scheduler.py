import copy
import functools
import io
import math
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.optim import lr_scheduler as stock

from tileconv import MultiplicativeLR


def group(rate):
    return {"params": [torch.zeros(1, requires_grad=True)], "lr": rate}


def sgd(*rates):
    return torch.optim.SGD([group(rate) for rate in rates or [1.0]])


def rates(scheduler):
    return [float(group["lr"]) for group in scheduler.optimizer.param_groups]


def run(scheduler, epochs):
    """The rates of each epoch. With one group, a flat list."""
    history = []
    for _ in range(epochs):
        now = rates(scheduler)
        history.append(now if len(now) > 1 else now[0])
        scheduler.optimizer.step()
        scheduler.step()
    return history


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file)


class Shrinking:
    """A callable with state of its own."""

    def __init__(self, factor):
        self.factor = factor

    def __call__(self, epoch):
        self.factor = self.factor * 0.99
        return self.factor


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.floats(1e-8, 10), st.lists(st.floats(0, 3), min_size=9, max_size=9), st.booleans())
def test_it_equals_torchs_class_bit_for_bit(rate, factors, chained):
    def history(kind):
        optimizer = sgd(rate, 0.3)
        scheduler = kind(optimizer, [factors.__getitem__, Shrinking(0.9)])
        if chained:
            scheduler = stock.ChainedScheduler([scheduler, stock.StepLR(optimizer, 3, 0.7)])
        return run(scheduler, 8), scheduler.get_last_lr()

    assert history(MultiplicativeLR) == history(stock.MultiplicativeLR)


def test_a_number_serves_as_a_function():
    assert run(MultiplicativeLR(sgd(1.0, 1.0), (0.5, lambda e: e)), 4)[-1] == [0.125, 6]
    assert pickle.loads(pickle.dumps(MultiplicativeLR(sgd(), 0.5))).lr_lambdas[0](1) == 0.5


def test_it_reads_the_state_of_torchs_class():
    theirs = stock.MultiplicativeLR(sgd(1.0, 2.0), [lambda e: 1 / e, Shrinking(0.9)])
    run(theirs, 4)
    ours = MultiplicativeLR(sgd(1.0, 2.0), [lambda e: 1 / e, Shrinking(0.9)])
    ours.load_state_dict(through_a_file(theirs.state_dict()))
    assert run(ours, 4) == run(theirs, 4)


def test_its_state_alone_restores_only_the_rates_that_are_still_initial():
    saved = MultiplicativeLR(sgd(1.0, 1.0), 0.5)
    run(saved, 4)
    resumed = MultiplicativeLR(sgd(1.0, 1.0), 0.5)
    resumed.optimizer.param_groups[1]["lr"] = 8.0
    resumed.load_state_dict(saved.state_dict())
    assert run(resumed, 2) == [[0.0625, 8], [0.03125, 4]]


def test_last_epoch_goes_on_from_a_loaded_optimizer():
    saved = MultiplicativeLR(sgd(), lambda e: 1 / e)
    run(saved, 3)
    optimizer = sgd()
    optimizer.load_state_dict(saved.optimizer.state_dict())
    assert run(MultiplicativeLR(optimizer, lambda e: 1 / e, last_epoch=2), 3) == run(saved, 3)


def ours(optimizer):
    return MultiplicativeLR(optimizer, lambda epoch: 0.9 + 0.01 * epoch)


def warm_up_hold_decay(optimizer, decay):
    parts = [stock.LinearLR(optimizer, 0.01, total_iters=2), stock.ConstantLR(optimizer, 1.0)]
    return stock.SequentialLR(optimizer, [*parts, decay(optimizer)], [2, 5])


def decay_then_hold(optimizer, decay):
    return stock.SequentialLR(optimizer, [decay(optimizer), stock.ConstantLR(optimizer, 1.0)], [3])


def undone_by_a_chain(optimizer, decay):
    return stock.ChainedScheduler([decay(optimizer), stock.ExponentialLR(optimizer, 2)])


def in_two_sequences(optimizer, decay):
    return stock.SequentialLR(optimizer, [warm_up_hold_decay(optimizer, decay)], [])


def halving(kind):
    return lambda optimizer: kind(optimizer, lambda epoch: 0.5 if epoch else 1.0)


@pytest.mark.filterwarnings("ignore:Detected call")  # SequentialLR starts another with a step.
@pytest.mark.parametrize(
    "schedule", [warm_up_hold_decay, decay_then_hold, undone_by_a_chain, in_two_sequences]
)
@pytest.mark.parametrize("optimizer_first", [True, False])
@pytest.mark.parametrize("saved_by", [stock.MultiplicativeLR, MultiplicativeLR])
def test_a_checkpoint_at_the_initial_rate_resumes_at_it(schedule, optimizer_first, saved_by):
    saved, resumed = schedule(sgd(), halving(saved_by)), schedule(sgd(), halving(MultiplicativeLR))
    run(saved, 3)
    load_both(resumed, saved, optimizer_first)
    assert rates(resumed) == [1.0]
    assert run(resumed, 5) == run(saved, 5)


def test_torchs_state_restores_no_rate_before_its_turn():
    saved = warm_up_hold_decay(sgd(), halving(stock.MultiplicativeLR))
    run(saved, 3)
    resumed = warm_up_hold_decay(sgd(), halving(MultiplicativeLR))
    resumed.optimizer.param_groups[0]["lr"] = 1.0
    resumed.load_state_dict(saved.state_dict())
    assert rates(resumed) == [1.0]


def load_both(resumed, saved, optimizer_first):
    loads = [(resumed, saved), (resumed.optimizer, saved.optimizer)]
    for target, source in loads[::-1] if optimizer_first else loads:
        target.load_state_dict(through_a_file(source.state_dict()))


SCHEDULES = {
    "alone": ours,
    "stateful": lambda o: MultiplicativeLR(o, Shrinking(np.float32(0.9))),
    "first in a chain": lambda o: stock.ChainedScheduler([ours(o), stock.ExponentialLR(o, 0.7)]),
    "last in a chain": lambda o: stock.ChainedScheduler([stock.LinearLR(o, 0.25), ours(o)]),
    "twice in a chain": lambda o: stock.ChainedScheduler([ours(o), ours(o)]),
    "undone by a chain": lambda o: undone_by_a_chain(o, halving(MultiplicativeLR)),
    "after a hold": lambda o: warm_up_hold_decay(o, ours),
    "after a warm-up": lambda o: stock.SequentialLR(o, [stock.LinearLR(o, 0.25), ours(o)], [3]),
    "before another": lambda o: stock.SequentialLR(o, [ours(o), stock.ExponentialLR(o, 0.7)], [3]),
}


@pytest.mark.parametrize("schedule", SCHEDULES.values(), ids=SCHEDULES)
@pytest.mark.parametrize("optimizer_first", [True, False])
@pytest.mark.parametrize("rate", [float, torch.tensor])
def test_either_load_order_resumes_exactly(schedule, optimizer_first, rate):
    for epoch in range(6):
        saved, resumed = schedule(sgd(rate(0.1))), schedule(sgd(rate(0.1)))
        run(saved, epoch)
        load_both(resumed, saved, optimizer_first)
        assert run(resumed, 8) == run(saved, 8)


@pytest.mark.parametrize(
    ("factor", "tail"), [(0.5, [1, 0.5, 0.25]), (lambda e: e / (e + 1), [1, 0.5, 0.5 * (2 / 3)])]
)
def test_after_a_warm_up_it_starts_from_the_initial_rate(factor, tail):
    optimizer = sgd()
    parts = [stock.LinearLR(optimizer, 0.25, total_iters=3), MultiplicativeLR(optimizer, factor)]
    history = run(stock.SequentialLR(optimizer, parts, [3]), 6)
    assert history[:3] == pytest.approx([0.25, 0.5, 0.75])
    assert history[3:] == tail


@pytest.mark.filterwarnings("ignore:Detected call")  # SequentialLR starts a chain with a step.
def test_epoch_0_is_not_asked_for_in_a_chain_inside_a_sequence():
    optimizer, asked = sgd(), []
    chain = stock.ChainedScheduler([MultiplicativeLR(optimizer, lambda e: asked.append(e) or 0.5)])
    assert run(stock.SequentialLR(optimizer, [chain], []), 3) == [1, 0.5, 0.25]
    assert asked == [1, 2, 3]


class Table:
    def __init__(self):
        self.factors = np.linspace(0.5, 1, 9, dtype=np.float32)

    def __call__(self, epoch):
        return self.factors[epoch] / 3


@pytest.mark.parametrize(
    "factor",
    [
        np.float64(0.5),
        lambda epoch: np.float32(0.5),
        lambda epoch: torch.tensor(0.5),
        math.exp,
        np.sqrt,
        functools.partial(pow, 0.9),
        functools.cache(math.sqrt),
        Table(),
        Table().__call__,
    ],
)
def test_any_factor_gives_a_checkpoint_that_loads_by_default(factor):
    saved, resumed = MultiplicativeLR(sgd(), factor), MultiplicativeLR(sgd(), factor)
    run(saved, 3)
    state, optimizer_state = through_a_file([saved.state_dict(), saved.optimizer.state_dict()])
    expected = run(saved, 3)
    resumed.load_state_dict(state)
    assert run(resumed, 3) == expected
    assert optimizer_state["param_groups"][0]["lr"] == expected[0]


def counting(kind):
    class Counting(kind):
        def __init__(self, optimizer):
            self.steps, self.scale = [], np.float32(1)
            super().__init__(optimizer, lambda epoch: 0.5)

        def step(self):
            super().step()
            self.steps.append(self.last_epoch)
            self.scale /= 3

    return Counting(sgd())


def test_the_attributes_of_a_subclass_are_saved_but_for_functions():
    saved, resumed = counting(MultiplicativeLR), counting(MultiplicativeLR)
    saved.report = lambda: None
    run(saved, 2)
    state = saved.state_dict()
    run(saved, 1)
    resumed.load_state_dict(through_a_file(state))
    run(resumed, 1)
    assert resumed.steps == [0, 1, 2, 3]
    assert (type(resumed.scale), resumed.scale) == (np.float32, saved.scale)


def test_the_attributes_of_a_subclass_of_torchs_class_are_loaded():
    saved, resumed = counting(stock.MultiplicativeLR), counting(MultiplicativeLR)
    run(saved, 2)
    resumed.load_state_dict(saved.state_dict())
    assert resumed.steps == [0, 1, 2]


def test_a_shared_function_covers_a_new_group():
    saved = MultiplicativeLR(sgd(), 0.5)
    run(saved, 2)
    saved.optimizer.add_param_group(group(8.0))
    assert run(saved, 2) == [[0.25, 8], [0.125, 4]]
    resumed = MultiplicativeLR(sgd(), 0.5)
    resumed.optimizer.add_param_group(group(8.0))
    resumed.load_state_dict(saved.state_dict())
    assert run(resumed, 2) == run(saved, 2)


def test_a_list_of_functions_cannot_cover_a_new_group():
    scheduler = MultiplicativeLR(sgd(), [0.5])
    scheduler.optimizer.add_param_group(group(8.0))
    with pytest.raises(ValueError, match="now has 2 parameter groups"):
        run(scheduler, 1)


def test_a_tensor_rate_follows_the_float64_product_in_place_and_over_a_resume():
    rate, product = torch.tensor(1.0), 1.0
    scheduler = MultiplicativeLR(sgd(rate), 1 - 1e-8)
    for _ in range(40):
        state = scheduler.state_dict()
        rate.fill_(1.0)
        scheduler = MultiplicativeLR(sgd(rate), 1 - 1e-8)
        scheduler.load_state_dict(state)
        run(scheduler, 2)
        product = product * (1 - 1e-8) * (1 - 1e-8)
        assert rate == torch.tensor(product)
    assert rate < 1


@pytest.mark.parametrize("bad", [math.nan, -0.5, math.inf, None, "0.5"])
def test_a_bad_factor_names_the_epoch_and_changes_nothing(bad):
    factors = {1: 0.5, 2: bad}
    scheduler = MultiplicativeLR(sgd(1.0, 1.0), [0.5, factors.get])
    run(scheduler, 1)
    before = scheduler.state_dict()
    with pytest.raises((TypeError, ValueError), match=f"epoch 2 .*{bad}"):
        run(scheduler, 1)
    assert scheduler.state_dict() == before
    factors[2] = 0.25
    run(scheduler, 1)
    assert rates(scheduler) == [0.25, 0.125]
    with pytest.raises((TypeError, ValueError), match="lr_lambda"):
        MultiplicativeLR(sgd(), bad)


def test_a_damaged_or_foreign_state_is_refused_and_changes_nothing():
    source, scheduler = MultiplicativeLR(sgd(), 0.25), MultiplicativeLR(sgd(), 0.5)
    run(source, 2)
    good, before = source.state_dict(), copy.deepcopy(scheduler.state_dict())
    states = [
        None,
        sgd().state_dict(),
        stock.StepLR(sgd(), 3).state_dict(),
        MultiplicativeLR(sgd(1.0, 1.0), 0.5).state_dict(),
        *({k: v for k, v in good.items() if k != key} for key in set(good) - {"_exact_lrs"}),
        *(good | {key: bad} for key in good for bad in (None, "x", [math.nan], [-1.0], [])),
        *(good | {key: [math.inf]} for key in ("base_lrs", "_last_lr", "_exact_lrs")),
        *(good | {key: bad} for key in ("last_epoch", "_step_count") for bad in (-5, 1.5, True)),
        *(
            good | {"lr_lambdas": [{"factor": bad}], "of_a_subclass": 1}
            for bad in (math.nan, -0.5, math.inf, None, "0.5")
        ),
    ]
    for state in states:
        with pytest.raises((TypeError, ValueError), match="state"):
            scheduler.load_state_dict(state)
        assert scheduler.state_dict() == before
