"""Defines readings: what a detector needs from the running model beyond features, logits and states."""

import math
from dataclasses import asdict, dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

_IMAGENET_STD = (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class Reading:
    """Describes one extra quantity for a `Recorder` to compute. Its fields are its settings."""

    name: ClassVar[str]

    @property
    def key(self) -> str:
        """This is the reading's name in `Activations.readings`, and in saved files."""
        return f"{self.name}({', '.join(f'{name}={value}' for name, value in asdict(self).items())})"


class MapReading(Reading):
    """Summarises each block's whole output inside the hook, so that no feature map is kept."""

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


class Perturbation(Reading):
    """Runs a second pass, on inputs that were moved by the gradient of an objective."""

    keeps: ClassVar[str]
    """This says what is kept from the second pass: "features" or "logits"."""

    @property
    def temperature_of_margin(self) -> float | None:
        """This is the temperature of the objective, or None if the objective is the top logit itself.

        Perturbations that have the same one share a gradient.
        """
        return None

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
        channels = gradient.shape[1]
        std = self.std or _usual_std(model, channels)
        if len(std) not in (1, channels):
            raise ValueError(f"std has {len(std)} values, but the inputs have {channels} channels")
        step = (gradient > 0).to(gradient.dtype).mul_(2).sub_(1)
        for part, deviation in zip(step.chunk(len(std), 1), std, strict=True):
            part.mul_(self.epsilon / deviation)
        return step


@dataclass(frozen=True)
class AdaScalePerturbation(Perturbation):
    """Takes AdaSCALE's step of 0.5, on the 5% of input entries that matter least to the top logit."""

    name, keeps = "adascale-features", "features"

    def step(self, gradient: Tensor, model: nn.Module) -> Tensor:
        flat = gradient.flatten(1)
        least = flat.abs().topk(flat.shape[1] // 20, largest=False, sorted=False).indices
        return torch.zeros_like(flat).scatter_(1, least, 0.5 * flat.gather(1, least).sign()).view(gradient.shape)


def _usual_std(model: nn.Module, channels: int) -> tuple[float, ...]:
    declared = tuple(getattr(model, "pretrained_cfg", {}).get("std", ()))  # timm's
    return next(std for std in (declared, _IMAGENET_STD, (0.5,) * channels) if len(std) == channels)
