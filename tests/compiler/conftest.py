"""The network that the tests of frozen models share."""

import pytest
import torch
from compiled_models import Net, Residual, conv, images, randomized
from test_frozen_layers import bottleneck
from torch import nn

import tileconv


def flatten_by_hand(self, x):
    return self.head(self.body(x).mean((2, 3), keepdim=True).view(x.size(0), -1))


@pytest.fixture(scope="module")
def network():
    torch.manual_seed(0)
    body = nn.Sequential(
        conv(3, 32, stride=2), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(3, 1, 1),
        Residual(conv(32, 32), nn.BatchNorm2d(32)),
        bottleneck(nn.SiLU(), channels=32),
        conv(32, 64), nn.GroupNorm(4, 64),
    )  # fmt: skip
    return randomized(Net(flatten_by_hand, body=body, head=nn.Linear(64, 10))).eval()


@pytest.fixture(scope="module")
def frozen(network):
    return tileconv.freeze(network, images())
