"""The six convolution modules: subclasses of torch's that also take `algorithm`."""

from typing import Any

import torch
import torch.fx
from torch import Tensor

from tileconv._convolution.algorithm import checked
from tileconv._convolution.arguments import (
    Padding,
    Sizes,
    is_same,
    last_axis_first,
    per_axis,
    same_padding,
)
from tileconv._convolution.call import convolve
from tileconv._torch_internals import MODULES, Convolution, TransposedConvolution

__all__ = ["Conv1d", "Conv2d", "Conv3d", "ConvTranspose1d", "ConvTranspose2d", "ConvTranspose3d"]

# These read shapes, which a symbolic trace doesn't have, so the graph holds each as one node.
torch.fx.wrap("convolve")
torch.fx.wrap("_pad_to_same")


def _pad_to_same(
    input: Tensor, weight: Tensor, stride: list[int], dilation: list[int], mode: str
) -> Tensor:
    pairs = same_padding(input, weight, stride, dilation)
    return torch.nn.functional.pad(input, last_axis_first(pairs), mode=mode)


class _Tiled(Convolution):
    """What all six share. `convert` calls no __init__, so `algorithm` must stay the only state."""

    algorithm: str

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, algorithm={self.algorithm!r}"


class _Plain(_Tiled):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Padding = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        algorithm: str = "auto",
    ) -> None:
        MODULES.require()
        # torch refuses "same" with a stride, so it is shown none.
        same = is_same(padding)
        stock: Any = super()
        stock.__init__(
            in_channels, out_channels, kernel_size, 1 if same else stride, padding, dilation,
            groups, bias, padding_mode, device, dtype,
        )  # fmt: skip
        if same:
            self.stride = tuple(per_axis("stride", stride, len(self.kernel_size)))
        self.algorithm = checked(algorithm)

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        padding: Padding = self.padding
        if self.padding_mode != "zeros":
            padding = 0
            if is_same(self.padding):
                stride, dilation = list(self.stride), list(self.dilation)
                input = _pad_to_same(input, weight, stride, dilation, self.padding_mode)
            else:
                amounts = self._reversed_padding_repeated_twice
                input = torch.nn.functional.pad(input, amounts, mode=self.padding_mode)
        return convolve(
            len(self.kernel_size), False, input, weight, bias,
            self.stride, padding, self.dilation, 0, self.groups, self.algorithm,
        )  # fmt: skip


class _Transposed(_Tiled, TransposedConvolution):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Sizes = 1,
        padding_mode: str = "zeros",
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        algorithm: str = "auto",
    ) -> None:
        MODULES.require()
        stock: Any = super()
        stock.__init__(
            in_channels, out_channels, kernel_size, stride, padding, output_padding,
            groups, bias, dilation, padding_mode, device, dtype,
        )  # fmt: skip
        self.algorithm = checked(algorithm)

    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        if self.padding_mode != "zeros":
            raise ValueError(f"padding_mode must be 'zeros', but got '{self.padding_mode}'")
        rank = len(self.kernel_size)
        output_padding = self._output_padding(
            input, output_size, self.stride, self.padding, self.kernel_size, rank, self.dilation  # type: ignore[arg-type]
        )  # fmt: skip
        return convolve(
            rank, True, input, self.weight, self.bias,
            self.stride, self.padding, self.dilation, output_padding, self.groups, self.algorithm,
        )  # fmt: skip


class Conv1d(_Plain, torch.nn.Conv1d):
    """torch.nn.Conv1d on tileconv's kernels. padding="same" also takes a stride."""


class Conv2d(_Plain, torch.nn.Conv2d):
    """torch.nn.Conv2d on tileconv's kernels. padding="same" also takes a stride."""


class Conv3d(_Plain, torch.nn.Conv3d):
    """torch.nn.Conv3d on tileconv's kernels. padding="same" also takes a stride."""


class ConvTranspose1d(_Transposed, torch.nn.ConvTranspose1d):
    """torch.nn.ConvTranspose1d on tileconv's kernels."""


class ConvTranspose2d(_Transposed, torch.nn.ConvTranspose2d):
    """torch.nn.ConvTranspose2d on tileconv's kernels."""


class ConvTranspose3d(_Transposed, torch.nn.ConvTranspose3d):
    """torch.nn.ConvTranspose3d on tileconv's kernels."""
