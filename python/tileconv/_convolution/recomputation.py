"""Tells torch.compile's partitioner that our operators are as costly to recompute as torch's.

Under an activation_memory_budget it recomputes freely all that is not on a list of its own, and it
has no way to register an operator. Importing it takes seconds, so the list is extended only once a
compiler traces our operator.
"""

import functools
from typing import Any

import torch

from tileconv._torch_internals import PARTITIONER, TRACING

_OPERATORS = torch.ops.tileconv.convolution, torch.ops.tileconv.convolution_backward


@functools.cache
def _extend_costly_operators() -> None:
    if not PARTITIONER.check():
        return
    stock_lists = PARTITIONER.module.get_default_op_list

    @functools.wraps(stock_lists)
    def lists_with_ours() -> Any:
        lists = stock_lists()
        lists.compute_intensive_ops.update(_OPERATORS)
        return lists

    PARTITIONER.module.get_default_op_list = lists_with_ours


def _when_traced(mode: Any, *call: Any) -> Any:
    _extend_costly_operators()
    return mode.__torch_dispatch__(*call)


if TRACING.check():
    torch.library.register_torch_dispatch("tileconv::convolution", TRACING.mode, _when_traced)
