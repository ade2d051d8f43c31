"""Draws plausible layers from a seed, times them beside stock PyTorch, and lists the slowest.

A table of real models holds the layers that somebody thought of. This finds the kinds that nobody
did. Each is timed briefly, and the slowest again at length, so that noise doesn't fill the list.
"""

import argparse
import math
import random
from functools import partial
from statistics import geometric_mean

import torch
from tqdm import tqdm

import tileconv
from layer_table import Layer, Sizes, write_layers
from selection import Case, add_selection, output_path, positive, selected_cases
from timing import describe_machine, median_times

# Stock time over ours that every layer should reach.
TARGET, FORWARD_TARGET = 0.95, 0.9
# Below the range, a call is mostly overhead. Above the limits, a run takes too long.
FLOP_RANGE, MAX_ELEMENTS = (2e5, 1.5e9), 3e6

BATCHES = (1, 1, 1, 2, 3, 4, 8, 16, 32, 64, 128, 256)
CHANNELS = (1, 2, 3, 4, 8, 10, 12, 16, 21, 24, 32, 32, 40, 48, 64, 64, 80, 96, 100, 128, 128, 144)
CHANNELS += (192, 256, 256, 320, 384, 512, 512, 600, 768, 1000, 1024, 2048)
# By rank.
LARGEST_SIZE = {1: 50_000, 2: 512, 3: 64}
KERNELS = {
    1: (1, 2, 3, 3, 3, 4, 5, 7, 9, 11, 15, 16, 31, 41, 64, 128, 251),
    2: (1, 1, 1, 2, 3, 3, 3, 3, 3, 4, 5, 5, 7, 7, 9, 11, 13, 16, 31),
    3: (1, 2, 3, 3, 3, 3, 4, 5, 7),
}


def draw_channels(rng: random.Random) -> tuple[str, int, int, int]:
    """The kind of grouping, the input and output channels, and the groups."""
    kind = rng.choices(["dense", "grouped", "depthwise"], [6, 2, 2])[0]
    if kind == "dense":
        c_in = rng.choice(CHANNELS)
        return kind, c_in, rng.choice([c_in, rng.choice(CHANNELS), rng.choice(CHANNELS)]), 1
    if kind == "depthwise":
        groups = rng.choice(CHANNELS[1:])
        return kind, groups, groups * rng.choice([1, 1, 1, 1, 2, 4]), groups
    groups, widths = rng.choice([2, 3, 4, 8, 16, 32, 64]), (2, 3, 4, 6, 8, 16, 24, 32, 48, 64, 128)
    width = rng.choice(widths)
    return kind, groups * width, groups * rng.choice([width, rng.choice(widths)]), groups


def draw_layer(rng: random.Random, rank: int, name: str) -> Layer:
    def sizes(first: int, other: int) -> Sizes:
        """Mostly alike along all axes, as in real models."""
        odd_axis = rng.randrange(rank) if rank > 1 and rng.random() < 0.2 else None
        return tuple(other if axis == odd_axis else first for axis in range(rank))

    def map_size() -> int:
        return round(LARGEST_SIZE[rank] ** rng.random())

    kind, c_in, c_out, groups = draw_channels(rng)
    transposed = rng.random() < 0.15
    size = rng.choice(KERNELS[rank])
    kernel = sizes(size, rng.choice([1, rng.choice(KERNELS[rank])]))
    strides = [2, 2, 2, 2, 3, 4, size, max(1, size // 2)] + [1] * (2 if transposed else 14)
    stride = sizes(rng.choice(strides), 1)
    dilated = max(stride) == 1 and rng.random() < 0.2
    dilation = sizes(rng.choice([2, 2, 3, 4, 6, 12]) if dilated else 1, 1)
    is_padded = rng.random() < 0.75
    padding = tuple(d * (k - 1) // 2 * is_padded for k, d in zip(kernel, dilation, strict=True))
    return Layer(
        suite=f"{kind}{rank}d{'-T' if transposed else ''}",
        name=name,
        batch=rng.choice(BATCHES),
        c_in=c_in,
        c_out=c_out,
        input=sizes(map_size(), map_size()),
        kernel=kernel,
        stride=stride,
        padding=padding,
        dilation=dilation,
        groups=groups,
        transposed=transposed,
    )


def is_usable(layer: Layer) -> bool:
    elements = (
        layer.batch * layer.c_in * math.prod(layer.input),
        layer.batch * layer.c_out * math.prod(layer.output),
        math.prod(layer.weight_shape),
    )
    least, most = FLOP_RANGE
    return min(layer.output) > 0 and max(elements) <= MAX_ELEMENTS and least <= layer.flop <= most


def draw_layers(seed: int, count: int) -> list[Layer]:
    """A larger count adds layers, and leaves the first ones as they were."""
    rng, layers = random.Random(seed), []
    for index in range(count):
        rank = rng.choice([1, 2, 2, 2, 3])
        while not is_usable(layer := draw_layer(rng, rank, f"seed{seed}/{index}")):
            pass
        layers.append(layer)
    return layers


def describe(layer: Layer) -> str:
    named = {"k": layer.kernel, "s": layer.stride, "p": layer.padding, "d": layer.dilation}
    axes = [key + "x".join(map(str, values)) for key, values in {"": layer.input, **named}.items()]
    return f"n{layer.batch} {layer.c_in}→{layer.c_out} g{layer.groups} {' '.join(axes)}"


def time_both(layer: Layer, layout: str, rounds: int, seconds: float) -> list[float]:
    """Our time and stock's."""
    tensors = layer.tensors(layout, torch.float32)
    calls = [partial(layer.run, library, tensors) for library in (tileconv, torch.nn.functional)]
    return median_times(calls, rounds, seconds)


def parse_options() -> tuple[argparse.Namespace, list[Case]]:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--seed", type=int, default=0)
    add("--count", type=positive, default=300, help="layers to draw")
    add_selection(parser, table=None)
    add("--forward", action="store_true", help="the forward pass alone, under no_grad")
    add("--threads", type=positive, default=torch.get_num_threads())
    add("--slowest", type=positive, default=20, help="how many rows to list")
    add("--csv", type=output_path, help="write the listed layers here, as a --table for layers.py")
    options = parser.parse_args()
    return options, selected_cases(parser, options, draw_layers(options.seed, options.count))


def main() -> None:
    options, cases = parse_options()
    torch.manual_seed(0)
    torch.set_num_threads(options.threads)
    print(describe_machine())
    with torch.set_grad_enabled(not options.forward):
        times = {case: time_both(*case, 2, 0.02) for case in tqdm(cases, leave=False, disable=None)}

        def ratio(case: Case) -> float:
            return times[case][1] / times[case][0]

        for case in sorted(cases, key=ratio)[: 2 * options.slowest]:
            times[case] = time_both(*case, 5, 0.2)

    slowest = sorted(cases, key=ratio)[: options.slowest]
    print(f"{'':40}  stock ms   ours ms   ratio")
    for layer, layout in slowest:
        ours, stock = times[layer, layout]
        print(
            f"{layer.suite:15}{layer.name:11}{layout:14}{stock * 1e3:10.3f}{ours * 1e3:10.3f}"
            f"{stock / ours:7.2f}×  {describe(layer)}"
        )
    target = FORWARD_TARGET if options.forward else TARGET
    print(
        f"\nStock time over ours: {geometric_mean(map(ratio, cases)):.2f}× in the geometric mean. "
        f"{sum(ratio(case) < target for case in cases)} of {len(cases)} rows are under {target:g}×."
    )
    if options.csv:
        write_layers(list(dict.fromkeys(layer for layer, _ in slowest)), options.csv)


if __name__ == "__main__":
    main()
