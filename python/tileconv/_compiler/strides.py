"""The changes of layout in a rewritten graph. An `order` lists the axes from the outermost."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def order_of(sizes: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    # An axis of size 1 has the stride of its outer neighbour.
    return tuple(sorted(range(len(sizes)), key=lambda axis: (-strides[axis], sizes[axis] == 1)))


def _dense_strides(sizes: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    strides, span = [0] * len(sizes), 1
    for axis in reversed(order):
        strides[axis] = span
        span *= max(sizes[axis], 1)
    return tuple(strides)


class _Copy(torch.autograd.Function):
    """The gradient changes back, since the backward of a user's function may take a view of it."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, order: tuple[int, ...]) -> Tensor:
        ctx.orders = order_of(tensor.shape, tensor.stride()), order
        ctx.set_materialize_grads(False)
        strides = _dense_strides(tensor.shape, order)
        return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None]:
        if gradient is None:
            return None, None
        # No function of our own here: vmap runs this for `is_grads_batched`.
        order = ctx.orders[0]
        inverse = sorted(range(len(order)), key=order.__getitem__)
        return gradient.permute(order).contiguous().permute(inverse), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:
        return in_order(tangent.clone(), ctx.orders[1])


class _DenseGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Tensor | None:
        return None if gradient is None else gradient.contiguous()

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor) -> Tensor:
        return tangent.view_as(tangent)


def with_dense_gradient(tensor: Tensor) -> Tensor:
    return _DenseGradient.apply(tensor) if tensor.requires_grad else tensor


def in_order(tensor: Tensor, order: tuple[int, ...]) -> Tensor:
    if tensor.stride() == _dense_strides(tensor.shape, order):
        return tensor
    return _Copy.apply(tensor, order)


def channels_last(tensor: Tensor) -> Tensor:
    if tensor.stride(1) == 1:
        return tensor
    return _Copy.apply(tensor, (0, *range(2, tensor.dim()), 1))


def _plainly_in_order(tensor: Tensor, order: tuple[int, ...]) -> Tensor:
    moved = tensor.permute(order).contiguous()
    inverse = sorted(range(len(order)), key=order.__getitem__)
    return moved.view_as(moved).permute(inverse)  # The view mends the strides of axes of size 1.


def _plainly_channels_last(tensor: Tensor) -> Tensor:
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)


# The same in torch's operators alone, for a graph without gradients.
TRACEABLE = {in_order: _plainly_in_order, channels_last: _plainly_channels_last}
