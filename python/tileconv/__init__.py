"""Fast, exactly repeatable convolutions and samplers for PyTorch."""

from tileconv import _native  # noqa: F401  First, since it checks that the binaries fit this torch.

# isort: split
from tileconv import _flops, _recomputation, nn  # noqa: F401
from tileconv._algorithm import algorithm
from tileconv._compare import compare
from tileconv._compiler import registration as _registration  # noqa: F401
from tileconv._compiler.frozen import freeze
from tileconv._compiler.model import compile
from tileconv._compiler.report import report
from tileconv._convert import convert, revert
from tileconv._enable import disable, enable
from tileconv._explain import explain
from tileconv._function import ConvFunction
from tileconv._functional import (
    conv1d,
    conv2d,
    conv3d,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
)
from tileconv._sampling.coco import read_coco
from tileconv._sampling.factors import mixed_repeat_factors, repeat_factors
from tileconv._sampling.samplers import ClassBalancedSampler, RepeatFactorSampler, WeightedSampler
from tileconv._scheduler import MultiplicativeLR

__version__ = "0.1.0"

__all__ = [
    "ClassBalancedSampler",
    "ConvFunction",
    "MultiplicativeLR",
    "RepeatFactorSampler",
    "WeightedSampler",
    "__version__",
    "algorithm",
    "compare",
    "compile",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "convert",
    "disable",
    "enable",
    "explain",
    "freeze",
    "mixed_repeat_factors",
    "nn",
    "read_coco",
    "repeat_factors",
    "report",
    "revert",
]
