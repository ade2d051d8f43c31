"""Runs commands as a user would, who can't import the checkout's package."""

import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[1]


def run(*command, cwd, fails=False, **variables):
    """Returns all that the command printed. With fails=None, it may end either way."""
    hidden = "PYTHONPATH", "TILECONV_TORCH_DIRS"
    environment = {name: value for name, value in os.environ.items() if name not in hidden}
    done = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env={**environment, **{name: str(value) for name, value in variables.items()}},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert fails in (None, done.returncode != 0), done.stdout
    return done.stdout
