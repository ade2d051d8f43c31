"""Tells torch.compile's partitioner that our operators are as costly to recompute as torch's.

Under an activation_memory_budget it recomputes freely all that is not on a list of its own, and it
has no way to register an operator. Importing it takes seconds, so the list is extended only once a
compiler traces our operator.
"""

import functools
from typing import Any

import torch
from torch._subclasses.functional_tensor import FunctionalTensorMode

_OPERATORS = torch.ops.tileconv.convolution, torch.ops.tileconv.convolution_backward


@functools.cache
def _extend_costly_operators() -> None:
    from torch._functorch import partitioners

    stock_lists = getattr(partitioners, "get_default_op_list", None)
    if stock_lists is None:  # It is private, and compiling must outlive it.
        return

    @functools.wraps(stock_lists)
    def lists_with_ours() -> Any:
        lists = stock_lists()
        if hasattr(lists, "compute_intensive_ops"):
            lists.compute_intensive_ops.update(_OPERATORS)
        return lists

    partitioners.get_default_op_list = lists_with_ours


@torch.library.register_torch_dispatch("tileconv::convolution", FunctionalTensorMode)
def _when_traced(mode: FunctionalTensorMode, *call: Any) -> Any:
    _extend_costly_operators()
    return mode.__torch_dispatch__(*call)
