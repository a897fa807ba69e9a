"""The detector to use when there is no reason to choose another."""

import torch
from torch import Tensor

from trajkern.detectors.base import Detector
from trajkern.detectors.batch import Batch
from trajkern.detectors.checks import check_count, check_finite
from trajkern.detectors.fitting import Fitting
from trajkern.detectors.gaussians import Gaussians
from trajkern.detectors.knn import FeatureBank
from trajkern.detectors.part import stored, uses
from trajkern.detectors.registry import register
from trajkern.detectors.standardise import mean_and_spread, z_score
from trajkern.detectors.surprise import Transitions


# Files name the recipe, not `default`. A better recipe is a new class that takes over the name; this one stays.
@register("default")
class GatedSurprise(Detector, kind="gated-surprise"):
    """−(S + max(T − gate, 0)): surprise finds far OOD and is noise on near OOD, so it speaks only when unusual.

    S = z(z(relative Mahalanobis++) + z(kNN)) and T = z(mean over transitions of z(log surprise)).
    """

    needs = ("val",)

    k: int | None = None
    """None means 10."""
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

    @property
    def name(self) -> str:
        return "default"

    def check_settings(self) -> None:
        check_finite("gate", self.gate)
        if self.k is not None:
            check_count("k", self.k)

    def finish(self, fitting: Fitting) -> None:
        self.neighbour = self.bank.neighbour(self.k, default=10)
        self.relative = fitting.class_count > 1  # with one class, the relative distance is always 0
        self.signal_moments = mean_and_spread(self._signals(fitting.val))
        self.summary_moments = mean_and_spread(self._summaries(fitting.val))

    def announce(self, batch: Batch) -> None:
        batch.requests[self.bank].add(self.neighbour)

    def evaluate(self, batch: Batch) -> Tensor:
        final, path = z_score(self._summaries(batch), self.summary_moments).unbind(1)
        return -(final + (path - self.gate).relu())

    def _signals(self, batch: Batch) -> Tensor:
        """Two distances, then the log surprise of each transition. All are higher for OOD."""
        nearest = batch[self.gaussians]
        gaussian = nearest.distance - nearest.background_distance if self.relative else nearest.distance
        neighbour = self.bank.kth_distance(batch, self.neighbour)
        return torch.column_stack([gaussian, neighbour, batch[self.transitions].clamp_min(1e-12).log()])

    def _summaries(self, batch: Batch) -> Tensor:
        signals = z_score(self._signals(batch), self.signal_moments)
        return torch.stack([signals[:, :2].sum(1), signals[:, 2:].mean(1)], 1)
