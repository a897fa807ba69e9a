"""WeiPer+KLD compares histograms of the features, and of many perturbed heads' logits, with the training ones."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from trajkern.core.activations import Activations
from trajkern.core.checks import check_count, check_finite, check_positive
from trajkern.core.seeds import SeedStream
from trajkern.detectors.framework import Batch, Component, Detector, Fitting, register, stored, uses
from trajkern.detectors.methods.softmax import max_softmax
from trajkern.io.store import ActivationStore
from trajkern.ops.paths import PathProjector
from trajkern.trajectory import unit

_LOGITS_AT_ONCE = 4096
_ADDED_TO_EACH_BIN = (0.01, 0.025)
"""These shares are added to the histograms of the features and of the logits, so that no bin is empty."""
_LAST_EDGE = 1 - 1e-6
"""This factor puts the largest training value inside the last bin."""


class PerturbedHeads(Component, kind="perturbed-heads"):
    """This component evaluates to histograms of each row's features and perturbed logits, and the heads' mean MSP."""

    needs = ("features", "head")

    heads: int
    perturbation: float
    bins: int

    weights: list[Tensor] = stored()
    """Each tensor holds several heads side by side, so that no batch has the logits of all heads at once."""
    bias: Tensor = stored()
    ranges: Tensor = stored()
    """The rows are the least and the largest training value, of the features and of the logits."""
    typical: Tensor = stored()
    """These are the two mean histograms of the training rows."""

    def check_settings(self) -> None:
        check_count("heads", self.heads)
        check_positive("perturbation", self.perturbation)
        check_count("bins", self.bins)

    def start(self, fitting: Fitting) -> None:
        assert fitting.head is not None
        weight, self.bias = fitting.head
        random = np.random.default_rng((fitting.seed, SeedStream.WEIPER_HEADS))
        step = max(1, _LOGITS_AT_ONCE // len(weight))
        lengths, self.weights = self.perturbation * weight.norm(dim=1, keepdim=True), []
        for first in range(0, self.heads, step):
            noise = random.standard_normal((min(step, self.heads - first), *weight.shape), np.float32)
            self.weights.append((weight + lengths * unit(torch.from_numpy(noise).to(weight))).flatten(0, 1))
        self._rows = ActivationStore()  # the bins need the ranges, which only the whole stream gives
        self._extremes: tuple[list[float], list[float]] = [], []

    def update(self, batch: Batch) -> None:
        self._rows.add(Activations(features := batch.features.float()))
        self._extremes[0].extend(map(float, features.aminmax()))
        for logits in self._logits(features):
            self._extremes[1].extend(map(float, logits.aminmax()))

    def finish(self, fitting: Fitting) -> None:
        self.ranges = self.bias.new_tensor([[min(values), max(values)] for values in self._extremes])
        sums = [self.evaluate(Batch(chunk.to(fitting.device)))[0].double().sum(0) for chunk in self._rows]
        self.typical = (torch.stack(sums).sum(0) / self._rows.rows).float()

    def evaluate(self, batch: Batch) -> tuple[Tensor, Tensor]:
        features = batch.features.float()
        # Small results that outlive each step would keep malloc from using its large blocks again, so they are summed.
        counts = features.new_zeros(features.shape[0], self.bins)
        confidences = features.new_zeros(features.shape[0], dtype=torch.float64)
        for logits in self._logits(features):
            counts += self._counts(logits.flatten(1), self.ranges[1])
            confidences += max_softmax(logits.flatten(0, 1)).view(logits.shape[:2]).sum(1)
        of_features = self._counts(features, self.ranges[0]) / features.shape[1]
        of_logits = counts / (self.heads * len(self.bias))
        return torch.stack([of_features, of_logits], 1), confidences / self.heads

    def _logits(self, features: Tensor) -> Iterator[Tensor]:
        """Yields (N, heads, C) logits. The CPU kernel rounds alike in any batch, so that no logit changes its bin."""
        for weight, projector in zip(self.weights, self._projectors, strict=True):
            products = projector([features], [weight.T], unit_states=False)[:, 0]
            yield products.unflatten(1, (-1, len(self.bias))) + self.bias

    @cached_property
    def _projectors(self) -> list[PathProjector]:
        return [PathProjector() for _ in self.weights]

    def _counts(self, values: Tensor, limits: Tensor) -> Tensor:
        """Counts each row's values in equal bins between the limits, and leaves out those beyond."""
        span = limits[1] - limits[0]
        places = (values - limits[0]) * (_LAST_EDGE * self.bins / span.where(span > 0, 1))
        slots = places.nan_to_num_(-1).clamp_(-1, self.bins).floor_().long().add_(1)
        counts = values.new_zeros(values.shape[0], self.bins + 2)
        return counts.scatter_add_(1, slots, values.new_ones(()).expand_as(values))[:, 1:-1]


@register("weiper")
class WeiPer(Detector):
    """Scores −J(h) − λ₁·J(z̃) + λ₂·MSP(z̃), for the logits z̃ of many randomly perturbed copies of the head.

    J is the symmetric KL divergence between the histogram of a row's entries and the mean histogram in training.

    Args:
        logit_weight: The weight λ₁ of the logits' divergence.
        msp_weight: The weight λ₂ of the heads' mean largest probability.
        heads: How many perturbed heads there are.
        perturbation: The length of the noise that is added to a class's weights, as a multiple of their own.
        bins: How many bins a histogram has.
        smoothing: How many bins are averaged in an input's histogram of the features, and in that of the logits.
    """

    grid = {"logit_weight": (0.1, 1, 2.5, 4), "msp_weight": (0.1, 0.25, 1, 2.5, 5)}

    logit_weight: float = 2.5
    msp_weight: float = 0.25
    heads: int = 100
    perturbation: float = 2.4
    bins: int = 100
    smoothing: tuple[int, int] = (40, 15)

    histograms: PerturbedHeads = uses(
        lambda self: PerturbedHeads(heads=self.heads, perturbation=self.perturbation, bins=self.bins)
    )
    filters: Tensor = stored()

    def check_settings(self) -> None:
        check_finite("logit_weight", self.logit_weight)
        check_finite("msp_weight", self.msp_weight)
        if not isinstance(self.smoothing, tuple) or len(self.smoothing) != 2:
            raise ValueError(f"smoothing must be two numbers of bins, such as (40, 15), not {self.smoothing!r}")
        for width in self.smoothing:
            check_count("each of smoothing", width)

    def finish(self, fitting: Fitting) -> None:
        self.filters = torch.stack([_box_filter(self.bins, width) for width in self.smoothing]).to(fitting.device)

    def evaluate(self, batch: Batch) -> Tensor:
        histograms, confidence = batch[self.histograms]
        of_features, of_logits = (
            _divergence(histograms[:, n] @ self.filters[n] + added, self.histograms.typical[n] + added)
            for n, added in enumerate(_ADDED_TO_EACH_BIN)
        )
        return self.msp_weight * confidence.float() - of_features - self.logit_weight * of_logits


def _box_filter(bins: int, width: int) -> Tensor:
    """Returns the matrix that averages `width` bins around each, and repeats the end bins beyond the ends."""
    offsets = np.arange(width) - (width - 1) // 2
    sources = (np.arange(bins)[:, None] + offsets).clip(0, bins - 1)
    return torch.from_numpy(np.stack([np.bincount(row, minlength=bins) for row in sources], 1) / width).float()


def _divergence(rows: Tensor, typical: Tensor) -> Tensor:
    """Returns KL(row ‖ typical) + KL(typical ‖ row), after scaling each to a sum of 1."""
    rows, typical = rows / rows.sum(1, keepdim=True), typical / typical.sum()
    return ((rows - typical) * (rows / typical).log()).sum(1)
