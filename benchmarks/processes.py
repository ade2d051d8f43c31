"""Processes for the sides of a benchmark that must not share a heap, or can't share torch."""

import multiprocessing
import os
import sys
import time
from collections.abc import Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

# glibc keeps what is freed, in huge pages, so that page faults favour nobody.
STEADY_HEAP = {
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1:glibc.malloc.mmap_max=0:"
    f"glibc.malloc.trim_threshold={2**34}"
}


def fresh_process(
    environment: Mapping[str, str] | None = None, imports_from: Path | None = None
) -> ProcessPoolExecutor:
    process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    paths = [str(imports_from), *sys.path] if imports_from else sys.path
    with mock.patch.dict(os.environ, environment or {}), mock.patch.object(sys, "path", paths):
        process.submit(os.getpid)  # The first call starts it, with what is set at that moment.
    return process


def wait_until_idle() -> None:
    """OpenMP's threads spin for a while after their work, and would slow the side that is next."""
    nap, most_naps = 0.002, 100
    for _ in range(most_naps):
        before = time.process_time()
        time.sleep(nap)
        if time.process_time() - before < nap / 4:
            return
    raise RuntimeError("threads go on spinning: unset OMP_WAIT_POLICY and GOMP_SPINCOUNT")
