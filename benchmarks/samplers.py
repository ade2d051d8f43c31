"""Times the samplers beside scipy's and torch's, on one thread, and checks their targets.

Both sides take turns within a run, and each figure is the best of the rounds.
"""

import argparse
import gc
import itertools
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import torch
from scipy.stats.sampling import DiscreteAliasUrn
from torch.utils.data import WeightedRandomSampler
from tqdm import tqdm

import tileconv

DRAW_TARGET = 3.0
EPOCH_TARGET = 5.0
BYTES_TARGET = 16.0
STOCK_LIMIT = 2**24  # torch.multinomial takes no more weights.


def best_times(calls: list[Callable[[], object]], rounds: int) -> list[float]:
    best = [float("inf")] * len(calls)
    for _ in tqdm(range(rounds), leave=False, disable=None):
        for index, call in enumerate(calls):
            start = time.perf_counter()
            call()
            best[index] = min(best[index], time.perf_counter() - start)
    return best


def iterate(sampler: Iterable[int]) -> None:
    for _ in sampler:
        pass


def report(name: str, count: int, ours: float, theirs: float, target: float) -> bool:
    met = theirs / ours >= target
    print(
        f"  {name:<46} {count / ours / 1e6:6.1f} against {count / theirs / 1e6:5.1f} million/s: "
        f"{theirs / ours:4.1f}× (target {target:g}×){'' if met else '  MISSED'}"
    )
    return met


def compare_speed(weights: np.ndarray, rounds: int) -> bool:
    count = len(weights)
    sampler = tileconv.WeightedSampler(weights)
    urn = DiscreteAliasUrn(weights, random_state=np.random.default_rng(0))
    ours, scipy, our_epoch, stock_epoch = best_times(
        [
            sampler.indices,
            lambda: urn.rvs(count),
            lambda: iterate(tileconv.WeightedSampler(weights)),
            lambda: iterate(WeightedRandomSampler(weights, count)),
        ],
        rounds,
    )
    return all(
        [
            report("indices(), and scipy's DiscreteAliasUrn", count, ours, scipy, DRAW_TARGET),
            report(
                "build and iterate, and WeightedRandomSampler",
                count,
                our_epoch,
                stock_epoch,
                EPOCH_TARGET,
            ),
        ]
    )


def resident_bytes() -> int:
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def check_memory_and_draws(weights: np.ndarray) -> bool:
    """Memory is read in the middle of a pass over an epoch of 10^12 draws."""
    before, start = resident_bytes(), time.perf_counter()
    sampler = tileconv.WeightedSampler(weights, 10**12)
    running = iter(sampler)
    next(running)
    first_index = time.perf_counter() - start
    iterate(itertools.islice(running, 10**6))
    held = (resident_bytes() - before) / len(weights)
    print(
        f"  first index after {first_index:.3f} s; {held:.1f} bytes held for each weight "
        f"(target {BYTES_TARGET:g}){'' if held <= BYTES_TARGET else '  MISSED'}"
    )
    drawn = weights[sampler.indices(0, 10**6)]
    expected = weights @ weights / weights.sum()
    if abs(drawn.mean() - expected) > 5 * drawn.std() / len(drawn) ** 0.5:
        sys.exit(f"The drawn weights have the mean {drawn.mean()}, and not {expected}")
    return held <= BYTES_TARGET


def time_other_samplers(rounds: int, count: int = 10**6) -> None:
    random = np.random.default_rng(0)
    weights, labels = random.random(count), random.zipf(1.5, count) % 1000
    makers: dict[str, Callable[[], Iterable[int]]] = {
        "WeightedSampler, half without replacement": lambda: tileconv.WeightedSampler(
            weights, count // 2, False
        ),
        "WeightedRandomSampler, likewise": lambda: WeightedRandomSampler(
            weights, count // 2, False
        ),
        "ClassBalancedSampler, 1,000 classes": lambda: tileconv.ClassBalancedSampler(labels),
        "RepeatFactorSampler, factors from 0 to 2": lambda: tileconv.RepeatFactorSampler(
            2 * weights
        ),
    }
    print(f"{count:,} items, build and iterate")
    calls: list[Callable[[], object]] = [
        lambda make=make: iterate(make()) for make in makers.values()
    ]
    for name, seconds in zip(makers, best_times(calls, rounds), strict=True):
        print(f"  {name:<46} {seconds:6.3f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--sizes", type=float, nargs="+", default=[1e6, 1.6e7, 1e8], help="numbers of weights"
    )
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", ".*squared histogram")  # scipy, on rounding in its own table.
    met = True
    for count in map(int, options.sizes):
        print(f"{count:,} uniform random weights, with replacement")
        weights = np.random.default_rng(0).random(count)
        met &= check_memory_and_draws(weights)
        if count <= STOCK_LIMIT:
            met &= compare_speed(weights, options.rounds)
    time_other_samplers(options.rounds)
    sys.exit(0 if met else "A target was missed.")


if __name__ == "__main__":
    main()
