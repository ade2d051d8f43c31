"""Times calls against each other on a noisy machine."""

import platform
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from tileconv import _C


def median_times(calls: Sequence[Callable[[], object]], rounds: int, seconds: float) -> list[float]:
    """The calls take turns, after one to warm up: `rounds` times, and on until `seconds` are up."""
    for call in calls:
        call()
    times: list[list[float]] = [[] for _ in calls]
    deadline = time.perf_counter() + seconds
    while len(times[0]) < rounds or time.perf_counter() < deadline:
        for call, own_times in zip(calls, times, strict=True):
            start = time.perf_counter()
            call()
            own_times.append(time.perf_counter() - start)
    return [statistics.median(own_times) for own_times in times]


def describe_machine() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(": ")[2] for line in lines if line.startswith("model name"))
    return (
        f"{next(names, platform.machine())}, {torch.get_num_threads()} threads, "
        f"tileconv on {_C.default_isa()}, torch {torch.__version__} "
        f"on {torch.backends.cpu.get_cpu_capability().lower()}"
    )


def aim(target: float | None, is_met: Callable[[float], bool]) -> str:
    return "" if target is None else f" (target {target:g}{'' if is_met(target) else ', MISSED'})"


def verdict(is_met: bool, target: str) -> str:
    return f"  target {target}{'' if is_met else '  MISSED'}"
