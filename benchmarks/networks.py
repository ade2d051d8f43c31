"""The whole networks that models.py times. Their weights are random: nothing is downloaded."""

import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module

TOOLS = Path(sys.prefix, "tools")  # Where the Makefile puts requirements-tools.txt.
CLASSES = 1000
TIMESTEPS = 1000


@functools.cache
def prepare_torchvision() -> None:
    """It needs two operators at import, even if its binary is for another torch and lacks them."""
    sys.path.append(str(TOOLS))
    found = importlib.util.find_spec("torchvision")
    if found is None:
        raise ModuleNotFoundError("no torchvision: run `make .venv/requirements-tools.installed`")
    with suppress(OSError, StopIteration):
        torch.ops.load_library(next(Path(found.origin).parent.glob("_C*.so")))
    for name in "nms", "qnms":
        if not hasattr(torch.ops.torchvision, name):
            schema = "(Tensor boxes, Tensor scores, float threshold) -> Tensor"
            torch.library.define(f"torchvision::{name}", schema)


def library(name: str) -> ModuleType:
    prepare_torchvision()  # The others import it too.
    return importlib.import_module(name)


def from_torchvision(name: str) -> Module:
    return library("torchvision").models.get_model(name)


def from_timm(name: str) -> Module:
    return library("timm").create_model(name, num_classes=CLASSES)


def small_unet(_name: str) -> Module:
    return library("diffusers").UNet2DModel(
        block_out_channels=(64, 128, 256),
        layers_per_block=1,
        down_block_types=("DownBlock2D",) * 3,
        up_block_types=("UpBlock2D",) * 3,
        add_attention=False,
    )


def classification(model: Module, images: Tensor) -> Callable[[], Tensor]:
    labels = torch.randint(CLASSES, (len(images),))
    return lambda: F.cross_entropy(model(images), labels)


def denoising(model: Module, images: Tensor) -> Callable[[], Tensor]:
    timesteps, noise = torch.randint(TIMESTEPS, (len(images),)), torch.randn_like(images)
    return lambda: F.mse_loss(model(images, timesteps).sample, noise)


@dataclass(frozen=True)
class Network:
    make: Callable[[str], Module]
    batch: int
    side: int = 224
    task: Callable[[Module, Tensor], Callable[[], Tensor]] = classification
    least_speed: float | None = None  # The best stock's time over ours.
    most_saved: float | None = None  # Our bytes saved for backward over eager stock's.


SUITES = {
    "headline": {
        "resnet18": Network(from_torchvision, 16, least_speed=2.1, most_saved=0.7),
        "resnet50": Network(from_torchvision, 16, least_speed=1.6, most_saved=0.85),
        "mobilenet_v2": Network(from_torchvision, 16, least_speed=2.1, most_saved=0.5),
        "efficientnet_b0": Network(from_torchvision, 16, least_speed=2.1, most_saved=0.6),
        "convnext_tiny": Network(from_torchvision, 8, least_speed=1.25, most_saved=1),
        "unet": Network(small_unet, 4, 64, denoising, least_speed=2, most_saved=1),
    },
    "others": {
        "resnetv2_50": Network(from_timm, 8),  # Pre-activation.
        "densenet121": Network(from_torchvision, 8),  # Concatenating.
        "nf_resnet26": Network(from_timm, 8),  # Weight-standardised, without norms.
        "resnetv2_50x1_bit": Network(from_timm, 8),  # Weight-standardised, with group norms.
    },
}
NETWORKS = {name: network for suite in SUITES.values() for name, network in suite.items()}
