"""The energy after the feature or the head is reshaped: ReAct, ASH, SCALE and DICE."""

import warnings

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear

from trajkern.core.checks import check_choice, check_percentile
from trajkern.core.errors import TooLittleDataError, UnsuitableDataWarning
from trajkern.detectors.framework import Batch, Detector, Fitting, register, stored, uses
from trajkern.detectors.methods.softmax import energy
from trajkern.detectors.statistics.head import FeatureMean, LinearHead
from trajkern.ops.select import kth_largest

_MOST_NEGATIVE_SHARE = 0.05
_LARGEST_RATIO = 60
"""The exponential of a larger one would overflow the logits."""


class Shaping(Detector):
    percentile: float = 90.0

    head: LinearHead = uses(lambda _: LinearHead())

    def check_settings(self) -> None:
        check_percentile("percentile", self.percentile)

    def percentile_of(self, values: Tensor) -> float:
        # torch.quantile refuses more than 16 million values.
        return float(np.percentile(values.cpu().numpy(), self.percentile))


@register("react")
class ReAct(Shaping):
    """Features are clipped at a percentile of all of `val`'s."""

    needs = ("val",)
    grid = {"percentile": (70, 80, 85, 90, 95, 99)}

    threshold: float = stored()

    def finish(self, fitting: Fitting) -> None:
        self.threshold = self.percentile_of(fitting.val.features)

    def evaluate(self, batch: Batch) -> Tensor:
        return energy(self.head(batch.features.clamp_max(self.threshold)))


@register("dice")
class Dice(Shaping):
    """Only the weights whose mean contribution is above a percentile stay."""

    grid = {"percentile": (10, 30, 50, 70, 90)}

    centre: FeatureMean = uses(lambda _: FeatureMean())
    sparse_weight: Tensor = stored()

    def finish(self, fitting: Fitting) -> None:
        contributions = self.head.weight * self.centre.mean
        self.sparse_weight = self.head.weight.where(contributions > self.percentile_of(contributions), 0)

    def evaluate(self, batch: Batch) -> Tensor:
        return energy(linear(batch.features.float(), self.sparse_weight, self.head.bias))


class TopFeatures(Shaping):
    """Works on each row's features above the percentile."""

    grid = {"percentile": (65, 70, 75, 80, 85, 90, 95)}

    kept: int = stored()

    def finish(self, fitting: Fitting) -> None:
        features = fitting.sample.features
        width = features.shape[1]
        self.kept = width - round(width * self.percentile / 100)
        if self.kept == 0:
            raise TooLittleDataError(f"percentile = {self.percentile} keeps none of the {width} features")
        if -features.clamp_max(0).sum() > _MOST_NEGATIVE_SHARE * features.abs().sum():
            warnings.warn(
                f"{self.name} presumes features that are not negative, as after a ReLU, and is known to fail on "
                "signed ones like these: prefer mdspp, knn or default",
                UnsuitableDataWarning,
                stacklevel=2,
            )

    def ratio(self, features: Tensor, least_kept: Tensor) -> Tensor:
        top_sum = (features - least_kept).relu_().sum(1, keepdim=True) + self.kept * least_kept
        return sum_ratio(features.sum(1, keepdim=True), top_sum)


def sum_ratio(total: Tensor, top_sum: Tensor) -> Tensor:
    """It is 1 where the largest features sum to 0."""
    return (total / top_sum).where(top_sum != 0, 1).clamp_max(_LARGEST_RATIO)


@register("ash")
class Ash(TopFeatures):
    """The other features are pruned. The kept ones are made equal (b), stay (p), or are scaled up (s)."""

    variant: str = "b"

    def check_settings(self) -> None:
        super().check_settings()
        check_choice("variant", str(self.variant).lower(), ("b", "p", "s"))

    def evaluate(self, batch: Batch) -> Tensor:
        features, variant = batch.features.float(), self.variant.lower()
        least_kept = kth_largest(features, self.kept)
        # Among equal features the lower index stays, on every device.
        above, equal = (features - least_kept).sign_().relu_(), (features == least_kept).float()
        room = self.kept - above.sum(1, keepdim=True)
        mask = above.addcmul_(equal, equal.cumsum(1).le_(room))
        if variant == "b":
            return energy(self.head(mask.mul_(features.sum(1, keepdim=True) / self.kept)))
        pruned = mask.mul_(features)
        return energy(self.head(pruned if variant == "p" else pruned.mul_(self.ratio(features, least_kept).exp())))


@register("scale")
class Scale(TopFeatures):
    """ASH-S's scaling, with no pruning."""

    percentile: float = 85.0

    def evaluate(self, batch: Batch) -> Tensor:
        features = batch.features.float()
        scale = self.ratio(features, kth_largest(features, self.kept)).exp()
        return energy(torch.addcmul(self.head.bias, scale, self.head.unbiased(batch)))
