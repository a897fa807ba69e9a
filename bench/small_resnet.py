"""A ResNet of four blocks for 32×32 images, small enough to train on a CPU."""

from itertools import pairwise

from torch import nn
from torchvision.models.resnet import BasicBlock

_WIDTHS = (16, 32, 64, 128)


def build() -> nn.Module:
    def halving(inputs: int, outputs: int) -> nn.Module:
        shortcut = nn.Sequential(nn.Conv2d(inputs, outputs, 1, 2, bias=False), nn.BatchNorm2d(outputs))
        return BasicBlock(inputs, outputs, 2, shortcut)

    first = _WIDTHS[0]
    stem = nn.Sequential(nn.Conv2d(3, first, 3, padding=1, bias=False), nn.BatchNorm2d(first), nn.ReLU())
    blocks = nn.Sequential(BasicBlock(first, first), *(halving(*pair) for pair in pairwise(_WIDTHS)))
    return nn.Sequential(stem, blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(_WIDTHS[-1], 10))
