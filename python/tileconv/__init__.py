"""Fast, exactly repeatable convolutions and samplers for PyTorch."""

from tileconv import _native  # noqa: F401  First, since it checks that the binaries fit this torch.

# isort: split
from tileconv import _stored_names, nn  # noqa: F401
from tileconv._compiler import registration as _registration  # noqa: F401
from tileconv._compiler.model import compile
from tileconv._conversion.modules import convert, revert
from tileconv._conversion.process import disable, enable
from tileconv._convolution import flops as _flops  # noqa: F401
from tileconv._convolution import recomputation as _recomputation  # noqa: F401
from tileconv._convolution.algorithm import algorithm
from tileconv._convolution.functions import (
    conv1d,
    conv2d,
    conv3d,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
)
from tileconv._convolution.transforms import ConvFunction
from tileconv._diagnostics.compare import compare
from tileconv._diagnostics.explain import explain
from tileconv._diagnostics.report import report
from tileconv._freezing.module import freeze
from tileconv._sampling.coco import read_coco
from tileconv._sampling.factors import mixed_repeat_factors, repeat_factors
from tileconv._sampling.samplers import ClassBalancedSampler, RepeatFactorSampler, WeightedSampler
from tileconv._scheduler import MultiplicativeLR

__version__ = "0.2.0"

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
