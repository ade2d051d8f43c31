"""The six convolutions, with the signatures, defaults and results of torch.nn.functional."""

import torch.fx
from torch import Tensor

from tileconv._convolution.arguments import Padding, Sizes
from tileconv._convolution.call import convolve

# It branches on shapes, which a symbolic trace doesn't have, so the graph holds it as one node.
torch.fx.wrap("convolve")


def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """Like torch.nn.functional.conv1d, for an input of ([batch,] channels, width).

    padding="same" also takes a stride, and then gives an output of ceil(input / stride).
    """
    return convolve(1, False, input, weight, bias, stride, padding, dilation, 0, groups, "auto")


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """Like torch.nn.functional.conv2d, for an input of ([batch,] channels, height, width).

    padding="same" also takes a stride, and then gives an output of ceil(input / stride).
    """
    return convolve(2, False, input, weight, bias, stride, padding, dilation, 0, groups, "auto")


def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """Like torch.nn.functional.conv3d, for an input of ([batch,] channels, depth, height, width).

    padding="same" also takes a stride, and then gives an output of ceil(input / stride).
    """
    return convolve(3, False, input, weight, bias, stride, padding, dilation, 0, groups, "auto")


def conv_transpose1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """Like torch.nn.functional.conv_transpose1d: the input gradient of `conv1d`, plus a bias."""
    return convolve(
        1, True, input, weight, bias, stride, padding, dilation, output_padding, groups, "auto"
    )


def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """Like torch.nn.functional.conv_transpose2d: the input gradient of `conv2d`, plus a bias."""
    return convolve(
        2, True, input, weight, bias, stride, padding, dilation, output_padding, groups, "auto"
    )


def conv_transpose3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """Like torch.nn.functional.conv_transpose3d: the input gradient of `conv3d`, plus a bias."""
    return convolve(
        3, True, input, weight, bias, stride, padding, dilation, output_padding, groups, "auto"
    )
