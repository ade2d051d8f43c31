"""Times calls on tiny inputs, where all the cost is overhead, beside stock PyTorch's."""

from functools import partial
from statistics import median

import torch

import tileconv
from layer_table import Layer
from timing import describe_machine, median_times


def tiny(channels: int, size: tuple[int, ...], kernel: int, groups: int = 1) -> Layer:
    name = f"{channels} channels on {'x'.join(map(str, size))}, kernel {kernel}, groups {groups}"
    settings = [(value,) * len(size) for value in (kernel, 1, kernel // 2, 1)]
    return Layer("tiny", name, 1, channels, channels, size, *settings, groups, False)


def microseconds(layer: Layer) -> list[float]:
    """Of torch's function, of ours, and of torch's under `enable`."""
    tensors = layer.tensors("contiguous", torch.float32)
    stock, ours = (partial(layer.run, side, tensors) for side in (torch.nn.functional, tileconv))
    timed = partial(median_times, rounds=20, seconds=0.005)
    turns = []
    for _ in range(40):  # Switching costs more than a call, so the sides take turns in blocks.
        times = timed([stock]) + timed([ours])
        with tileconv.enable():
            turns.append(times + timed([stock]))
    return [median(side) * 1e6 for side in zip(*turns, strict=True)]


def main() -> None:
    print(describe_machine())
    print(
        f"{'µs':40}{'forward':>24}{'with gradients':>24}\n{'':40}" + "   stock    ours  enable" * 2
    )
    layers = tiny(1, (4, 4), 3), tiny(4, (8, 8), 3), tiny(8, (4, 4), 1), tiny(8, (8, 8), 3, 8)
    for layer in (*layers, tiny(4, (16,), 3)):
        line = f"{layer.name:40}"
        for gradients in False, True:
            with torch.set_grad_enabled(gradients):
                line += "".join(f"{time:8.1f}" for time in microseconds(layer))
        print(line)


if __name__ == "__main__":
    main()
