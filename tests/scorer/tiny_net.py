"""A small residual network and images for it, the same on every platform and in every release."""

import numpy as np
import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, 3, padding=1)
        self.norm = nn.BatchNorm2d(outputs)
        self.shortcut = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)

    def forward(self, x):
        return torch.relu(self.norm(self.conv(x)) + self.shortcut(x))


class TinyNet(nn.Module):
    def __init__(self, outputs=5, seed=0):
        super().__init__()
        self.stem = nn.Conv2d(3, 8, 3, padding=1)
        self.blocks = nn.Sequential(Block(8, 8), Block(8, 12), Block(12, 12))
        self.head = nn.Linear(12, outputs) if outputs else nn.Identity()
        random = np.random.RandomState(seed)  # NumPy never changes this generator's stream
        for name, parameter in self.named_parameters():
            if "norm" not in name:
                parameter.data = torch.from_numpy(random.randint(-16, 17, parameter.shape) / 64).float()
        self.eval()

    def forward(self, x):
        return self.head(self.blocks(self.stem(x)).mean((2, 3)))


def images(count, seed=0):
    """Noisy images of three colours, and each one's colour as 0, 1 or 2."""
    classes = np.arange(count) % 3
    pixels = np.eye(3)[classes][:, :, None, None] + 0.5 * np.random.RandomState(seed).randn(count, 3, 6, 6)
    return torch.from_numpy(pixels).float(), torch.from_numpy(classes)


def outliers(count, seed=0):
    return torch.from_numpy(3 * np.random.RandomState(seed).randn(count, 3, 6, 6) - 1).float()


def batches(count, seed=0, names=None, size=64):
    """(images, labels) batches, with `names[c]` as the label of colour c."""
    pixels, classes = images(count, seed)
    labels = classes if names is None else np.asarray(names)[classes.numpy()]
    return [(pixels[start : start + size], labels[start : start + size]) for start in range(0, count, size)]


def has_mlp(name):
    """`default` has none, and would become `gated-shortfall` if it were given an MLP's settings."""
    return any(piece in ("trajectory", "gated-surprise", "gated-shortfall") for piece in name.split("+"))


def trained_net():
    """A `TinyNet` with 40 features and a head that tells the colours apart, so that `default` has all its terms."""
    net, (pixels, classes) = TinyNet(0), images(300, seed=99)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        net.blocks[2] = Block(12, 40).eval()
        features, head = net(pixels), nn.Linear(40, 3)
        means = torch.stack([features[classes == colour].mean(0) for colour in range(3)])
        head.weight.copy_(10 * means)
        head.bias.copy_(-5 * means.square().sum(1))
    net.head = head
    return net


def with_dropout(inner=False):
    """A `TinyNet` with dropout before its head, and with `inner` after its stem too."""
    net = TinyNet()
    net.head = nn.Sequential(nn.Dropout(0.3), net.head)
    if inner:
        net.stem = nn.Sequential(net.stem, nn.Dropout2d(0.2), nn.Dropout(0.1, inplace=True))
    return net.eval()


def wide_net():
    """A `TinyNet` with 200 features, of which `adascale` watches ten."""
    net = TinyNet()
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        net.blocks[2], net.head = Block(12, 200), nn.Linear(200, 5)
    return net.eval()
