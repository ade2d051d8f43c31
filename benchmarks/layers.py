"""Times layers of real models, forward and all gradients, beside stock PyTorch.

Both run through their public functions, so allocation and weight packing count. Each of our results
is checked against float64. The exit status is 1 if one is wrong.
"""

import argparse
import json
import sys
from collections import defaultdict
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from functools import partial
from statistics import geometric_mean

import torch
from tqdm import tqdm

import tileconv
from layer_table import ERROR_BOUNDS, TABLE, Layer
from selection import Case, add_selection, output_path, positive, selected_cases
from tileconv import _C
from timing import describe_machine, median_times, verdict

DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in ERROR_BOUNDS}
WHOLE, WEAKEST = "all", "weakest"
# Stock time over ours for the default table, in float32 and both layouts.
TARGETS = {
    "dense3x3": 2.5,
    "pointwise": 1.4,
    "strided": 1.3,
    "depthwise": 5.0,
    "grouped": 2.0,
    "transposed": 1.3,
    "conv1d": 3.0,
    "conv3d": 3.0,
    WHOLE: 2.25,
}
# Likewise in bfloat16, on these instruction sets.
UNITS = ("amx", "avx512_bf16")
TARGETS_ON_UNITS = {"pointwise": 1.2, "strided": 1.2, WHOLE: 2.0, WEAKEST: 0.9}


@dataclass
class Row:
    suite: str
    layer: str
    layout: str
    ours_ms: float
    baseline_ms: float
    ratio: float
    gflops: float
    error: float | None


def measure(layer: Layer, layout: str, options: argparse.Namespace) -> Row:
    tensors = layer.tensors(layout, DTYPES[options.dtype])
    through_enable = options.baseline == "functions"
    ours = partial(layer.run, torch.nn.functional if through_enable else tileconv, tensors)
    if options.baseline == "float32":
        baseline = partial(layer.run, tileconv, layer.tensors(layout, torch.float32))
    else:
        baseline = partial(layer.run, tileconv if through_enable else torch.nn.functional, tensors)
    with torch.set_grad_enabled(not options.forward):
        with tileconv.enable() if through_enable else nullcontext():
            our_time, other_time = median_times([ours, baseline], options.rounds, options.seconds)
            results = None if options.no_check else ours()
        error = None if results is None else layer.largest_error(results, tensors)
    flop = layer.flop * (1 if options.forward else 3)
    return Row(
        layer.suite,
        layer.name,
        layout,
        ours_ms=our_time * 1e3,
        baseline_ms=other_time * 1e3,
        ratio=other_time / our_time,
        gflops=flop / our_time / 1e9,
        error=error,
    )


def suite_means(rows: list[Row]) -> dict[str, float]:
    ratios = defaultdict(list)
    for row in rows:
        ratios[row.suite].append(row.ratio)
    ratios[WHOLE] = [row.ratio for row in rows]
    return {suite: geometric_mean(values) for suite, values in ratios.items()}


def parse_options() -> tuple[argparse.Namespace, list[Case]]:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add_selection(parser)
    add("--dtype", choices=DTYPES, default="float32")
    add("--batch", type=positive, help="instead of each layer's own")
    add("--forward", action="store_true", help="the forward pass alone, under no_grad")
    add(
        "--baseline",
        choices=["stock", "float32", "functions"],
        default="stock",
        help="float32 is tileconv's; so is functions, and ours is then torch's under enable()",
    )
    add("--threads", type=positive, default=torch.get_num_threads())
    add("--rounds", type=positive, default=5, help="for each row, at least")
    add("--seconds", type=float, default=0.4, help="for each row, at least")
    add("--no-check", action="store_true", help="skip float64, which takes most of the time")
    add("--json", type=output_path, help="write the results here")
    add("--chart", type=output_path, help="draw the ratios here, as PNG or SVG")
    options = parser.parse_args()
    return options, [
        (replace(layer, batch=options.batch or layer.batch), layout)
        for layer, layout in selected_cases(parser, options)
    ]


def targets_for(options: argparse.Namespace) -> dict[str, float]:
    changed = options.filter or options.layout or options.batch or options.forward
    if changed or (options.table, options.baseline) != (TABLE, "stock"):
        return {}
    if options.dtype == "bfloat16" and _C.default_isa() in UNITS:
        return TARGETS_ON_UNITS
    return TARGETS if options.dtype == "float32" else {}


def main() -> None:
    options, cases = parse_options()
    torch.manual_seed(0)
    torch.set_num_threads(options.threads)
    machine = describe_machine()
    limit = _C.measure_fma_limit(options.threads) / (2 if options.dtype == "float64" else 1)
    print(f"{machine}\n{options.dtype}, FMA limit {limit:.0f} GFLOP/s")
    print(f"{'':56}{options.baseline + ' ms':>12}   ours ms   ratio  GFLOP/s  of limit    error")
    rows = []
    for layer, layout in tqdm(cases, leave=False, disable=None):
        rows.append(row := measure(layer, layout, options))
        tqdm.write(
            f"{row.suite:11}{row.layer:33}{layout:14}{row.baseline_ms:10.2f}{row.ours_ms:10.2f}"
            f"{row.ratio:7.2f}×{row.gflops:9.0f}{row.gflops / limit:10.0%}"
            + ("" if row.error is None else f"{row.error:9.0e}")
        )

    means, targets = suite_means(rows), targets_for(options)
    print(f"\nGeometric means of {options.baseline} time over ours")

    def judged(name: str, ratio: float) -> str:
        target = targets.get(name)
        return f"{ratio:6.2f}×" + (verdict(ratio >= target, f"{target:g}×") if target else "")

    for suite, mean in means.items():
        print(f"  {suite:11}{judged(suite, mean)}")
    weakest = min(rows, key=lambda row: row.ratio)
    print(
        f"Weakest row: {weakest.layer}, {weakest.layout}, {judged(WEAKEST, weakest.ratio).lstrip()}"
    )

    if options.json:
        settings = {name: str(value) for name, value in vars(options).items()}
        results = {"machine": machine, "options": settings, "fma_limit_gflops": limit}
        results |= {"means": means, "rows": [asdict(row) for row in rows]}
        options.json.write_text(json.dumps(results, indent=1) + "\n")
    if options.chart:
        from chart import draw_ratios  # matplotlib takes a second to import.

        points = [(row.suite, row.layout, row.ratio) for row in rows]
        draw_ratios(points, means, f"{options.baseline} time over ours", machine, options.chart)
    bound = ERROR_BOUNDS[DTYPES[options.dtype]]
    if wrong := [row.layer for row in rows if row.error is not None and not row.error <= bound]:
        sys.exit(f"The error exceeds {bound:g} in: {', '.join(wrong)}")


if __name__ == "__main__":
    main()
