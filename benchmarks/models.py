"""Times a whole training step of transformers' image models after `convert`, beside stock PyTorch.

The models have random weights, so nothing is downloaded. The two sides take turns, each in a
process of its own. In one process they would share a heap, and stock's tensors would land in the
huge pages that ours asked for.

Peak memory is the largest resident size of a fresh process that takes two steps. glibc is told to
give freed tensors back at once: otherwise the holes in its heap add up to a fifth to either side,
and differ from run to run.
"""

import argparse
import functools
from collections.abc import Callable
from pathlib import Path

import torch
import transformers

import tileconv
from layer_table import LAYOUTS
from processes import fresh_process
from timing import describe_machine, median_times

CLASSES = 1000
TARGETS = {"resnet18": 1.6, "resnet50": 1.3, "mobilenetv2": 1.25}
Side = tuple[str, str, int, bool]  # The arguments of make_step.


def make_model(name: str) -> torch.nn.Module:
    if name == "mobilenetv2":
        config = transformers.MobileNetV2Config(num_labels=CLASSES)
        return transformers.MobileNetV2ForImageClassification(config)
    basic = {"layer_type": "basic", "depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512]}
    config = transformers.ResNetConfig(num_labels=CLASSES, **(basic if name == "resnet18" else {}))
    return transformers.ResNetForImageClassification(config)


@functools.cache
def make_step(name: str, layout: str, batch: int, converted: bool) -> Callable[[], None]:
    torch.manual_seed(0)
    memory_format = torch.contiguous_format if layout == "contiguous" else torch.channels_last
    model = make_model(name).to(memory_format=memory_format).train()
    if converted:
        tileconv.convert(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
    images = torch.randn(batch, 3, 224, 224).to(memory_format=memory_format)
    labels = torch.randint(CLASSES, (batch,))

    def step() -> None:
        optimizer.zero_grad()
        model(pixel_values=images, labels=labels).loss.backward()
        optimizer.step()

    return step


def take_step(side: Side) -> None:
    make_step(*side)()


def peak_megabytes(side: Side) -> float:
    for _ in range(2):
        take_step(side)
    # Not getrusage, whose peak a child inherits from its parent.
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def step_times(stock: Side, ours: Side, rounds: int, one_process: bool) -> list[float]:
    with fresh_process() as first, fresh_process() as second:
        steps = [
            lambda: first.submit(take_step, stock).result(),
            lambda: (first if one_process else second).submit(take_step, ours).result(),
        ]
        return median_times(steps, rounds, 0)


def measure_peak(side: Side, default_malloc: bool) -> float:
    settings = {} if default_malloc else {"MALLOC_MMAP_THRESHOLD_": str(128 * 1024)}
    with fresh_process(settings) as process:
        return process.submit(peak_megabytes, side).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=TARGETS, help="only this one")
    parser.add_argument("--layout", choices=LAYOUTS, help="only this one")
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=15, help="page faults make steps vary")
    parser.add_argument("--no-memory", action="store_true", help="time alone")
    parser.add_argument("--default-malloc", action="store_true", help="count those holes too")
    parser.add_argument("--one-process", action="store_true", help="time both sides in one heap")
    options = parser.parse_args()
    print(describe_machine())
    for name in [options.model] if options.model else TARGETS:
        for layout in [options.layout] if options.layout else LAYOUTS:
            both = [(name, layout, options.batch, converted) for converted in (False, True)]
            stock, ours = step_times(both[0], both[1], options.rounds, options.one_process)
            line = f"{name:12}{layout:14} stock {stock * 1e3:5.0f} ms, ours {ours * 1e3:5.0f} ms: "
            line += f"{stock / ours:.2f}× (target {TARGETS[name]:g}×)"
            if not options.no_memory:
                peaks = [measure_peak(side, options.default_malloc) for side in both]
                line += f"; peak memory: stock {peaks[0]:.0f} MiB, ours {peaks[1]:.0f} MiB"
            print(line, flush=True)


if __name__ == "__main__":
    main()
