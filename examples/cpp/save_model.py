"""Saves a small model as TorchScript: an autoencoder for fine_tune.cpp, or one for serve.cpp."""

import argparse

import torch
from torch import nn

import tileconv

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("path", help="the file to write")
parser.add_argument("--frozen", action="store_true", help="a frozen classifier, for serve.cpp")
options = parser.parse_args()

if options.frozen:
    stem = nn.Conv2d(3, 32, 3, 2, 1), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2)
    body = nn.Conv2d(32, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU()
    model = nn.Sequential(*stem, *body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))
    image = torch.randn(1, 3, 224, 224)
    torch.jit.trace(tileconv.freeze(model, image), image).save(options.path)
else:
    model = nn.Sequential(nn.Conv2d(3, 32, 4, 2, 1), nn.ReLU(), nn.ConvTranspose2d(32, 3, 4, 2, 1))
    torch.jit.script(tileconv.convert(model)).save(options.path)
