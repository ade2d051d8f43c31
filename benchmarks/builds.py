"""Times the table's layers in float32 against another build of tileconv, and stock PyTorch.

Two builds register the same operators, so each side has a process of its own. They take turns, with
the same settings of the allocator. A step is the forward pass and all gradients. The targets hold
against a build of version 0.1.0.
"""

import argparse
import math
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import torch
from torch import Tensor
from tqdm import tqdm

import tileconv
from layer_table import Layer
from processes import STEADY_HEAP, fresh_process, wait_until_idle
from selection import Case, add_selection, positive, selected_cases
from timing import describe_machine, verdict

SIDES = ("ours", "other", "stock")
PARTS = ("step", "backward")
TURN_SECONDS = 0.04
THIN_CHANNELS = 32


def is_dense(layer: Layer) -> bool:
    return layer.groups == 1 and len(layer.input) == 2 and not layer.transposed


def is_dense_3x3(layer: Layer) -> bool:
    return is_dense(layer) and (layer.kernel, layer.stride) == ((3, 3), (1, 1))


def is_strided_3x3_or_stem(layer: Layer) -> bool:
    has_the_kernel = layer.kernel == (3, 3) or layer.c_in <= 4
    return is_dense(layer) and layer.stride == (2, 2) and has_the_kernel


def is_thin_pointwise(layer: Layer) -> bool:
    is_pointwise = math.prod(layer.kernel + layer.stride) == 1
    return is_dense(layer) and is_pointwise and min(layer.c_in, layer.c_out) <= THIN_CHANNELS


def is_strided_depthwise(layer: Layer) -> bool:
    return layer.groups == layer.c_in > 1 and max(layer.stride) > 1 and not layer.transposed


# A kind of layer, the part that is timed, and the other build's time over ours.
TARGETS: list[tuple[str, Callable[[Layer], bool], str, float]] = [
    ("3×3 at stride 2, and stems", is_strided_3x3_or_stem, "step", 1.4),
    ("dense 3×3", is_dense_3x3, "step", 1.15),
    (f"pointwise, to or from at most {THIN_CHANNELS}", is_thin_pointwise, "backward", 1.25),
    ("strided depthwise", is_strided_depthwise, "backward", 1.25),
    ("all", lambda _: True, "step", 1.15),
]


@dataclass
class Row:
    layer: Layer
    layout: str
    seconds: dict[tuple[str, str], float]  # By side and part.

    def ratio(self, side: str, part: str) -> float:
        return self.seconds[side, part] / self.seconds["ours", part]


def set_up_side(threads: int) -> Path:
    """Returns the folder that tileconv came from."""
    torch.set_num_threads(threads)
    return Path(tileconv.__file__).resolve().parents[1]


@lru_cache(maxsize=1)
def tensors_of(case: Case) -> list[Tensor]:
    torch.manual_seed(0)
    return case[0].tensors(case[1], torch.float32)


def take_turn(side: str, case: Case, seconds: float) -> list[tuple[float, float]]:
    """The times of each of PARTS, for one call or more."""
    library = torch.nn.functional if side == "stock" else tileconv
    *leaves, upstream = tensors_of(case)
    times: list[tuple[float, float]] = []
    deadline = time.perf_counter() + seconds
    while not times or time.perf_counter() < deadline:
        start = time.perf_counter()
        output = case[0].forward(library, leaves)
        middle = time.perf_counter()
        torch.autograd.grad(output, leaves, upstream)
        end = time.perf_counter()
        times.append((end - start, end - middle))
        del output
    wait_until_idle()
    return times


def measure(case: Case, processes: dict[str, ProcessPoolExecutor], rounds: int) -> Row:
    for warm_up in [
        process.submit(take_turn, side, case, 0) for side, process in processes.items()
    ]:
        warm_up.result()
    times: dict[str, list[tuple[float, float]]] = {side: [] for side in SIDES}
    for turn in range(rounds):
        # Each build follows stock equally often. Stock stops early where it is far behind.
        for side in ("ours", "other", "stock") if turn % 2 else ("other", "ours", "stock"):
            if side != "stock" or turn < 2 or min(times[side])[0] < 2 * min(times["ours"])[0]:
                times[side] += processes[side].submit(take_turn, side, case, TURN_SECONDS).result()
    medians = {
        (side, part): statistics.median(values)
        for side in SIDES
        for part, values in zip(PARTS, zip(*times[side], strict=True), strict=True)
    }
    return Row(*case, medians)


def mean_ratio(rows: list[Row], side: str, part: str) -> float:
    return statistics.geometric_mean(row.ratio(side, part) for row in rows)


def ratio_columns(rows: list[Row]) -> str:
    return "".join(f"{mean_ratio(rows, side, part):9.2f}×" for side in SIDES[1:] for part in PARTS)


def print_summary(rows: list[Row]) -> None:
    print("\nGeometric means")
    for suite in dict.fromkeys(row.layer.suite for row in rows):
        print(f"{suite:78}{ratio_columns([row for row in rows if row.layer.suite == suite])}")
    print(f"{'all':78}{ratio_columns(rows)}\n\nThe other build's time over ours")
    for kind, belongs, part, target in TARGETS:
        if some := [row for row in rows if belongs(row.layer)]:
            mean = mean_ratio(some, "other", part)
            judged = verdict(mean >= target, f"{target:g}×")
            print(f"  {kind:34}{len(some):3} rows, {part:9}{mean:5.2f}×{judged}")
    for side in SIDES[1:]:
        row = min(rows, key=lambda row: row.ratio(side, "step"))
        ratio = row.ratio(side, "step")
        judged = verdict(ratio >= 1, "1×") if side == "stock" else ""
        print(f"Weakest against {side}: {row.layer.name}, {row.layout}, {ratio:.2f}×{judged}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "other", type=Path, help="the folder that holds the other build's tileconv/"
    )
    add_selection(parser)
    parser.add_argument("--threads", type=positive, default=torch.get_num_threads())
    parser.add_argument(
        "--rounds", type=positive, default=6, help="turns of each side, for each row"
    )
    options = parser.parse_args()
    if not any(options.other.glob("tileconv/**/_C*.so")):
        parser.error(f"other: {options.other} holds no built package tileconv/")
    cases, other = selected_cases(parser, options), options.other.resolve()

    torch.set_num_threads(options.threads)
    print(describe_machine())
    with ExitStack() as stack:
        processes = {
            side: stack.enter_context(
                fresh_process(STEADY_HEAP, other if side == "other" else None)
            )
            for side in SIDES
        }
        for side, process in processes.items():
            folder = process.submit(set_up_side, options.threads).result()
            if side != "stock":
                print(f"{side}: {folder}")
        print(f"{'':58}{'ours, ms':>20}{'other over ours':>20}{'stock over ours':>20}")
        print(" " * 58 + "".join(f"{part:>10}" for part in PARTS * len(SIDES)))
        rows = []
        for case in tqdm(cases, leave=False, disable=None):
            rows.append(row := measure(case, processes, options.rounds))
            ours = "".join(f"{row.seconds['ours', part] * 1e3:10.2f}" for part in PARTS)
            name = f"{row.layer.suite:11}{row.layer.name:33}{row.layout:14}"
            tqdm.write(name + ours + ratio_columns([row]))
    print_summary(rows)


if __name__ == "__main__":
    main()
