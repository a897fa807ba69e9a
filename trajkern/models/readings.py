"""Defines readings: what a detector needs from the running model beyond features, logits and states."""

import math
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from trajkern.core.devices import on_scoring_device
from trajkern.ops import Mahalanobis

_SQUARINGS = 16
"""This many squarings of a Gram matrix separate singular values that differ by 0.01%."""
_IMAGENET_STD = (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class Reading:
    """Describes one extra quantity for a `Recorder` to compute. Its fields are its settings."""

    name: ClassVar[str]
    passes: ClassVar[int] = 0
    """This counts the forward and backward passes that it adds for each input."""
    reads_blocks: ClassVar[bool] = False

    @property
    def awaits_fit(self) -> bool:
        """This says that it cannot be taken yet, as it follows what its detector will learn. A `Recorder` skips it."""
        return False

    @property
    def key(self) -> str:
        """This is the reading's name in `Activations.readings`, and in saved files."""
        return f"{self.name}({', '.join(f'{each.name}={getattr(self, each.name)}' for each in fields(self))})"


class MapReading(Reading):
    """Summarises each block's whole output inside the hook, so that no feature map is kept."""

    reads_blocks = True
    last_block_only: ClassVar[bool] = False

    def reduce(self, maps: Tensor) -> Tensor:
        """Reduces float32 maps of shape (N, channels, positions) to a new (N, width) tensor."""
        raise NotImplementedError

    def reduce_real(self, maps: Tensor, real: Tensor) -> Tensor:
        """Reduces only the positions where the (N, positions) mask is True."""
        return self.reduce(torch.where(real[:, None], maps, 0))


@dataclass(frozen=True)
class MeanActivation(MapReading):
    """Gives the mean of the positive part of each block's output, which ATS reads."""

    name = "mean-activation"

    def reduce(self, maps: Tensor) -> Tensor:
        return maps.relu().mean((1, 2))[:, None]

    def reduce_real(self, maps: Tensor, real: Tensor) -> Tensor:
        return super().reduce_real(maps, real) / real.float().mean(1, keepdim=True).clamp_min(1e-30)


@dataclass(frozen=True)
class GramSums(MapReading):
    """Gives, for each order r, the r-th root of the row sums of the Gram matrix of maps^r, without forming it."""

    name = "gram-sums"
    orders: int

    def reduce(self, maps: Tensor) -> Tensor:
        # Each channel is scaled to a peak of 1, so that high powers neither overflow nor vanish.
        peaks = maps.abs().amax(2, keepdim=True).clamp_min(1e-30)
        highest = peaks.amax(1, keepdim=True)
        power = scaled = maps / peaks
        roots = []
        for order in range(1, self.orders + 1):
            power = power * scaled if order > 1 else power
            column_sums = (peaks / highest).pow(order).mT @ power
            sums = (column_sums @ power.mT).mT
            roots.append(sums.sign() * sums.abs().pow(1 / order) * peaks * highest)
        return torch.cat(roots, 1)[:, :, 0]


@dataclass(frozen=True)
class RankOneRemoved(MapReading):
    """Gives the mean over positions of the last block's map without its leading singular term, and then with it."""

    name, last_block_only = "rank-one-removed", True

    def reduce(self, maps: Tensor) -> Tensor:
        mean, is_tall = maps.mean(2), maps.shape[1] > maps.shape[2]
        scaled = maps / maps.abs().amax((1, 2), keepdim=True).clamp_min(1e-30)
        # Squaring the smaller Gram matrix leaves the projection onto its leading vector. Unlike an SVD, it never fails,
        # never waits for a GPU, and can be exported.
        projection = scaled.mT @ scaled if is_tall else scaled @ scaled.mT
        for _ in range(_SQUARINGS):
            projection = projection / torch.linalg.vector_norm(projection, dim=(1, 2), keepdim=True).clamp_min(1e-30)
            projection = projection @ projection
        leading = maps @ projection.mean(2, keepdim=True) if is_tall else projection @ mean[:, :, None]
        return torch.cat([mean - leading[:, :, 0], mean], 1)

    def reduce_real(self, maps: Tensor, real: Tensor) -> Tensor:
        return super().reduce_real(maps, real) / real.float().mean(1, keepdim=True).clamp_min(1e-30)


class FurtherPass(Reading):
    """Needs more than the ordinary pass, so it is taken only for held-out rows and for those that are scored."""

    needs_gradient: ClassVar[bool] = False
    """This says that the ordinary pass must keep its graph."""

    def take(self, first: Any) -> list[Tensor]:
        """Returns the reading's (N, width) tensors, given the ordinary pass as a `forward.FirstPass`."""
        raise NotImplementedError


class Perturbation(FurtherPass):
    """Runs a second pass, on inputs that were moved by the gradient of an objective. `Forward` takes all together."""

    passes, needs_gradient = 2, True
    follows: ClassVar[str] = "logits"
    """This says what the objective is a function of: "features" or "logits"."""
    keeps: ClassVar[str]
    """This says what is kept from the second pass: "features" or "logits"."""

    @property
    def temperature_of_margin(self) -> float | None:
        """This is the temperature of the objective, or None if the objective is the top logit itself."""
        return None

    @property
    def objective_key(self) -> float | str | None:
        """Perturbations that have the same one share a gradient."""
        return self.temperature_of_margin

    def objective(self, logits: Tensor) -> Tensor:
        """Returns the number whose gradient moves the inputs."""
        top, winner = logits.max(1, keepdim=True)
        if (temperature := self.temperature_of_margin) is None:
            return top.sum()
        # The gradient has the signs of the log-softmax's, but does not vanish for a confident input.
        return top.sum() - temperature * (logits / temperature).scatter(1, winner, -math.inf).logsumexp(1).sum()

    def step(self, gradient: Tensor, model: nn.Module) -> Tensor:
        raise NotImplementedError


@dataclass(frozen=True)
class OdinPerturbation(Perturbation):
    """Takes ODIN's step of `epsilon` in pixel units, for inputs that were divided by `std`."""

    name, keeps = "odin-logits", "logits"
    temperature: float
    epsilon: float
    std: tuple[float, ...] | None

    @property
    def temperature_of_margin(self) -> float:
        return self.temperature

    def step(self, gradient: Tensor, model: nn.Module) -> Tensor:
        return _in_pixel_units((gradient > 0).to(gradient.dtype).mul_(2).sub_(1), self.epsilon, self.std, model)


class FittedGaussians(NamedTuple):
    """This holds the class means, and the F whose FᵀF is their precision. It prints as their digest."""

    digest: str
    op: Mahalanobis
    means: Tensor
    factor: Tensor

    def __repr__(self) -> str:
        return self.digest


@dataclass(frozen=True)
class MahalanobisPerturbation(Perturbation):
    """Takes a step of `epsilon` in pixel units towards the nearest class mean of `fit`."""

    name, follows, keeps = "mds-odin-features", "features", "features"
    epsilon: float
    std: tuple[float, ...] | None
    fit: FittedGaussians | None = field(compare=False)

    @property
    def awaits_fit(self) -> bool:
        return self.fit is None

    @property
    def objective_key(self) -> str:
        return repr(self.fit)

    def objective(self, features: Tensor) -> Tensor:
        assert self.fit is not None
        rows = on_scoring_device(features.detach())
        means, factor = (part.to(rows.device, torch.float64) for part in (self.fit.means, self.fit.factor))
        towards = (means[self.fit.op.nearest(rows)[1]] - rows) @ factor.T @ factor
        # Only the signs count, so each row is scaled to keep its gradient within the range of 16-bit floats.
        scaled = (towards / towards.abs().amax(1, keepdim=True).clamp_min(1e-300)).float()
        return (features * scaled.to(features.device)).sum()

    def step(self, gradient: Tensor, model: nn.Module) -> Tensor:
        return _in_pixel_units(gradient.sign(), self.epsilon, self.std, model)


@dataclass(frozen=True)
class AdaScalePerturbation(Perturbation):
    """Takes AdaSCALE's step of 0.5, on the 5% of input entries that matter least to the top logit."""

    name, keeps = "adascale-features", "features"

    def step(self, gradient: Tensor, model: nn.Module) -> Tensor:
        flat = gradient.flatten(1)
        least = flat.abs().topk(flat.shape[1] // 20, largest=False, sorted=False).indices
        return torch.zeros_like(flat).scatter_(1, least, 0.5 * flat.gather(1, least).sign()).view(gradient.shape)


def _in_pixel_units(signs: Tensor, epsilon: float, std: tuple[float, ...] | None, model: nn.Module) -> Tensor:
    channels = signs.shape[1]
    std = std or _usual_std(model, channels)
    if len(std) not in (1, channels):
        raise ValueError(f"std has {len(std)} values, but the inputs have {channels} channels")
    for part, deviation in zip(signs.chunk(len(std), 1), std, strict=True):
        part.mul_(epsilon / deviation)
    return signs


def _usual_std(model: nn.Module, channels: int) -> tuple[float, ...]:
    declared = tuple(getattr(model, "pretrained_cfg", {}).get("std", ()))  # timm's
    return next(std for std in (declared, _IMAGENET_STD, (0.5,) * channels) if len(std) == channels)
