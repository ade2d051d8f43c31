"""Counts the instructions of our CUDA kernels on the layer table, from their sm_90 machine code.

It needs no GPU, but the build of `make check-cuda`. The real launchers say what they would launch
for a layer at 8× its batch, and machine_code.py runs 32 evenly spread blocks of each launch. All
that a warp issues counts, from a kernel's first instruction to its exit, in every kernel of the
pass. For a dense layer, that is divided by the MMAs. For a depthwise layer, it is multiplied by 32,
so idle lanes count too, and divided by the elements of the layer's output.

Each set of kernels first runs a small layer of integers whole, and must give torch's result. The
exit status is 1 if one doesn't, or if a layer of --limits takes more than its limit.
"""

import argparse
import json
import math
import os
import re
import subprocess
import sys
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from pathlib import Path

import numpy as np
import torch

from gpu import BUILD, tool
from layer_table import Layer, read_layers
from machine_code import WARP, Halves, Instruction, Machine, parse

LIST_LAUNCHES = BUILD / "tests" / "cuda" / "list_launches"
BATCH_FACTOR = 8
SAMPLED_BLOCKS = 32
PASSES = ["forward", "input gradient", "weight gradient"]
DTYPES = {"float32": 0, "bfloat16": 2, "float16": 3}  # As in csrc/core/problem.h.
X, W, Y, BIAS, SCRATCH = range(1, 6)
# For each pass, in instructions an output or an MMA.
LIMITS = {"mobilenetv2/block3.dw": 30, "convnext-t/stage1.dw": 80, "resnet50/layer2.conv2": 4}
USUAL = r"^(depthwise/(mobilenet|efficientnet|convnext)|conv1d/mamba|dense3x3/resnet50)"


@dataclass(frozen=True)
class Job:
    layer: Layer
    dtype: str
    channels_last: bool
    pass_index: int
    general: bool


@dataclass
class Launch:
    kernel: str
    first_block: int
    blocks: int
    threads: int
    shared_bytes: int
    arguments: str


def output_of(*command: object, text_in: str = "") -> str:
    words = [str(word) for word in command]
    return subprocess.run(words, input=text_in, capture_output=True, text=True, check=True).stdout


def list_launches(job: Job) -> list[Launch]:
    layer = job.layer
    channels = layer.c_in // layer.groups, layer.c_out // layer.groups
    numbers = [job.pass_index, int(job.general), DTYPES[job.dtype], int(job.channels_last)]
    numbers += [layer.batch, layer.groups, *channels, *(1, *layer.input)[-2:]]
    numbers += [*(1, *layer.kernel)[-2:], layer.stride[-1], layer.padding[-1]]
    return [Launch(**json.loads(line)) for line in output_of(LIST_LAUNCHES, *numbers).splitlines()]


def dump(*flags: str) -> str:
    os.environ.setdefault("NVDISASM_PATH", str(Path(tool("nvdisasm")).parent))
    return output_of(tool("cuobjdump"), "-arch", "sm_90", *flags, LIST_LAUNCHES)


@cache
def symbols() -> dict[str, str]:
    """By the type that each kernel runs."""
    mangled = re.findall(r"Function (\w+):", dump("-res-usage"))
    names = output_of("c++filt", text_in="\n".join(mangled)).splitlines()
    found = [re.search(r"::kernel<(.*?) ?>\(", name) for name in names]
    return {match[1]: symbol for match, symbol in zip(found, mangled, strict=True) if match}


@cache
def code_of(kernel: str) -> list[Instruction]:
    return parse(dump("-sass", "-fun", symbols()[output_of("c++filt", "-t", kernel).strip()]))


def run(launch: Launch, blocks: list[int], regions: dict[int, Halves] | None) -> Machine:
    arguments = bytes.fromhex(launch.arguments) + launch.first_block.to_bytes(8, "little")
    machine = Machine(arguments, blocks, launch.threads, launch.shared_bytes, regions)
    with np.errstate(all="ignore"):  # Lanes that sit an instruction out may hold anything.
        machine.run(code_of(launch.kernel))
    return machine


def spread(blocks: int) -> list[int]:
    """A step that shares no factor with the count reaches all values of each digit of an index."""
    step = round(blocks * 0.618)
    while math.gcd(step, blocks) != 1:
        step += 1
    return [index * step % blocks for index in range(min(blocks, SAMPLED_BLOCKS))]


def count(job: Job) -> float:
    issued = products = 0.0
    for launch in list_launches(job):
        blocks = spread(launch.blocks)
        machine = run(launch, blocks, None)
        issued += machine.issued * launch.blocks / len(blocks)
        products += machine.products * launch.blocks / len(blocks)
    layer = job.layer
    if layer.groups == 1:
        return issued / products
    return issued * WARP / (layer.batch * layer.c_out * math.prod(layer.output))


def shrunk(layer: Layer) -> Layer:
    """Small enough to run whole, and with the same kernels."""
    if layer.groups == 1:
        return replace(
            layer, batch=2, c_in=min(layer.c_in, 128), c_out=min(layer.c_out, 128), input=(9, 10)
        )
    return replace(layer, batch=2, groups=24, c_in=24, c_out=24)


def is_exact(job: Job) -> bool:
    layer, dtype = job.layer, getattr(torch, job.dtype)
    random = torch.Generator().manual_seed(0)
    shapes = {
        X: (layer.batch, layer.c_in, *layer.input),
        W: (layer.c_out, layer.c_in // layer.groups, *layer.kernel),
        Y: (layer.batch, layer.c_out, *layer.output),
        BIAS: (layer.c_out,),
    }
    given = {
        key: torch.randint(-2, 3, shape, generator=random).double() for key, shape in shapes.items()
    }
    leaves = [given[key].clone().requires_grad_() for key in (X, W, BIAS)]
    convolve = getattr(torch.nn.functional, f"conv{len(layer.input)}d")
    output = convolve(*leaves, layer.stride, layer.padding, groups=layer.groups)
    output.backward(given[Y])
    wanted = [{Y: output}, {X: leaves[0].grad}, {W: leaves[1].grad, BIAS: leaves[2].grad}]

    def laid_out(tensor: torch.Tensor) -> torch.Tensor:
        moved = tensor.movedim(1, -1) if job.channels_last and tensor.dim() > 1 else tensor
        return moved.detach().to(dtype).flatten().clone()

    tensors = {key: laid_out(tensor) for key, tensor in given.items()}
    for key in wanted[job.pass_index]:
        tensors[key].fill_(math.nan)
    regions = {key: tensor.view(torch.uint16).numpy() for key, tensor in tensors.items()}
    regions[SCRATCH] = np.full(4 << 20, 0xFFFF, np.uint16)
    for launch in list_launches(job):
        for first in range(0, launch.blocks, SAMPLED_BLOCKS):
            run(launch, list(range(launch.blocks)[first : first + SAMPLED_BLOCKS]), regions)
    return all(tensors[key].equal(laid_out(exact)) for key, exact in wanted[job.pass_index].items())


def is_countable(layer: Layer) -> bool:
    plain = len(layer.input) < 3 and not layer.transposed and set(layer.dilation) == {1}
    return plain and (layer.groups == layer.c_in or (layer.groups == 1 and len(layer.input) == 2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--filter", default=USUAL, help="a regular expression, sought in suite/model/layer")
    add("--dtype", choices=DTYPES, help="only this one (float32 and bfloat16; dense: bfloat16)")
    add("--general", action="store_true", help="count the general kernels")
    add(
        "--limits",
        action="store_true",
        help="only the layers that have a limit, and hold them to it",
    )
    options = parser.parse_args()
    try:
        wanted = re.compile(options.filter)
    except re.error as error:
        parser.error(f"--filter {options.filter!r}: {error}")
    layers = [
        replace(layer, batch=layer.batch * BATCH_FACTOR)
        for layer in read_layers()
        if wanted.search(f"{layer.suite}/{layer.name}")
        and is_countable(layer)
        and (layer.name in LIMITS or not options.limits)
    ]
    if not layers:
        parser.error(f"no dense or depthwise layer matches --filter {options.filter!r}")
    if not LIST_LAUNCHES.exists():
        sys.exit("Run `make check-cuda` first.")

    faults, checked = [], set()
    print(f"{'':58}", *(f"{name:>16}" for name in PASSES))
    dtypes = [options.dtype] if options.dtype else ["float32", "bfloat16"]
    for layer, dtype, channels_last in product(layers, dtypes, (False, True)):
        if layer.groups == 1 and (dtype == "float32" or not channels_last):
            continue
        name = f"{layer.name}, {dtype}, {'channels_last' if channels_last else 'contiguous'}"
        jobs = [Job(layer, dtype, channels_last, index, options.general) for index in range(3)]
        for job in jobs:
            small = replace(job, layer=shrunk(layer))
            kernels = {launch.kernel for launch in list_launches(small)}
            if not kernels <= checked and not is_exact(small):
                faults.append(f"a wrong {PASSES[job.pass_index]}: {name}")
            checked |= kernels
        counts = [count(job) for job in jobs]
        unit = "an MMA" if layer.groups == 1 else "an output"
        print(f"{name:58}", *(f"{value:16.2f}" for value in counts), "", unit, flush=True)
        if options.limits and max(counts) > LIMITS[layer.name]:
            faults.append(f"more than {LIMITS[layer.name]} instructions {unit}: {name}")
    sys.exit("\n".join(faults) or 0)


if __name__ == "__main__":
    main()
