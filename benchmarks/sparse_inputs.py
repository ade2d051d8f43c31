"""Times layers on inputs with zeros, as a ReLU leaves them, beside the same layers without.

The layers are those of random_layers.py that would skip zeros, in channels_last. A step is the
forward pass and all gradients. Skipping should never make one slower.
"""

import argparse
import itertools
from functools import partial
from statistics import geometric_mean

import torch
from tqdm import tqdm

import tileconv
from layer_table import Layer
from random_layers import describe, draw_layers
from selection import positive
from timing import describe_machine, median_times

ZERO_SHARES = 0.25, 0.5, 0.75
LISTED = 8


def may_skip(layer: Layer) -> bool:
    if len(layer.input) == 1 or layer.transposed:
        return False
    input, weight, *_ = layer.tensors("channels_last", torch.float32)
    settings = layer.stride, layer.padding, layer.dilation, layer.groups
    return "skips" in tileconv.explain(input, weight, *settings)


def speeds_of(layer: Layer) -> list[float]:
    """The time without zeros, over that with each share of them."""
    input, *others = layer.tensors("channels_last", torch.float32)
    calls = []
    for share in 0, *ZERO_SHARES:
        thinned = input.detach() * (torch.rand_like(input) >= share)
        calls.append(partial(layer.run, tileconv, [thinned.requires_grad_(), *others]))
    dense, *sparse = median_times(calls, 7, 0.2)
    return [dense / seconds for seconds in sparse]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=positive, default=60, help="layers to time")
    options = parser.parse_args()
    torch.manual_seed(0)
    print(describe_machine())
    drawn = draw_layers(options.seed, 60 * options.count)
    layers = list(itertools.islice(filter(may_skip, drawn), options.count))
    if not layers:
        parser.exit(1, "No layer skips zeros with this instruction set.\n")
    speeds = {layer: speeds_of(layer) for layer in tqdm(layers, leave=False, disable=None)}

    def row(values: list[float]) -> str:
        return "".join(f"{value:7.2f}×" for value in values)

    print("".join(f"{share:8.0%}" for share in ZERO_SHARES), " zeros")
    for layer in sorted(layers, key=lambda layer: min(speeds[layer]))[:LISTED]:
        print(row(speeds[layer]), "", describe(layer))
    means = [geometric_mean(column) for column in zip(*speeds.values(), strict=True)]
    print(row(means), f" the geometric mean of {len(layers)} layers")


if __name__ == "__main__":
    main()
