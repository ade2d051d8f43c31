"""Prints what a bug report needs."""

import argparse
import platform
import sys

import torch

import tileconv
from tileconv import _C, _native
from tileconv._diagnostics.check import check_all_devices


def main() -> None:
    parser = argparse.ArgumentParser("python -m tileconv", description=__doc__)
    parser.add_argument(
        "--library",
        action="store_true",
        help="print only the path of the operator library, for a C++ build to link",
    )
    parser.add_argument(
        "--check",
        action="store_true",
        help="also run every family of kernels on the CPU and each GPU, against float64",
    )
    options = parser.parse_args()
    if options.library:
        print(_native.LIBRARY)
        return

    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    facts = {
        "tileconv": f"{tileconv.__version__}, built for torch {_native.built_for_torch()}",
        "library": _native.LIBRARY,
        "torch": torch.__version__,
        "python": platform.python_version(),
        "system": platform.platform(),
        "instruction set": f"{_C.default_isa()} (available: {', '.join(_C.available_isas())})",
        "threads": torch.get_num_threads(),
        "CUDA kernels": "built" if _C.has_cuda_kernels() else "not built",
        "CUDA of torch": torch.version.cuda or "none",
        "GPUs": ", ".join(gpus) or "none",
    }
    for name, value in facts.items():
        print(f"{name + ':':<17}{value}")
    if options.check and not check_all_devices():
        sys.exit(1)


if __name__ == "__main__":
    main()
