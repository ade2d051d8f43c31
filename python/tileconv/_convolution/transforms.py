"""The rules for torch.func and forward-mode AD, which a C++ autograd Function can't have.

They are registered as the operators' kernels under those transforms, so a scripted model or a
direct call of torch.ops gets them too. Every rule is made of calls of the same two operators, and
transforms therefore nest to any depth.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from tileconv._convolution.algorithm import resolved
from tileconv._torch_internals import FORWARD_MODE, TRANSFORMS

_forward = torch.ops.tileconv.convolution.default
_backward = torch.ops.tileconv.convolution_backward.default


class _Settings(NamedTuple):
    """The operators' arguments other than tensors and the mask, in their order."""

    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    transposed: bool
    output_padding: Sequence[int]
    groups: int
    algorithm: str = "auto"

    def gradients(
        self, grad_output: Tensor, input: Tensor, weight: Tensor, mask: Sequence[bool]
    ) -> tuple[Tensor, Tensor, Tensor]:
        return _backward(grad_output, input, weight, None, *self[:-1], mask, self.algorithm)

    def gradient(self, of: int, grad_output: Tensor, input: Tensor, weight: Tensor) -> Tensor:
        return self.gradients(grad_output, input, weight, [of == 0, of == 1, False])[of]

    def side_by_side(self, count: int) -> "_Settings":
        """For `count` such convolutions, done as groups of one."""
        return self._replace(groups=self.groups * count)


def _fold(tensor: Tensor, mapped: int | None, into: int, count: int) -> Tensor:
    """Makes the dimension that vmap maps over the outer part of dimension `into`."""
    if mapped is None:
        tensor, mapped = tensor.expand(count, *tensor.shape), 0
    return tensor.movedim(mapped, into).flatten(into, into + 1)


def _unfold(tensor: Tensor, dim: int, count: int) -> tuple[Tensor, int]:
    return tensor.unflatten(dim, (count, tensor.size(dim) // count)), dim


@contextmanager
def _saved_primals(ctx: Any) -> Iterator[list[Tensor]]:
    """For a jvp rule: the saved tensors, with outer forward transforms watching.

    torch turns forward mode off inside the rule, and a jvp of a jvp would silently lose terms.
    """
    with FORWARD_MODE.enabled(True):
        yield [forward_ad.unpack_dual(saved, level=0).primal for saved in ctx.saved_tensors]


class ConvFunction(torch.autograd.Function):
    """The convolution as a torch.autograd.Function, with reverse mode, forward mode and vmap.

    `apply` takes the arguments of torch.ops.tileconv.convolution.
    """

    @staticmethod
    def forward(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        stride: Sequence[int],
        padding: Sequence[int],
        dilation: Sequence[int],
        transposed: bool,
        output_padding: Sequence[int],
        groups: int,
        algorithm: str = "auto",
    ) -> Tensor:
        geometry = stride, padding, dilation, transposed, output_padding, groups
        return _forward(input, weight, bias, *geometry, resolved(algorithm))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        settings = _Settings(*inputs[3:])
        ctx.settings = settings._replace(algorithm=resolved(settings.algorithm))
        ctx.output_shape, ctx.output_dtype = output.shape, output.dtype
        ctx.save_for_backward(*inputs[:2])
        ctx.save_for_forward(*inputs[:2])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad_output is None:
            return (None,) * len(ctx.needs_input_grad)
        # Under autocast, the operator computed with copies in the output's dtype.
        input, weight = (saved.to(ctx.output_dtype) for saved in ctx.saved_tensors)
        grads = ctx.settings.gradients(grad_output, input, weight, ctx.needs_input_grad[:3])
        return *grads, *[None] * len(ctx.settings)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Tensor:
        of_input, of_weight, of_bias = tangents[:3]
        terms = []
        with _saved_primals(ctx) as (input, weight):
            if of_input is not None:
                terms.append(_forward(of_input, weight, None, *ctx.settings))
            if of_weight is not None:
                terms.append(_forward(input, of_weight, None, *ctx.settings))
            if of_bias is not None:
                along_channels = of_bias.to(ctx.output_dtype).reshape(-1, *[1] * (input.dim() - 2))
                terms.append(along_channels.expand(ctx.output_shape).contiguous())
            return sum(terms[1:], terms[0])

    @staticmethod
    def vmap(
        info: Any, dims: Any, input: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any
    ) -> tuple[Tensor, int]:
        settings, count = _Settings(*rest), info.batch_size
        if dims[1] is None and dims[2] is None:
            output = _forward(_fold(input, dims[0], 0, count), weight, bias, *settings)
            return _unfold(output, 0, count)
        input, weight = _fold(input, dims[0], 1, count), _fold(weight, dims[1], 0, count)
        bias = None if bias is None else _fold(bias, dims[2], 0, count)
        return _unfold(_forward(input, weight, bias, *settings.side_by_side(count)), 1, count)


class _Gradient(torch.autograd.Function):
    """The gradient `of` the input (0) or the weight (1), which is passed for its shape alone."""

    @staticmethod
    def forward(input: Tensor, weight: Tensor, grad_output: Tensor, of: int, *rest: Any) -> Tensor:
        return _Settings(*rest).gradient(of, grad_output, input, weight)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.of, ctx.settings = inputs[3], _Settings(*inputs[4:])
        ctx.save_for_backward(*inputs[:3])
        ctx.save_for_forward(*inputs[:3])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        if upstream is None:
            return (None,) * len(ctx.needs_input_grad)
        *factors, grad_output = ctx.saved_tensors
        factors[ctx.of], other = upstream, 1 - ctx.of
        grads: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
        if ctx.needs_input_grad[other]:
            grads[other] = ctx.settings.gradient(other, grad_output, *factors)
        if ctx.needs_input_grad[2]:
            grads[2] = _forward(*factors, None, *ctx.settings)
        return tuple(grads)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Tensor:
        other, terms = 1 - ctx.of, []
        with _saved_primals(ctx) as (*factors, grad_output):
            if tangents[2] is not None:
                terms.append(ctx.settings.gradient(ctx.of, tangents[2], *factors))
            if (tangent := tangents[other]) is not None:
                factors[other] = tangent
                terms.append(ctx.settings.gradient(ctx.of, grad_output, *factors))
            return sum(terms[1:], terms[0]) if terms else torch.zeros_like(factors[ctx.of])

    @staticmethod
    def vmap(
        info: Any, dims: Any, input: Tensor, weight: Tensor, grad: Tensor, of: int, *rest: Any
    ) -> tuple[Tensor, int]:
        settings, count, into = _Settings(*rest), info.batch_size, 0
        # Each weight gradient sums over its own batch, so those can't be folded into one batch.
        if of == 1 or dims[1] is not None:
            settings, into = settings.side_by_side(count), 1
            weight = _fold(weight, dims[1], 0, count)
        input, grad = _fold(input, dims[0], into, count), _fold(grad, dims[2], into, count)
        return _unfold(settings.gradient(of, grad, input, weight), 0 if of == 1 else into, count)


def _backward_under_transform(
    grad_output: Tensor, input: Tensor, weight: Tensor, bias_sizes: object, *rest: Any
) -> tuple[Tensor | None, ...]:
    settings, mask = _Settings(*rest[:6], *rest[7:]), rest[6]
    grads = [
        _Gradient.apply(input, weight, grad_output, of, *settings) if mask[of] else None
        for of in (0, 1)
    ]
    return *grads, grad_output.sum([0, *range(2, grad_output.dim())]) if mask[2] else None


if TRANSFORMS.check():
    _library = torch.library.Library("tileconv", "IMPL", TRANSFORMS.dispatch_key.name)
    _library.impl("convolution", ConvFunction.apply)
    _library.impl("convolution_backward", _backward_under_transform)
