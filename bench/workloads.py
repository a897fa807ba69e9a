"""Seeded inputs for the kernel benchmarks."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import normalize

from trajkern import Activations

CHUNK = 1 << 15


class Features:
    """Clustered, non-negative unit rows with a decaying spectrum and some full-rank noise, like pooled CNN features."""

    def __init__(self, width: int, device: str = "cpu", clusters: int = 1000) -> None:
        self.width, self._device = width, device
        self._generator = torch.Generator(device).manual_seed(0)
        rank = min(width, 256)
        spectrum = torch.arange(1, rank + 1, device=device) ** -0.5
        self._basis = normalize(spectrum, dim=0)[:, None] * self._normal(rank, width)
        self._centres = self._normal(clusters, rank)

    def reseeded(self, seed: int) -> "Features":
        """Draws other rows from now on, around the same centres."""
        self._generator.manual_seed(seed)
        return self

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, device=self._device)

    def labelled(self, count: int) -> tuple[Tensor, Tensor]:
        labels = torch.randint(len(self._centres), (count,), generator=self._generator, device=self._device)
        signal = (self._centres[labels] + 0.7 * self._normal(count, len(self._basis))) @ self._basis
        return normalize((signal + 0.3 * self._normal(count, self.width)).relu()), labels

    def rows(self, count: int) -> Tensor:
        rows = torch.empty(count, self.width, device=self._device)
        for chunk in rows.split(CHUNK):
            chunk.copy_(self.labelled(len(chunk))[0])
        return rows

    def far(self, count: int) -> Tensor:
        """Far out of distribution, where distances bunch and bounds are loose."""
        return normalize(torch.rand(count, self.width, generator=self._generator, device=self._device) ** 8)

    def queries(self, count: int) -> Tensor:
        """Every second one is far out of distribution."""
        queries = self.rows(count)
        queries[1::2] = self.far(count // 2)
        return queries

    def gaussian(self, count: int = 20_000) -> tuple[Tensor, Tensor]:
        """The class means, and the covariance within classes."""
        rows, labels = self.labelled(count)
        sizes = labels.bincount(minlength=len(self._centres)).clamp_min(1)
        means = rows.new_zeros(len(sizes), self.width).index_add_(0, labels, rows) / sizes[:, None]
        centred = rows - means[labels]
        return means, (centred.T @ centred / count).double()


def noise(*shape: int, device: str = "cpu", seed: int = 0) -> Tensor:
    return torch.randn(shape, generator=torch.Generator(device).manual_seed(seed), device=device)


def predictor(device: str = "cpu", classes: int = 1000, layers: int = 12, width: int = 768, hidden: int = 512) -> dict:
    shapes = {
        "routes": (classes, layers, width),
        "depth": (layers - 1, width),
        "w1": (hidden, width),
        "b1": (hidden,),
        "w2": (width, hidden),
        "b2": (width,),
        "variance": (layers - 1, width),
    }
    model = {name: noise(*shape, device=device, seed=seed) for seed, (name, shape) in enumerate(shapes.items())}
    return model | {
        "w1": model["w1"] / width**0.5,
        "w2": model["w2"] / hidden**0.5,
        "variance": model["variance"].exp(),
    }


def linear_predictor(device: str = "cpu", classes: int = 1000, layers: int = 16, width: int = 256) -> dict:
    return {
        "routes": noise(classes, layers * width, device=device),
        "weights": noise(layers - 1, width, width, device=device, seed=1) / width**0.5,
        "variance": noise((layers - 1) * width, device=device, seed=2).exp(),
    }


def paths(model: dict, batch: int) -> tuple[Tensor, Tensor]:
    routes = model["routes"]
    classes = torch.arange(batch, device=routes.device) * 37 % len(routes)
    return routes[classes] + noise(batch, *routes.shape[1:], device=str(routes.device), seed=9), classes


RESNET50_WIDTHS = 3 * [256] + 4 * [512] + 6 * [1024] + 3 * [2048]


def resnet50_like(count: int, chunk: int = 2000) -> Iterator[Activations]:
    """A stream of activations with ResNet-50's widths, in 1,000 classes."""
    features = Features(2048)
    for first in range(0, count, chunk):
        rows, labels = features.labelled(min(chunk, count - first))
        states = [rows.roll(block, 1)[:, :width] for block, width in enumerate(RESNET50_WIDTHS)]
        yield Activations(features=rows, states=states, labels=labels)
