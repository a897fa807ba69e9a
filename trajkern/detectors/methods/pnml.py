"""The predictive normalised maximum likelihood measures how far one more training row could move the last layer."""

import math

import torch
from torch import Tensor

from trajkern.core.checks import warn_small_data
from trajkern.detectors.framework import Batch, Fitting, accumulated, register, stored, uses
from trajkern.detectors.methods.softmax import LEAST_LOG, ComparesClasses
from trajkern.detectors.statistics.head import LinearHead
from trajkern.detectors.statistics.moments import cached_blocks
from trajkern.ops import Mahalanobis

_BAND = 256


@register("pnml")
class Regret(ComparesClasses):
    """Scores minus the pNML regret of the head, on unit-length features. It has no settings."""

    head: LinearHead = uses(lambda _: LinearHead())
    products: Tensor = accumulated(
        lambda _, fitting: torch.zeros(2 * fitting.layout["features"], dtype=torch.float64, device=fitting.device)
    )
    """Its upper triangle is that of UᵀU, for the matrix U of the unit training features."""
    leverage: Mahalanobis = stored()
    """This gives uᵀ(UᵀU)⁺u."""

    def update(self, batch: Batch) -> None:
        for rows in map(Tensor.double, cached_blocks(batch.unit_features)):
            for first in range(0, rows.shape[1], _BAND):
                band = slice(first, first + _BAND)
                self.products[band, first:].addmm_(rows[:, band].T, rows[:, first:])

    def finish(self, fitting: Fitting) -> None:
        width, whole = len(self.products), self.products.triu() + self.products.triu(1).T
        self.leverage = Mahalanobis(whole.new_zeros(1, width), whole, rtol=width * torch.finfo(torch.float64).eps)
        if (rank := min(self.leverage.rank, fitting.rows)) < width:
            warn_small_data(f"{fitting.rows} rows span {rank} of {width} dimensions, and pnml ignores the others")

    def evaluate(self, batch: Batch) -> Tensor:
        leverage = self.leverage.nearest(batch.unit_features)[0].float()[:, None]
        log_p = self.head(batch.unit_features.float()).log_softmax(1).clamp_min_(LEAST_LOG)
        p, scaled = log_p.exp(), log_p * (leverage / (1 + leverage))
        # The terms p / (p + (1 − p)·p^t) sum to just over 1, so each is taken less p, in a form that does not cancel.
        excess = -scaled.expm1() * (1 - p) * p / torch.addcmul(p, 1 - p, scaled.exp())
        return -excess.sum(1).log1p() / math.log(p.shape[1])
