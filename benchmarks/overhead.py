"""Times calls on tiny inputs, where all the cost is overhead, beside stock PyTorch's."""

from functools import partial

import torch

import tileconv
from layer_table import Layer
from timing import describe_machine, median_times


def tiny(channels: int, size: tuple[int, ...], kernel: int, groups: int = 1) -> Layer:
    name = f"{channels} channels on {'x'.join(map(str, size))}, kernel {kernel}, groups {groups}"
    settings = [(value,) * len(size) for value in (kernel, 1, kernel // 2, 1)]
    return Layer("tiny", name, 1, channels, channels, size, *settings, groups, False)


def main() -> None:
    print(describe_machine())
    layers = tiny(1, (4, 4), 3), tiny(4, (8, 8), 3), tiny(8, (4, 4), 1), tiny(8, (8, 8), 3, 8)
    for layer in (*layers, tiny(4, (16,), 3)):
        tensors = layer.tensors("contiguous", torch.float32)
        calls = [partial(layer.run, side, tensors) for side in (torch.nn.functional, tileconv)]
        line = f"{layer.name:40}"
        for passes, gradients in (("forward", False), ("with gradients", True)):
            with torch.set_grad_enabled(gradients):
                stock, ours = median_times(calls, rounds=100, seconds=0.3)
            line += f"  {passes}: stock {stock * 1e6:5.1f} µs, ours {ours * 1e6:5.1f} µs"
        print(line)


if __name__ == "__main__":
    main()
