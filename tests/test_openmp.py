"""The kernels run on torch's own OpenMP runtime, whichever compiler built them."""

from launching import PYTHON, output_of

# In a process of its own, since other libraries bring runtimes too.
SCRIPT = """
import threadpoolctl, torch

def runtimes():
    pools = threadpoolctl.threadpool_info()
    return [pool["filepath"] for pool in pools if pool["user_api"] == "openmp"]

torch.set_num_threads(3)
torchs = runtimes()
import tileconv

input, weight = torch.randn(8, 16, 2048), torch.randn(16, 16, 3)
notes = tileconv._C.observe(lambda: tileconv.conv1d(input, weight)).notes
assert notes.get("second thread") == 2, notes
assert len(torchs) == 1 and runtimes() == torchs, (torchs, runtimes())
"""


def test_the_threads_work_and_come_from_no_second_runtime():
    output_of(*PYTHON, "-c", SCRIPT)
