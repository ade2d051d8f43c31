"""Decides whether the build has CUDA kernels: with which nvcc, and for which GPUs.

CMake runs this file with the CUDA version of torch, if it has one, and reads the answer as JSON.
"""

import json
import os
import re
import shutil
import site
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

OLDEST_NVCC = 12  # For C++20.
OLDEST_ARCHITECTURE = 75
# 8.0's code runs on every 8.x, and the driver compiles the PTX for anything newer than 9.0.
DEFAULT_ARCHITECTURES = "7.5 8.0 9.0+PTX"
# The names that torch takes in place of numbers.
FAMILIES = {
    "Maxwell": "5.0",
    "Pascal": "6.0",
    "Volta": "7.0",
    "Turing": "7.5+PTX",
    "Ampere": "8.0 8.6+PTX",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0 12.0+PTX",
}


class Choice(NamedTuple):
    nvcc: str = ""  # Empty for a build without CUDA.
    architectures: str = ""  # As CMAKE_CUDA_ARCHITECTURES.
    warning: str = ""


def architectures(arch_list: str) -> str:
    """Translates a TORCH_CUDA_ARCH_LIST. Such lists often hold older GPUs, which are skipped."""
    entries = re.findall(r"[^\s;]+", arch_list) or DEFAULT_ARCHITECTURES.split()
    targets = []
    for entry in " ".join(FAMILIES.get(entry, entry) for entry in entries).split():
        match = re.fullmatch(r"(\d+)\.(\d)([af]?)(\+PTX)?", entry)
        if match is None:
            sys.exit(f"TORCH_CUDA_ARCH_LIST holds {entry!r}. Write entries like 8.0 or 9.0+PTX.")
        major, minor, suffix, ptx = match.groups()
        if int(major + minor) >= OLDEST_ARCHITECTURE:
            targets.append(f"{major}{minor}{suffix}-real")
            targets += [f"{major}{minor}{suffix}-virtual"] if ptx else []
    return ";".join(dict.fromkeys(targets))


def candidates(environment: Mapping[str, str]) -> list[str]:
    """Where nvcc may be. If the user has named a place, it is the only one."""
    if environment.get("CUDACXX"):
        return [environment["CUDACXX"]]
    if environment.get("CUDA_HOME"):
        return [str(Path(environment["CUDA_HOME"], "bin", "nvcc"))]
    wheels = [
        str(path)
        for folder in site.getsitepackages()
        for path in Path(folder).glob("nvidia/cu*/bin/nvcc")
    ]
    return ["nvcc", "/usr/local/cuda/bin/nvcc", *wheels]


def major_version(nvcc: str) -> int:
    answer = subprocess.run([nvcc, "--version"], capture_output=True, text=True).stdout
    match = re.search(r"release (\d+)\.", answer)
    return int(match[1]) if match else 0


def choose(torch_cuda: str, environment: Mapping[str, str]) -> Choice:
    switch = environment.get("TILECONV_CUDA", "")
    if switch not in ("", "0", "1"):
        sys.exit(f"TILECONV_CUDA must be 0 or 1, but is {switch!r}.")
    forced = switch == "1"
    if switch == "0" or not (forced or torch_cuda):
        return Choice()

    def give_up(cause: str) -> Choice:
        if forced:
            sys.exit(f"TILECONV_CUDA is 1, but {cause}.")
        return Choice(warning=f"Building without CUDA kernels: {cause}.")

    arch_list = environment.get("TORCH_CUDA_ARCH_LIST", "")
    targets = architectures(arch_list)
    if not targets:
        return give_up(f"TORCH_CUDA_ARCH_LIST={arch_list!r} names no GPU from 7.5 up")

    places = candidates(environment)
    found = filter(None, (shutil.which(place, path=environment.get("PATH")) for place in places))
    majors = {nvcc: major_version(nvcc) for nvcc in found}
    usable = [nvcc for nvcc, major in majors.items() if major >= OLDEST_NVCC]
    # The driver that runs torch is sure to run a runtime of the same major version only.
    matching = [nvcc for nvcc in usable if torch_cuda.startswith(f"{majors[nvcc]}.")]
    if matching or (forced and usable):
        return Choice((matching or usable)[0], targets)
    wanted = f"CUDA {OLDEST_NVCC} or newer" if forced else f"torch's CUDA {torch_cuda}"
    return give_up(f"no nvcc for {wanted} is among {', '.join(places)}. Set CUDA_HOME")


if __name__ == "__main__":
    print(json.dumps(choose("".join(sys.argv[1:]), os.environ)._asdict()))
