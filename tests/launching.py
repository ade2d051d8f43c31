"""Runs scripts in processes of their own."""

import os
import subprocess
import sys
from pathlib import Path

import tileconv

IMPORT_PATHS = [Path(tileconv.__file__).parents[1], Path(__file__).parent]
ENVIRONMENT = os.environ | {
    "PYTHONPATH": os.pathsep.join(map(str, IMPORT_PATHS)),
    "HF_HUB_OFFLINE": "1",
    "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
}
PYTHON = [sys.executable]
TWO_RANKS = [
    *PYTHON,
    *["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"],
    *["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"],
]


def output_of(*command):
    done = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done.stdout
