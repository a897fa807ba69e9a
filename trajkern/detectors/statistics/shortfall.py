"""How far an input falls short of its class, on the way there from the centre of all classes."""

import torch
from torch import Tensor

from trajkern.detectors.framework import Batch, Component, Fitting, stored, uses
from trajkern.detectors.statistics.gaussians import Gaussians
from trajkern.ops.mahalanobis.whitening import discriminants

_SHORTEST_AXIS = 0.25
"""Of the median squared length. A class near the centre has no direction, and would give only noise."""


class Shortfall(Component, kind="shortfall"):
    """(μ_c − x)ᵀΣ⁻¹(μ_c − μ) / (μ_c − μ)ᵀΣ⁻¹(μ_c − μ) for the nearest class c: 0 at its mean, 1 at the centre μ.

    A distance counts a step past the mean like a step short of it. An input of an unknown class falls short.
    """

    prior: float

    gaussians: Gaussians = uses(lambda self: Gaussians(unit=True, prior=self.prior))
    axes: Tensor = stored()
    """(C, 2, D): each class's mean, and the vector that measures the way to it."""

    def finish(self, fitting: Fitting) -> None:
        state = self.gaussians.op.state_dict()
        _, weights, lengths = discriminants(state["means"], state["factor"], None)
        lengths = lengths.clamp_min(_SHORTEST_AXIS * lengths.median())
        self.axes = torch.stack([state["means"], weights / (-2 * lengths.where(lengths > 0, 1)[:, None])], 1).float()

    def evaluate(self, batch: Batch) -> Tensor:
        means, directions = self.axes[batch[self.gaussians].classes].unbind(1)
        return ((means - batch.unit_features) * directions).sum(1)
