"""The predictive normalised maximum likelihood measures how far one more training row could move the last layer."""

import math

import torch
from torch import Tensor

from trajkern.core.checks import warn_small_data
from trajkern.detectors.framework import Batch, Fitting, register, stored, uses
from trajkern.detectors.methods.softmax import LEAST_LOG, ComparesClasses
from trajkern.detectors.statistics.gaussians import FeatureMoments
from trajkern.detectors.statistics.head import LinearHead
from trajkern.ops import Mahalanobis


@register("pnml")
class Regret(ComparesClasses):
    """Scores minus the pNML regret of the head, on unit-length features. It has no settings."""

    head: LinearHead = uses(lambda _: LinearHead())
    moments: FeatureMoments = uses(lambda _: FeatureMoments(unit=True))
    leverage: Mahalanobis = stored()
    """This gives uᵀ(UᵀU)⁺u, for the matrix U of the unit training features."""

    def finish(self, fitting: Fitting) -> None:
        moments = self.moments.result()
        (mean, covariance), rows = moments.background(), int(moments.counts.sum())
        rtol = len(mean) * torch.finfo(torch.float64).eps
        self.leverage = Mahalanobis(torch.zeros_like(mean)[None], rows * covariance.addr_(mean, mean), rtol=rtol)
        if (rank := min(self.leverage.rank, rows)) < len(mean):
            warn_small_data(f"{rows} rows span {rank} of {len(mean)} dimensions, and pnml ignores the others")

    def evaluate(self, batch: Batch) -> Tensor:
        leverage = self.leverage.nearest(batch.unit_features)[0].float()[:, None]
        log_p = self.head(batch.unit_features.float()).log_softmax(1).clamp_min_(LEAST_LOG)
        p, scaled = log_p.exp(), log_p * (leverage / (1 + leverage))
        # The terms p / (p + (1 − p)·p^t) sum to just over 1, so each is taken less p, in a form that does not cancel.
        excess = -scaled.expm1() * (1 - p) * p / torch.addcmul(p, 1 - p, scaled.exp())
        return -excess.sum(1).log1p() / math.log(p.shape[1])
