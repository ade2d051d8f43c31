"""Lets FlopCounterMode count our operators, by the formulas that it has for torch's."""

from typing import Any

import torch
from torch.utils.flop_counter import register_flop_formula

from tileconv._torch_internals import FLOPS


def _count_like_torch(name: str, shared_arguments: int) -> None:
    @register_flop_formula(getattr(torch.ops.tileconv, name), get_raw=True)
    def count(*arguments: Any, out_val: Any) -> int:
        formula = FLOPS.formulas[getattr(torch.ops.aten, name)]
        return formula(*arguments[:shared_arguments], out_val=out_val)


_count_like_torch("convolution", 9)
_count_like_torch("convolution_backward", 11)
