"""Saves a small converted autoencoder as TorchScript, for fine_tune.cpp to load."""

import argparse

import torch
from torch import nn

import tileconv

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("path", help="the file to write")
path = parser.parse_args().path

model = nn.Sequential(nn.Conv2d(3, 32, 4, 2, 1), nn.ReLU(), nn.ConvTranspose2d(32, 3, 4, 2, 1))
torch.jit.script(tileconv.convert(model)).save(path)
