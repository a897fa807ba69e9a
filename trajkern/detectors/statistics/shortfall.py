"""Measures how far an input falls short of its class, on the way there from the centre of all classes."""

import torch
from torch import Tensor

from trajkern.detectors.framework import Batch, Component, Fitting, stored, uses
from trajkern.detectors.statistics.gaussians import Gaussians
from trajkern.ops.mahalanobis.whitening import discriminants

_SHORTEST_AXIS = 0.25
"""Squared lengths are floored at this share of their median, as a class near the centre would give only noise."""


class Shortfall(Component, kind="shortfall"):
    """This component evaluates to 0 at the mean of the nearest class c, and to 1 at the centre μ of all classes.

    The value is (μ_c − x)ᵀΣ⁻¹(μ_c − μ) / (μ_c − μ)ᵀΣ⁻¹(μ_c − μ). An input of an unknown class tends to fall short
    of the mean, which a distance cannot tell from a step past it.
    """

    prior: float

    gaussians: Gaussians = uses(lambda self: Gaussians(unit=True, prior=self.prior))
    axes: Tensor = stored()
    """This (C, 2, D) tensor holds each class's mean, and the vector that measures the way to it."""

    def finish(self, fitting: Fitting) -> None:
        state = self.gaussians.op.state_dict()
        _, weights, lengths = discriminants(state["means"], state["factor"], None)
        lengths = lengths.clamp_min(_SHORTEST_AXIS * lengths.median())
        self.axes = torch.stack([state["means"], weights / (-2 * lengths.where(lengths > 0, 1)[:, None])], 1).float()

    def evaluate(self, batch: Batch) -> Tensor:
        means, directions = self.axes[batch[self.gaussians].classes].unbind(1)
        return ((means - batch.unit_features) * directions).sum(1)
