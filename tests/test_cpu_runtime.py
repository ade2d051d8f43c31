"""What the CPU passes leave to their process: threads after a fork, scratch and memory mappings.

Each test has a fresh process, since what ran before would change the answer.
"""

import sys

import pytest

from launching import PYTHON, output_of

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks, and reads /proc")

FORKS = """
import os, signal, threading, traceback
from concurrent.futures import ThreadPoolExecutor
import torch, tileconv

THREADS = 3
torch.set_num_threads(1)
input, weight = torch.randn(8, 16, 2048), torch.randn(16, 16, 3)
expected = tileconv.conv1d(input, weight).numpy()
torch.set_num_threads(THREADS)

def use_all_threads():
    outputs = []
    seen = tileconv._C.observe(lambda: outputs.append(tileconv.conv1d(input, weight)))
    assert seen.notes.get("second thread") == THREADS - 1, seen.notes
    assert (outputs[0].numpy() == expected).all()

def in_child(*steps):
    if (child := os.fork()) == 0:
        signal.alarm(30)  # Ends a child that hangs.
        try:
            for step in steps:
                step()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0

def on_another_thread(*steps):
    with ThreadPoolExecutor(1) as pool:
        for step in steps:
            pool.submit(step).result()

def fork():
    in_child(use_all_threads)

def fork_while_another_thread_works():
    stop = threading.Event()
    def work():
        while not stop.is_set():
            tileconv.conv1d(input, weight)
    with ThreadPoolExecutor(1) as pool:
        working = pool.submit(work)
        try:
            for _ in range(5):
                fork()
        finally:
            stop.set()
    working.result()

fork()
print("before any team")
in_child(lambda: torch.ones(2**20).sin(), fork)
print("after a team of torch's")
use_all_threads()
fork()
use_all_threads()
print("after a team of ours, and the parent goes on")
on_another_thread(fork, use_all_threads, fork, use_all_threads)
use_all_threads()
print("from another thread")
in_child(fork, use_all_threads, fork, use_all_threads, lambda: on_another_thread(use_all_threads))
print("grandchildren")
fork_while_another_thread_works()
print("while another thread works")
"""


def test_a_forked_child_uses_all_its_threads():
    assert output_of(*PYTHON, "-c", FORKS).endswith("while another thread works\n")


KEPT_SCRATCH = """
import torch, tileconv

def held_megabytes():
    return tileconv._C.held_scratch_bytes() / 2**20

# So long a kernel makes each thread's tiles large.
input, weight = torch.ones(16, 1, 600_000), torch.ones(1, 1, 599_990)
print(tileconv._C.plan("forward", input, weight).thread_bytes / 2**20)
torch.set_num_threads(64)
tileconv._C.observe(lambda: tileconv.conv1d(input, weight), simulates=True)
print(held_megabytes())
for _ in range(2):  # On few cores, a thread may find that others took all tasks.
    tileconv.conv1d(input, weight)
print(held_megabytes())
"""


def test_a_large_team_keeps_little_scratch():
    used, kept_by_one, kept_by_all = map(float, output_of(*PYTHON, "-c", KEPT_SCRATCH).split())
    assert used > 2 * 128 / 64
    assert 0 < kept_by_one <= 128 / 64
    assert kept_by_one < kept_by_all <= 128


KEPT_RESULTS = """
import torch, tileconv

def mappings():
    with open("/proc/self/maps") as lines:
        return len(list(lines))

input, weight = torch.ones(1, 1, 2**16), torch.ones(16, 1, 1)
tileconv.conv1d(input, weight[:1])
for _ in range(2):
    before = mappings()
    results = [tileconv.conv1d(input, weight) for _ in range(200)]
    print(results[0].nbytes, mappings() - before)
    del results
"""


def test_kept_results_add_few_memory_mappings():
    """At first glibc maps each result, and touches it before we can advise: Linux can't join those.

    Once it has freed one, it takes them from its heap, where our advice must join up.
    tests/cpp/cpu_parts.cpp has the bound for thousands that alternate with other memory.
    """
    size, mapped, _, in_heap = map(int, output_of(*PYTHON, "-c", KEPT_RESULTS).split())
    assert size == 4 * 2**20
    assert mapped <= 200 + 10
    assert in_heap <= 10
