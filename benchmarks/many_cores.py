"""Simulates how the layers would run on many cores, and measures the scratch that threads keep.

A pass is cut for T threads, which take turns on one core. Each task is timed, with its thread's
preparation, and the queue of tasks is then played with those times. Work is the time of everything,
and efficiency is one thread's time over T times the length of that schedule. What a pass does
outside its tasks counts as serial. Left out are Python, autograd and the allocation of results,
the bandwidth of memory and between caches, and waking the threads.
"""

import argparse
from statistics import geometric_mean

import torch
from torch import Tensor
from tqdm import tqdm

import tileconv
from layer_table import FAMILIES, Layer, read_layers
from processes import STEADY_HEAP, fresh_process
from selection import Case, add_selection, positive, selected_cases
from tileconv import _C
from timing import describe_machine, verdict

WORK_THREADS, MEAN_WORK, WORST_WORK = 64, 1.25, 1.6
EFFICIENCY_THREADS, EFFICIENCY = 32, 0.7
KEPT_MEGABYTES = 128


def simulate(layer: Layer, tensors: list[Tensor], threads: int) -> list[list[float]]:
    """For the forward and the backward pass: the seconds of all work, and of its schedule."""
    *leaves, upstream = tensors
    torch.set_num_threads(threads)
    outputs: list[Tensor] = []
    forward = _C.observe(lambda: outputs.append(layer.forward(tileconv, leaves)), simulates=True)
    backward = _C.observe(lambda: torch.autograd.grad(outputs, leaves, upstream), simulates=True)
    return [
        [seen.serial_seconds + seen.task_seconds, seen.serial_seconds + seen.schedule_seconds]
        for seen in (forward, backward)
    ]


def measure(case: Case, rounds: int) -> tuple[float, float, float, str]:
    """One thread's seconds, the growth of the work, the efficiency, and the families that ran."""
    layer, layout = case
    torch.set_num_threads(1)
    tensors = layer.tensors(layout, torch.float32)
    notes = _C.observe(lambda: layer.run(tileconv, tensors)).notes
    families = [name for name in FAMILIES if any(note.startswith(name) for note in notes)]
    # A larger team keeps less scratch for each thread, so the first run of a turn grows it again.
    counts = 1, 1, EFFICIENCY_THREADS, WORK_THREADS
    turns = [[simulate(layer, tensors, threads) for threads in counts] for _ in range(rounds)]
    # Each pass's least time, since an interrupt in any one task lengthens the whole schedule.
    _, (alone, _), (_, schedule), (work, _) = torch.tensor(turns).amin(0).sum(1).tolist()
    return alone, work / alone, alone / EFFICIENCY_THREADS / schedule, "+".join(families)


def kept_megabytes() -> float:
    """After ResNet-50's convolutions and their gradients in both layouts, on real threads."""
    for layer in read_layers():
        for layout in layer.layouts if layer.name.startswith("resnet50/") else ():
            torch.set_num_threads(1)
            tensors = layer.tensors(layout, torch.float32)
            torch.set_num_threads(WORK_THREADS)
            layer.run(tileconv, tensors)
    return _C.held_scratch_bytes() / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_selection(parser, wanted="/(resnet50|vgg16)/")
    parser.add_argument("--rounds", type=positive, default=15, help="for each row")
    parser.add_argument("--no-memory", action="store_true", help="the simulation alone")
    options = parser.parse_args()
    cases = selected_cases(parser, options)

    print(describe_machine())
    print(f"{'':44}ms on 1  work on {WORK_THREADS}  efficiency on {EFFICIENCY_THREADS}")
    works, efficiencies = [], []
    with fresh_process(STEADY_HEAP) as process:
        for layer, layout in tqdm(cases, leave=False, disable=None):
            job = process.submit(measure, (layer, layout), options.rounds)
            seconds, work, efficiency, families = job.result()
            works.append(work)
            efficiencies.append(efficiency)
            name = f"{layer.name:30}{layout:14}"
            tqdm.write(f"{name}{seconds * 1e3:7.1f}{work:11.2f}×{efficiency:18.0%}  {families}")

    print("\nSimulated")
    for name, work, most in [
        ("geometric mean", geometric_mean(works), MEAN_WORK),
        ("worst", max(works), WORST_WORK),
    ]:
        print(f"  work, {name}: {work:.2f}×{verdict(work <= most, f'at most {most:g}×')}")
    for name, value in [
        ("geometric mean", geometric_mean(efficiencies)),
        ("worst", min(efficiencies)),
    ]:
        print(
            f"  efficiency, {name}: {value:.0%}{verdict(value >= EFFICIENCY, f'{EFFICIENCY:.0%}')}"
        )
    if not options.no_memory:
        with fresh_process({"OMP_WAIT_POLICY": "passive"}) as process:
            kept = process.submit(kept_megabytes).result()
        judged = verdict(kept <= KEPT_MEGABYTES, f"at most {KEPT_MEGABYTES}")
        print(f"Scratch kept on {WORK_THREADS} real threads: {kept:.0f} MiB{judged}")


if __name__ == "__main__":
    main()
