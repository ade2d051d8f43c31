"""Fits the rates of the CPU planner's cost model to timings, and says what its choices lose.

Each pass of each layer is timed on one thread with every method that can run it. A method's
estimate is a sum of amounts of work, each at a Rate of csrc/cpu. The fit finds the non-negative
rates with the least squared relative error, in units of one vector FMA at this core's limit. Passes
that are rewritten as several problems are left out, and so are sweeps. No file is changed.
"""

import argparse
from collections import Counter
from dataclasses import dataclass
from functools import partial
from itertools import product
from statistics import geometric_mean, median

import torch
from tqdm import tqdm

from layer_table import FAMILIES
from processes import STEADY_HEAP, fresh_process
from random_layers import describe, draw_layers
from selection import Case, add_selection, positive, selected_cases
from tileconv import _C
from timing import describe_machine, median_times

PASSES = ("forward", "input_gradient", "weight_gradient")
AXES = ("channels", "positions", "groups", "weights")
CHOICES = [{"family": family, "vectors": axis} for family, axis in product(FAMILIES, AXES)]
LANES = {"amx": 16, "avx512_bf16": 16, "avx512": 16, "avx2": 8}  # The others have 4.
# A method with so many times the least estimate can't win, and would take most of the time.
HOPELESS = 6
# Work that every method has once. The planner needs no rate for it, but the fit does.
CALL = "(a call)"

Rates = dict[str, float]


@dataclass
class Timing:
    method: str
    amounts: dict[str, float]
    rates: Rates
    seconds: float = 0

    def estimate(self, rates: Rates) -> float:
        return sum(amount * rates[work] for work, amount in self.amounts.items())


def untimed(plan: _C.Plan) -> Timing:
    amounts = Counter({CALL: 1.0})
    for term in plan.cost:
        amounts[term.work] += term.amount
    method = f"{plan.family} {plan.reason.partition(';')[0].removeprefix('vectors run ')}"
    return Timing(method, amounts, {CALL: 0} | {term.work: term.rate for term in plan.cost})


def time_methods(case: Case, seconds: float) -> dict[str, list[Timing]]:
    """For each pass, with the planner's choice first."""
    torch.set_num_threads(1)
    layer, layout = case
    input, weight, bias, upstream = (t.detach() for t in layer.tensors(layout, torch.float32))
    settings = layer.stride, layer.padding, layer.dilation, layer.transposed, [0], layer.groups
    timings = {}
    for name in PASSES:
        tensors = (input, weight, bias) if name == "forward" else (upstream, input, weight)
        run = partial(getattr(_C, name), *tensors, *settings)
        if sum(n for note, n in _C.observe(run).notes.items() if note.startswith("tiles")) != 1:
            continue
        methods, calls = [], []
        for choice in [{}, *CHOICES]:
            new = untimed(_C.plan(name, input, weight, *settings, **choice))
            first = methods[0] if methods else new
            is_hopeless = new.estimate(new.rates) > HOPELESS * first.estimate(first.rates)
            if not is_hopeless and all(new.method != known.method for known in methods):
                methods.append(new)
                calls.append(partial(run, **choice))
        for timing, time in zip(methods, median_times(calls, 3, seconds), strict=True):
            timing.seconds = time
        timings[name] = methods
    return timings


def non_negative_least_squares(matrix: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
    """By coordinate descent, which is quick for so few unknowns."""
    gram, slopes = matrix.T @ matrix, matrix.T @ wanted
    solution = torch.zeros_like(slopes)
    for _, i in product(range(500), gram.diagonal().nonzero().flatten().tolist()):
        solution[i] = (solution[i] + (slopes[i] - gram[i] @ solution) / gram[i, i]).clamp(min=0)
    return solution


def fit(timings: list[Timing], works: list[str], fma_seconds: float) -> Rates:
    rows = [[t.amounts.get(work, 0) * fma_seconds / t.seconds for work in works] for t in timings]
    matrix = torch.tensor(rows, dtype=torch.float64)
    rates = non_negative_least_squares(matrix, torch.ones_like(matrix[:, 0]))
    return dict(zip(works, rates.tolist(), strict=True))


def loss_of(chosen: Timing, methods: list[Timing]) -> float:
    return chosen.seconds / min(timing.seconds for timing in methods)


def print_fit(passes: list[list[Timing]], fma_seconds: float) -> None:
    timings = [timing for methods in passes for timing in methods]
    present = {work: rate for timing in timings for work, rate in timing.rates.items()}
    fitted = fit(timings, sorted(present), fma_seconds)
    print(f"\n{len(timings)} timings of {len(passes)} passes")
    print(f"{'rate':24}   present    fitted   timings   most of one")
    for work, rate in fitted.items():
        shares = [
            t.amounts[work] * rate / t.estimate(fitted) for t in timings if t.amounts.get(work)
        ]
        most = max(shares, default=0)
        print(f"{work:24}{present[work]:10.2f}{rate:10.2f}{len(shares):10}{most:14.0%}")
    for name, rates in [("present", present), ("fitted", fitted)]:
        error = median(abs(t.estimate(rates) * fma_seconds / t.seconds - 1) for t in timings)
        losses = [loss_of(min(some, key=lambda t: t.estimate(rates)), some) for some in passes]
        print(
            f"With the {name} rates, the median error is {error:.0%}. The choices take "
            f"{geometric_mean(losses):.3f}× the best method's time, at worst {max(losses):.2f}×."
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_selection(parser)
    parser.add_argument("--random", type=positive, default=100, help="layers to draw, beside those")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seconds", type=float, default=0.03, help="for each pass, at least")
    parser.add_argument("--worst", type=positive, default=12, help="how many choices to list")
    options = parser.parse_args()
    cases = selected_cases(parser, options, draw_layers(options.seed, options.random))
    torch.set_num_threads(1)
    print(describe_machine())
    fma_seconds = 2 * LANES.get(_C.default_isa(), 4) / (_C.measure_fma_limit(1) * 1e9)
    passes = {}
    with fresh_process(STEADY_HEAP) as process:
        for case in tqdm(cases, leave=False, disable=None):
            timings = process.submit(time_methods, case, options.seconds).result()
            passes |= {(*case, name): methods for name, methods in timings.items()}
    if not passes:
        parser.error(f"every pass of --filter {options.filter!r} is rewritten as several problems")
    print_fit(list(passes.values()), fma_seconds)

    print("\nThe planner's worst choices")
    ranked = sorted(passes.items(), key=lambda item: -loss_of(item[1][0], item[1]))
    for (layer, layout, name), methods in ranked[: options.worst]:
        best = min(methods, key=lambda timing: timing.seconds)
        print(
            f"{loss_of(methods[0], methods):5.2f}× {layer.name}, {describe(layer)}, {layout}, "
            f"{name}: {methods[0].method}, not {best.method}"
        )


if __name__ == "__main__":
    main()
