"""Defines the recipes that gate an MLP's surprise. Files that were saved with `default` may name either."""

from typing import ClassVar

import torch
from torch import Tensor

from trajkern.core.activations import Activations
from trajkern.core.checks import check_count, check_finite
from trajkern.detectors.framework import Batch, Detector, Fitting, register, stored, uses
from trajkern.detectors.framework.standardise import mean_and_spread, z_score
from trajkern.detectors.statistics.bank import FeatureBank
from trajkern.detectors.statistics.gaussians import Gaussians
from trajkern.detectors.statistics.routes import Transitions, optional_transitions
from trajkern.detectors.statistics.shortfall import Shortfall

_PRIOR = 2.0
_NEIGHBOUR_WEIGHT = 0.5


@register("gated-surprise")
class GatedSurprise(Detector):
    """Scores the last layer's distances, and adds the trajectory's surprise only where that is unusually high.

    The surprise finds far OOD inputs, but is noise on near ones. The score is −(S + max(T − gate, 0)), where
    S = z(z(relative Mahalanobis++) + z(kNN)) and T = z(mean over transitions of z(log surprise)).
    With fewer than two states there is no trajectory, and T is 0.

    Args:
        k: The neighbour whose distance counts. None means 10, or the last row of a smaller bank.
        gate: The standardised surprise below which it adds nothing.
        width: The width that states of unequal widths are projected to.
        hidden: The width of the predictor's hidden layer.
        epochs: The number of passes over the predictor's training sample.
    """

    needs = ("val",)
    default_k: ClassVar[int] = 10

    k: int | None = None
    gate: float = 1.0
    width: int = 256
    hidden: int = 512
    epochs: int = 12

    gaussians: Gaussians = uses(lambda _: Gaussians(unit=True, shrink=True, background=True))
    bank: FeatureBank = uses(lambda _: FeatureBank())
    transitions: Transitions = uses(
        lambda self: Transitions(unit_states=True, width=self.width, hidden=self.hidden, epochs=self.epochs)
    )
    neighbour: int = stored()
    relative: bool = stored()
    signal_moments: Tensor = stored()
    summary_moments: Tensor = stored()

    def check_settings(self) -> None:
        check_finite("gate", self.gate)
        check_count("k", self.k, allow_none=True)

    def adapt(self, first: Activations) -> None:
        self.__dict__["transitions"] = optional_transitions(self.transitions, first)

    def finish(self, fitting: Fitting) -> None:
        self.neighbour = self.bank.neighbour(self.k, default=self.default_k)
        self.relative = fitting.class_count > 1  # with one class, the relative distance is always 0
        self.signal_moments = mean_and_spread(self._signals(fitting.val))
        self.summary_moments = mean_and_spread(self._summaries(fitting.val))

    def announce(self, batch: Batch) -> None:
        batch.requests[self.bank].add(self.neighbour)

    def evaluate(self, batch: Batch) -> Tensor:
        final, path = z_score(self._summaries(batch), self.summary_moments).unbind(1)
        return -(final + (path - self.gate).relu())

    def _signals(self, batch: Batch) -> Tensor:
        """Returns two distances, then the log surprise of each transition. All are higher for OOD inputs."""
        nearest = batch[self.gaussians]
        gaussian = nearest.distance - nearest.background_distance if self.relative else nearest.distance
        neighbour = self.bank.kth_distance(batch, self.neighbour)
        return torch.column_stack([gaussian, neighbour, batch[self.transitions].clamp_min(1e-12).log()])

    def _summaries(self, batch: Batch) -> Tensor:
        signals = z_score(self._signals(batch), self.signal_moments)
        return torch.stack([signals[:, :2].sum(1), _mean_term(signals[:, 2:])], 1)


@register("gated-shortfall")
class GatedShortfall(GatedSurprise):
    """Scores as `gated-surprise` does, with S = z(z(distance) + z(relative distance) + z(shortfall) + z(kNN) / 2).

    The first three come from one pair of Gaussians with a ridge. With one class, only the distance is left of them.
    The surprise T is that of the states' signed square roots.

    Args:
        k: The neighbour whose distance counts. None means 2.
        gate: The standardised surprise below which it adds nothing.
        width: The width that states of unequal widths are projected to.
        hidden: The width of the predictor's hidden layer.
        epochs: The number of passes over the predictor's training sample.
    """

    default_k = 2

    gaussians: Gaussians = uses(lambda _: Gaussians(unit=True, prior=_PRIOR, background=True))
    shortfall: Shortfall = uses(lambda _: Shortfall(prior=_PRIOR))
    transitions: Transitions = uses(
        lambda self: Transitions(
            unit_states=True, roots=True, width=self.width, hidden=self.hidden, epochs=self.epochs, prior=_PRIOR
        )
    )

    def _signals(self, batch: Batch) -> Tensor:
        """Returns the kNN distance and those from the Gaussians, then the log surprise of each transition."""
        nearest = batch[self.gaussians]
        signals = [self.bank.kth_distance(batch, self.neighbour), nearest.distance]
        if self.relative:
            signals += [nearest.distance - nearest.background_distance, batch[self.shortfall]]
        return torch.column_stack([*signals, batch[self.transitions].clamp_min(1e-12).log()])

    def _summaries(self, batch: Batch) -> Tensor:
        signals, finals = z_score(self._signals(batch), self.signal_moments), 4 if self.relative else 2
        final = signals[:, 1:finals].sum(1).add(signals[:, 0], alpha=_NEIGHBOUR_WEIGHT)
        return torch.stack([final, _mean_term(signals[:, finals:])], 1)


def _mean_term(terms: Tensor) -> Tensor:
    return terms.mean(1) if terms.shape[1] else terms.new_zeros(terms.shape[0])
