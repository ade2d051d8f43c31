"""Runs every family of kernels on this machine's devices, against torch's float64 on the CPU."""

import itertools
from typing import Any

import torch
from torch import Tensor

from tileconv import _C

# Relative L2 errors, as docs/numerics.md and docs/cuda.md give them.
_BOUNDS = {torch.float32: 1e-5, torch.float64: 1e-13, torch.bfloat16: 4e-3, torch.float16: 5e-4}
_TF32_BOUND = 2e-3
# The input's size, the weight's, the stride and the groups.
_Layer = tuple[tuple[int, ...], tuple[int, ...], int, int]
_DENSE: list[_Layer] = [
    ((2, 40, 19, 23), (72, 40, 3, 3), 1, 1),
    ((2, 24, 30, 21), (40, 24, 4, 4), 2, 1),
]
_LAYERS: dict[str, list[_Layer]] = {
    "direct": [*_DENSE, ((3, 72, 15, 15), (48, 72, 1, 1), 1, 1)],
    "depthwise": [((2, 40, 29, 33), (40, 1, 3, 3), 1, 40), ((2, 48, 22, 27), (48, 2, 5, 5), 2, 24)],
    "winograd": _DENSE,
}


def _error(layer: _Layer, layout: torch.memory_format, like: Tensor, **choice: Any) -> float:
    """The largest of the output's and the three gradients'. `like` has the device and the type."""
    input_size, weight_size, stride, groups = layer
    generator = torch.Generator().manual_seed(0)

    def random(size: tuple[int, ...]) -> Tensor:
        return torch.randn(size, generator=generator).to(like.dtype).double().requires_grad_()

    leaves = random(input_size), random(weight_size), random(weight_size[:1])
    output = torch.nn.functional.conv2d(*leaves, stride, 1, 1, groups)
    upstream = random(output.shape)
    exact = output, *torch.autograd.grad(output, leaves, upstream)

    input, weight, upstream = (
        tensor.detach().to(like, memory_format=layout) for tensor in (*leaves[:2], upstream)
    )
    settings = dict(stride=[stride], padding=[1], groups=groups, algorithm="tiled", **choice)
    if (planned := _C.plan("forward", input, weight, **settings).family) != choice["family"]:
        raise RuntimeError(f"the planner chose {planned} instead")
    ours = (
        _C.forward(input, weight, leaves[2].detach().to(like), **settings),
        _C.input_gradient(upstream, input, weight, **settings),
        *_C.weight_gradient(upstream, input, weight, **settings),
    )
    errors = [(a.cpu() - b).norm() / b.norm() for a, b in zip(ours, exact, strict=True)]
    return torch.stack(errors).max().item()


def _check_family(device: str, family: str, isa: str | None) -> bool:
    findings, passed = [], True
    for dtype, bound in _BOUNDS.items():
        if device != "cpu" and dtype == torch.float32 and torch.backends.cudnn.allow_tf32:
            bound = _TF32_BOUND
        cases = itertools.product(_LAYERS[family], (torch.contiguous_format, torch.channels_last))
        try:
            like = torch.empty(0, dtype=dtype, device=device)
            errors = [_error(*case, like, family=family, isa=isa) for case in cases]
            error = torch.tensor(errors).max().item()  # Unlike Python's, it keeps a NaN.
            is_right = error <= bound
            finding = f"{error:.0e}{'' if is_right else ' WRONG'}"
        except RuntimeError as failure:
            is_right, finding = False, f"FAILED ({str(failure).splitlines()[0]})"
        passed &= is_right
        findings.append(f"{str(dtype).removeprefix('torch.')} {finding}")
    print(f"{device} {isa or ''}".ljust(17) + f"{family:11}" + ", ".join(findings), flush=True)
    return passed


def check_all_devices() -> bool:
    """Prints a line for each family on each instruction set and GPU, and then the verdict."""
    print("\nThe largest relative error against float64")
    results = [
        _check_family("cpu", family, isa) for isa in _C.available_isas() for family in _LAYERS
    ]
    for index in range(torch.cuda.device_count() if _C.has_cuda_kernels() else 0):
        results += [_check_family(f"cuda:{index}", name, None) for name in ("direct", "depthwise")]
    if all(results):
        print(f"All {len(results)} checks passed.")
    else:
        print(f"{results.count(False)} of {len(results)} checks FAILED. Please report all of this.")
    return all(results)
