"""Times the layer table on a GPU at 8× its batch, forward and all gradients, beside stock PyTorch.

Both sides are timed as replays of a CUDA graph, since Python would take longer than many rows do.
Stock runs with cudnn.benchmark and the same TF32 setting. Each result of our own kernels is checked
against float64. The exit status is 1 if one is wrong, or if a row fails.
"""

import argparse
import csv
import os
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass, fields, replace
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median
from types import ModuleType
from typing import TextIO

import torch
from torch import Tensor

import tileconv
from layer_table import ERROR_BOUNDS, Layer, read_layers
from processes import fresh_process
from selection import output_path

DEVICE = "cuda"
DTYPES = ["float32", "bfloat16"]
BATCH_FACTOR = 8
TF32_ERROR_BOUND = 2e-3
# Stock time over ours on an H100: the geometric means under "tiled", and each row under "auto".
TARGETS = {"depthwise": 2.0, "grouped": 1.2, "dense": 0.6}
AUTO_TARGET = 0.95
# The table's models whose convolutions have no bias.
WITHOUT_BIAS = re.compile(
    "resne|mobilenet|efficientnet|regnet|deeplab|replknet|dcgan|wav2vec2|r2plus1d|x3d"
)
MOST_WRONG_RULES = 6


@dataclass
class Row:
    kind: str
    name: str
    stock_ms: float
    tiled: float  # Stock time over ours.
    auto: float
    handed_over: bool
    error: float


def kind_of(layer: Layer) -> str:
    if layer.groups == 1:
        return "dense"
    return "depthwise" if layer.groups == layer.c_in else "grouped"


def captured(call: Callable[[], object], repeats: int) -> torch.cuda.CUDAGraph:
    call()  # cuDNN chooses its kernels, and "auto" checks ours.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(repeats):
            call()
    return graph


def median_gpu_ms(calls: Sequence[Callable[[], object]], rounds: int) -> list[float]:
    """The calls take turns. Each is queued several times in a row, as layers are in a model."""
    repeats = 5
    graphs = [captured(call, repeats) for call in calls]
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(rounds):
        for graph, own_times in zip(graphs, times, strict=True):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            own_times.append(start.elapsed_time(end) / repeats)
    return [median(own_times) for own_times in times]


def measure(layer: Layer, layout: str, dtype: torch.dtype, options: argparse.Namespace) -> Row:
    torch.manual_seed(0)
    tensors = layer.tensors(layout, dtype, DEVICE)
    if WITHOUT_BIAS.match(layer.name):
        del tensors[2]

    def step(library: ModuleType) -> list[Tensor]:
        # New leaves, since autograd ties a leaf to the stream of its first use.
        leaves = [leaf.detach().requires_grad_() for leaf in tensors[:-1]]
        return layer.run(library, [*leaves, tensors[-1]])

    def ours(algorithm: str) -> list[Tensor]:
        with tileconv.algorithm(algorithm):
            return step(tileconv)

    stock = partial(step, torch.nn.functional)
    cudnn = partial(torch.backends.cudnn.flags, enabled=True, allow_tf32=not options.no_tf32)
    with cudnn(benchmark=True):
        calls = [stock, partial(ours, "tiled"), partial(ours, "auto")]
        stock_ms, tiled_ms, auto_ms = median_gpu_ms(calls, options.rounds)
    with cudnn(benchmark=False):
        error = layer.largest_error(ours("tiled"), tensors)
    geometry = layer.stride, layer.padding, layer.dilation, layer.groups, layer.transposed
    return Row(
        kind_of(layer),
        f"{layer.name}, {layout}",
        stock_ms,
        tiled=stock_ms / tiled_ms,
        auto=stock_ms / auto_ms,
        handed_over="handed over" in tileconv.explain(*tensors[:2], *geometry),
        error=error,
    )


def summary(rows: list[Row]) -> list[str]:
    def against(ratio: float, target: float) -> str:
        return f"{ratio:.2f}× (target {target:g}×){'' if ratio >= target else '  MISSED'}"

    lines = []
    for kind, target in TARGETS.items():
        if ratios := [row.tiled for row in rows if row.kind == kind]:
            lines.append(f"{kind}, geometric mean: {against(geometric_mean(ratios), target)}")
    weakest = min(rows, key=lambda row: row.auto)
    lines.append(f"weakest under auto, {weakest.name}: {against(weakest.auto, AUTO_TARGET)}")
    # What the rules in csrc/aten/gpu_default.cpp get wrong, by more than a timing's noise.
    wrong = []
    for row in sorted(rows, key=lambda row: (row.handed_over, min(row.tiled, 1 / row.tiled))):
        if row.handed_over and row.tiled > 1 / AUTO_TARGET:
            wrong.append(f"handed over, but ours is faster: {row.name}, {row.tiled:.2f}×")
        if not row.handed_over and row.tiled < AUTO_TARGET:
            wrong.append(f"kept, but ours is slower: {row.name}, {row.tiled:.2f}×")
    if len(wrong) > MOST_WRONG_RULES:
        wrong[MOST_WRONG_RULES:] = [f"and {len(wrong) - MOST_WRONG_RULES} more such rows"]
    return lines + wrong


def run_table(
    layers: list[Layer], dtype: torch.dtype, options: argparse.Namespace, table: TextIO
) -> tuple[list[str], list[str]]:
    """Prints the table in one dtype. Returns its summary, and what went wrong."""
    tf32 = dtype == torch.float32 and not options.no_tf32
    title = f"{dtype}{' with TF32' if tf32 else ''}: stock time over ours"
    bound = TF32_ERROR_BOUND if tf32 else ERROR_BOUNDS[dtype]
    print(f"\n{title}\n{'':58}  stock ms   tiled    auto    error")
    rows, faults = [], []
    process = fresh_process()
    cases = [(layer, layout) for layer in layers for layout in layer.layouts]
    for layer, layout in cases:
        job = process.submit(measure, layer, layout, dtype, options)
        if failure := job.exception():
            # After an illegal address, no call of that process would work.
            faults.append(f"{layer.name}, {layout}, {dtype} failed: {failure!r:.100}")
            print(faults[-1])
            process.shutdown()
            process = fresh_process()
            continue
        rows.append(row := job.result())
        print(
            f"{row.kind:10}{row.name:48}{row.stock_ms:10.3f}{row.tiled:7.2f}×{row.auto:7.2f}×"
            f"{row.error:9.0e}{'  auto hands over' if row.handed_over else ''}"
        )
        csv.writer(table).writerow([dtype, *astuple(row)])
        if not row.error <= bound:
            faults.append(f"the error exceeds its bound in {row.name}, {dtype}")
    process.shutdown()
    return [title, *(summary(rows) if rows else [])], faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--filter", default="", help="a regular expression, sought in suite/model/layer")
    add("--dtype", choices=[*DTYPES, "float16"], help="only this one")
    add("--no-tf32", action="store_true", help="for both sides; torch allows it by default")
    add("--rounds", type=int, choices=range(1, 101), default=5, metavar="1..100")
    add("--csv", type=output_path, default=os.devnull, help="also write the rows here")
    options = parser.parse_args()
    try:
        wanted = re.compile(options.filter)
    except re.error as error:
        parser.error(f"--filter {options.filter!r}: {error}")
    layers = [
        replace(layer, batch=layer.batch * BATCH_FACTOR)
        for layer in read_layers()
        if wanted.search(f"{layer.suite}/{layer.name}")
    ]
    if not layers:
        parser.error(f"no layer matches --filter {options.filter!r}")
    if not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} sees no GPU.")

    cudnn = torch.backends.cudnn.version()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, cuDNN {cudnn}")
    summaries, faults = [], []
    # Line by line, so that a run that is stopped leaves its rows.
    with Path(options.csv).open("w", buffering=1, newline="") as table:
        csv.writer(table).writerow(["dtype", *(column.name for column in fields(Row))])
        for name in [options.dtype] if options.dtype else DTYPES:
            lines, wrong = run_table(layers, getattr(torch, name), options, table)
            summaries += lines
            faults += wrong
    print("", *summaries, sep="\n", flush=True)
    sys.exit("\n".join([f"{len(faults)} rows went wrong, first:", *faults[:5]]) if faults else 0)


if __name__ == "__main__":
    main()
