"""Fast, exactly repeatable convolutions and samplers for PyTorch."""

from tileconv import _native  # noqa: F401  First, since it checks that the binaries fit this torch.

__version__ = "0.1.0"

__all__ = [
    "__version__",
]
