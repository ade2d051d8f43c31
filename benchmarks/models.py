"""Times a training step with SGD of whole networks: `tileconv.compile` beside stock.

Stock is the faster of eager PyTorch and Inductor, both in channels_last. Ours is the model as it
is written, after `compile`, and after `convert` for comparison. The sides take turns, each in a
process of its own, where glibc keeps freed memory in huge pages: page faults favour nobody.

All is float32. With --autocast, it is bfloat16 where autocast says so, and the side "float32" is
`compile` without it.

"saved" is what a forward pass keeps for backward, as a share of eager stock's. Each storage counts
once, and parameters don't count. "first step" is how much longer that takes than the later ones.

Inductor compiles for minutes at first, and then finds its code in torch's cache on disk.
"""

import argparse
import functools
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import Module

import tileconv
from layer_table import LAYOUTS
from layers import UNITS
from networks import NETWORKS, SUITES
from processes import STEADY_HEAP, fresh_process, wait_until_idle
from selection import output_path, positive
from timing import aim, describe_machine

STOCK_SIDES = ("eager", "inductor")
SIDES = (*STOCK_SIDES, "convert", "compile", "float32")
OTHER_SPELLINGS = {"mobilenetv2": "mobilenet_v2"}
LEAST_MEAN_SPEED_OF_OTHERS = 1.7
# Under autocast, on a CPU with a bfloat16 unit: over the best stock, and over our own float32.
LEAST_SPEEDS_ON_UNITS = {"resnet50": 1.4}


@dataclass(frozen=True)
class Side:
    model: str
    name: str
    layout: str
    batch: int
    autocast: bool = False


@dataclass(frozen=True)
class Figures:
    seconds: float
    first_seconds: float
    saved_bytes: int | None


class Training:
    def __init__(self, side: Side) -> None:
        torch.manual_seed(0)
        network = NETWORKS[side.model]
        self.model = network.make(side.model).train()
        images = torch.randn(side.batch, 3, network.side, network.side)
        if side.layout == "channels_last":
            self.model.to(memory_format=torch.channels_last)
            images = images.to(memory_format=torch.channels_last)
        if side.name == "inductor":
            self.model = torch.compile(self.model)
        elif side.name != "eager":
            (tileconv.convert if side.name == "convert" else tileconv.compile)(self.model)
        self.loss = network.task(self.model, images)
        if side.autocast:
            self.loss = torch.autocast("cpu", torch.bfloat16)(self.loss)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1e-3, momentum=0.9)


training_of = functools.cache(Training)


def take_step(side: Side) -> float:
    training = training_of(side)
    start = time.perf_counter()
    training.optimizer.zero_grad()
    training.loss().backward()
    training.optimizer.step()
    seconds = time.perf_counter() - start
    wait_until_idle()
    return seconds


def bytes_saved(model: Module, forward: Callable[[], Tensor]) -> int:
    storages = {}  # Holding them keeps their addresses apart.

    def pack(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        forward()
    for parameter in model.parameters():
        storages.pop(parameter.untyped_storage().data_ptr(), None)
    return sum(storage.nbytes() for storage in storages.values())


def bytes_saved_by(side: Side) -> int:
    return bytes_saved(training_of(side).model, training_of(side).loss)


def peak_mebibytes(side: Side) -> float:
    for _ in range(2):
        take_step(side)
    # Not getrusage, whose peak a child inherits from its parent.
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def measure_peak(side: Side, default_malloc: bool) -> float:
    """glibc gives freed tensors back at once, or the holes in its heap would add up to a fifth."""
    settings = {} if default_malloc else {"MALLOC_MMAP_THRESHOLD_": str(128 * 1024)}
    with fresh_process(settings) as process:
        return process.submit(peak_mebibytes, side).result()


def measure(sides: list[Side], options: argparse.Namespace) -> dict[str, Figures]:
    with ExitStack() as running:
        heap = {} if options.default_malloc else STEADY_HEAP
        count = 1 if options.one_process else len(sides)
        processes = [running.enter_context(fresh_process(heap)) for _ in range(count)]

        def ask(question: Callable[[Side], float], side: Side) -> float:
            return processes[sides.index(side) % count].submit(question, side).result()

        # No first step is timed while another side is still importing.
        for process in processes:
            process.submit(wait_until_idle).result()
        # The second round is not timed either: the heap still grows in it.
        first, _, *rounds = (
            {side: ask(take_step, side) for side in sides} for _ in range(2 + options.rounds)
        )
        counts_bytes = [] if options.no_memory else ["eager", "convert", "compile"]
        return {
            side.name: Figures(
                statistics.median(turns[side] for turns in rounds),
                first[side],
                int(ask(bytes_saved_by, side)) if side.name in counts_bytes else None,
            )
            for side in sides
        }


def speed_of(name: str, figures: dict[str, Figures]) -> float | None:
    stock = [figures[side].seconds for side in STOCK_SIDES if side in figures]
    return min(stock) / figures[name].seconds if stock and name in figures else None


def describe(side: Side, figures: dict[str, Figures]) -> str:
    network, own = NETWORKS[side.model], figures[side.name]
    has_targets = side.name == "compile" and side.batch == network.batch
    least = network.least_speed if has_targets else None
    if side.autocast:
        on_unit = has_targets and tileconv._C.default_isa() in UNITS
        least, has_targets = LEAST_SPEEDS_ON_UNITS.get(side.model) if on_unit else None, False
    parts = [f"{own.seconds * 1e3:6.0f} ms"]
    if side.name not in STOCK_SIDES and (speed := speed_of(side.name, figures)):
        parts.append(f"{speed:.2f}×" + aim(least, lambda target: speed >= target))
    if side.name == "compile" and "float32" in figures:
        gain = figures["float32"].seconds / own.seconds
        parts.append(f"{gain:.2f}× float32" + aim(least, lambda target: gain >= target))
    if own.saved_bytes is not None:
        parts.append(f"saved {own.saved_bytes / 2**20:.0f} MiB")
        if side.name != "eager" and "eager" in figures:
            share = own.saved_bytes / figures["eager"].saved_bytes
            most = network.most_saved if has_targets else None
            parts[-1] += f" = {share:.2f}" + aim(most, lambda target: share <= target)
    if side.name in ("inductor", "compile"):
        parts.append(f"first step {own.first_seconds - own.seconds:+.1f} s")
    if side.name == "compile" and own.seconds > figures.get("convert", own).seconds:
        parts.append("SLOWER THAN convert")
    return f"  {side.name:9}" + ", ".join(parts)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--suite", choices=SUITES, default="headline")
    add("--model", nargs="+", choices=[*NETWORKS, *OTHER_SPELLINGS], help="instead of a suite")
    add("--sides", nargs="+", choices=SIDES, default=SIDES, help="only these")
    add("--autocast", action="store_true", help="to bfloat16")
    add("--layout", choices=LAYOUTS, help="of all sides")
    add("--batch", type=positive, help="instead of each model's own")
    add("--rounds", type=positive, default=9, help="timed steps of each side")
    add("--no-memory", action="store_true", help="time alone")
    add("--peak-memory", action="store_true", help="also the resident size of a fresh process")
    add("--default-malloc", action="store_true", help="leave glibc's settings alone")
    add("--one-process", action="store_true", help="time all sides in one heap")
    add("--chart", type=output_path, help="draw the speeds here, as PNG or SVG")
    return parser.parse_args()


def main() -> None:
    options = parse_arguments()
    print(describe_machine())
    speeds = {}
    for spelling in options.model or SUITES[options.suite]:
        model = OTHER_SPELLINGS.get(spelling, spelling)
        batch = options.batch or NETWORKS[model].batch
        sides = [
            Side(
                model,
                name,
                options.layout or LAYOUTS[name in STOCK_SIDES],
                batch,
                options.autocast and name != "float32",
            )
            for name in SIDES
            if name in options.sides and (options.autocast or name != "float32")
        ]
        print(f"{model}, {batch} × {NETWORKS[model].side}²", flush=True)
        figures = measure(sides, options)
        for side in sides:
            line = describe(side, figures)
            if options.peak_memory:
                line += f", peak {measure_peak(side, options.default_malloc):.0f} MiB"
            print(line, flush=True)
        if speed := speed_of("compile", figures):
            speeds[model] = speed
    if options.chart:
        from chart import draw_steps  # matplotlib takes a second to import.

        draw_steps(speeds, describe_machine(), options.chart)
    if len(speeds) > 1:
        mean = statistics.geometric_mean(speeds.values())
        has_target = speeds.keys() == SUITES["others"].keys() and not options.autocast
        least = LEAST_MEAN_SPEED_OF_OTHERS if has_target else None
        print(f"compile, geometric mean: {mean:.2f}×" + aim(least, lambda target: mean >= target))


if __name__ == "__main__":
    main()
