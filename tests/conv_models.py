"""A small model on stock and on tileconv, and proof of whose operator ran."""

import copy
import os
import re
import subprocess
import sys
import textwrap
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import nn

import tileconv

FORWARD, BACKWARD = "tileconv::convolution", "tileconv::convolution_backward"
ENABLED_FORWARD, ENABLED_BACKWARD = "tileconv::enabled_forward", "tileconv::enabled_backward"
MODULE_NAMES = tileconv.nn.__all__


def small_network():
    """Every kind of layer that takes its own road, between smooth activations."""
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, stride=2, padding=1),
        nn.Tanh(),
        nn.Conv2d(8, 8, 3, padding="same", groups=8, bias=False),
        nn.Conv2d(8, 6, 3, padding=1, padding_mode="replicate"),
        nn.Tanh(),
        nn.ConvTranspose2d(6, 2, 4, stride=2, padding=1),
    )


def twins(model=None, device=None):
    """The model, and a converted copy. For a test that takes a device, that never hands over."""
    stock = (small_network() if model is None else model).to(device)
    return stock, tileconv.convert(copy.deepcopy(stock), "auto" if device is None else "tiled")


def images(batch=2, height=10, width=12, device="cpu"):
    return torch.randn(batch, 3, height, width).to(device)


def step(model, input, parameters=None):
    """The output, and the gradients of the input and of each parameter."""
    input = input.detach().requires_grad_()
    output = model(input)
    leaves = [input, *(model.parameters() if parameters is None else parameters)]
    return [output, *torch.autograd.grad(output.square().sum(), leaves)]


def assert_close(ours, stock, tolerance=1e-4):
    torch.testing.assert_close(ours, stock, rtol=tolerance, atol=tolerance)


@contextmanager
def running_only_ours(*operators):
    """Fails unless the block runs these operators (by default both), and none of torch's."""
    with torch.autograd.profiler.profile() as profile:
        yield
    names = {event.name() for event in profile.kineto_results.events()}
    assert names >= set(operators or [FORWARD, BACKWARD])
    assert not [name for name in names if name.startswith("aten::") and "convolution" in name]


def stock_kernels(profile):
    """The calls of torch's convolutions, by any of their names, that did not end in our kernels."""

    def ends_in_ours(event):
        return event.name.startswith("tileconv::") or any(map(ends_in_ours, event.cpu_children))

    convolution = re.compile(r"\w+::\w*conv(?!ert)")
    events = profile.function_events
    return [e.name for e in events if convolution.match(e.name) and not ends_in_ours(e)]


@contextmanager
def running_no_stock_kernel(*passes):
    """Fails unless `enable` takes over these passes (by default both), and torch runs none."""
    with torch.autograd.profiler.profile() as profile:
        yield
    names = {event.name for event in profile.function_events}
    assert names >= set(passes or [ENABLED_FORWARD, ENABLED_BACKWARD])
    assert stock_kernels(profile) == []


def assert_same_step_when_enabled(model, input, stock=None, tolerance=1e-4):
    with tileconv.enable(), running_no_stock_kernel():
        results = step(model, input)
    assert_close(results, step(model if stock is None else stock, input), tolerance)


def assert_same_step(ours, stock, input, tolerance=1e-4):
    with running_only_ours():
        results = step(ours, input)
    assert_close(results, step(stock, input), tolerance)


def run_python(code, *arguments, timeout=120):
    """Runs code in a new process that sees the same tileconv and these helpers. Returns stdout."""
    folders = [Path(tileconv.__file__).parents[1], Path(__file__).parent]
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, folders))},
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout
