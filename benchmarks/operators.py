"""Times the pools and linear layers that `tileconv.compile` runs, beside torch's.

The rows are kinds of layer that networks have. Each time is a median, the sides taking turns. For a
pool, "GB/s" counts its input and output once for each pass.
"""

import argparse
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

import tileconv  # noqa: F401 (it defines the operators)
from layer_table import LAYOUTS
from processes import STEADY_HEAP, fresh_process
from selection import pattern, positive
from timing import describe_machine, median_times

OURS = torch.ops.tileconv
Function = Callable[..., Tensor]

# Rows, input features and output features.
LINEAR_LAYERS = {
    **{f"head {batch}": (batch, 2048, 1000) for batch in (1, 4, 16, 64, 256)},
    "small head": (16, 512, 10),
    "squeeze": (16, 480, 20),
    "excite": (16, 20, 480),
    "time embedding": (4, 256, 256),
    "wide time embedding": (2, 1280, 1280),
    **{
        f"convnext {width} {name}": (8 * side * side, *features)
        for width, side in [(96, 56), (192, 28), (384, 14), (768, 7)]
        for name, features in [("up", (width, 4 * width)), ("down", (4 * width, width))]
    },
    "transformer attention": (1024, 512, 512),
    "transformer up": (788, 768, 3072),
    "transformer down": (788, 3072, 768),
    "short sequence up": (64, 1024, 4096),
}


@dataclass(frozen=True)
class Row:
    name: str
    shapes: list[tuple[int, ...]]
    stock: Function
    ours: Function
    layout: str = "contiguous"


def max_pool(kernel: int, stride: int, pad: int) -> tuple[Function, Function]:
    window = [kernel] * 2, [stride] * 2, [pad] * 2, [1, 1], False
    return lambda x: F.max_pool2d(x, *window), lambda x: OURS._max_pool(x, *window)


def avg_pool(kernel: int, stride: int, pad: int) -> tuple[Function, Function]:
    window = [kernel] * 2, [stride] * 2, [pad] * 2, False, True, None
    return lambda x: F.avg_pool2d(x, *window), lambda x: OURS._avg_pool(x, *window)


def adaptive_pool(side: int) -> tuple[Function, Function]:
    size = [side] * 2
    return lambda x: F.adaptive_avg_pool2d(x, size), lambda x: OURS._adaptive_avg_pool(x, size)


def mean(*dims: int) -> tuple[Function, Function]:
    return lambda x: x.mean(dims, True), lambda x: OURS._mean(x, dims, True)


POOLS = {
    "max 3x3 stride 2": ((16, 64, 112, 112), *max_pool(3, 2, 1)),
    "max 2x2": ((16, 256, 56, 56), *max_pool(2, 2, 0)),
    "max 5x5 stride 1": ((8, 256, 20, 20), *max_pool(5, 1, 2)),
    "max 2x2 thin": ((64, 6, 28, 28), *max_pool(2, 2, 0)),
    "average 2x2": ((16, 128, 56, 56), *avg_pool(2, 2, 0)),
    "average 2x2 image": ((16, 3, 256, 256), *avg_pool(2, 2, 0)),
    "average 3x3 stride 1": ((16, 288, 35, 35), *avg_pool(3, 1, 1)),
    "adaptive 6x6": ((8, 512, 32, 32), *adaptive_pool(6)),
    "global large": ((16, 96, 56, 56), *adaptive_pool(1)),
    "global small": ((16, 1280, 7, 7), *adaptive_pool(1)),
    "mean of channels": ((16, 96, 56, 56), *mean(1)),
    "mean of filters": ((512, 512, 3, 3), *mean(1, 2, 3)),
}


def all_rows() -> Iterator[Row]:
    for name, (shape, stock, ours) in POOLS.items():
        yield from (Row(f"{name}, {layout}", [shape], stock, ours, layout) for layout in LAYOUTS)
    for name, (rows, inputs, outputs) in LINEAR_LAYERS.items():
        shapes = [(rows, inputs), (outputs, inputs), (outputs,)]
        yield Row(f"linear {name}", shapes, F.linear, OURS._linear)


def measure(row: Row, seconds: float) -> str:
    formats = {"contiguous": torch.contiguous_format, "channels_last": torch.channels_last}
    leaves = [
        torch.randn(shape).to(memory_format=formats[row.layout]).requires_grad_()
        for shape in row.shapes
    ]
    sides = row.stock, row.ours
    outputs = [side(*leaves) for side in sides]
    upstream = torch.randn_like(outputs[1])
    passes = {
        "forward": [lambda side=side: side(*leaves) for side in sides],
        "backward": [
            lambda output=output: torch.autograd.grad(output, leaves, upstream, retain_graph=True)
            for output in outputs
        ],
    }
    line = f"{row.name:37}"
    for name, calls in passes.items():
        stock, ours = median_times(calls, 5, seconds)
        line += f"  {name} {ours * 1e3:7.3f} ms {stock / ours:6.2f}×"
        if len(leaves) == 1:
            line += f" {(leaves[0].nbytes + upstream.nbytes) / ours / 1e9:6.1f} GB/s"
    return line


def measure_all(options: argparse.Namespace) -> None:
    torch.set_num_threads(options.threads or torch.get_num_threads())
    print(describe_machine())
    for row in all_rows():
        if re.search(options.filter, row.name):
            print(measure(row, options.seconds), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--filter", type=pattern, default="", help="only rows with this pattern")
    parser.add_argument("--threads", type=positive)
    parser.add_argument("--seconds", type=float, default=0.3, help="for each pass of a row")
    with fresh_process(STEADY_HEAP) as process:
        process.submit(measure_all, parser.parse_args()).result()


if __name__ == "__main__":
    main()
