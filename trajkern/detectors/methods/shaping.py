"""ReAct, ASH, SCALE and DICE score the energy after they reshape the features or the head."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear

from trajkern.core.checks import check_choice, check_percentile, warn_unsuitable
from trajkern.core.errors import TooLittleDataError
from trajkern.detectors.framework import Batch, Detector, Fitting, register, stored, uses
from trajkern.detectors.methods.softmax import energy
from trajkern.detectors.statistics.head import FeatureMean, LinearHead
from trajkern.ops.select import kth_largest

_MOST_NEGATIVE_SHARE = 0.05
_LARGEST_RATIO = 60
"""The exponential of a larger ratio would overflow the logits."""


class Shaping(Detector):
    """This base declares the head, and the percentile at which a subclass reshapes it or the features."""

    percentile: float = 90.0

    head: LinearHead = uses(lambda _: LinearHead())

    def check_settings(self) -> None:
        check_percentile("percentile", self.percentile)

    def percentile_of(self, values: Tensor) -> float:
        # torch.quantile refuses more than 16 million values.
        return float(np.percentile(values.cpu().numpy(), self.percentile))


@register("react")
class ReAct(Shaping):
    """Scores the energy after the features are clipped from above.

    Args:
        percentile: The features are clipped at this percentile of all the entries of `val`.
    """

    needs = ("val",)
    grid = {"percentile": (70, 80, 85, 90, 95, 99)}

    threshold: float = stored()

    def finish(self, fitting: Fitting) -> None:
        self.threshold = self.percentile_of(fitting.val.features)

    def evaluate(self, batch: Batch) -> Tensor:
        return energy(self.head(batch.features.clamp_max(self.threshold)))


@register("dice")
class Dice(Shaping):
    """Scores the energy of a head that keeps only the weights which contribute most on the mean training feature.

    Args:
        percentile: A weight is kept if its contribution is above this percentile.
    """

    grid = {"percentile": (10, 30, 50, 70, 90)}

    centre: FeatureMean = uses(lambda _: FeatureMean())
    sparse_weight: Tensor = stored()

    def finish(self, fitting: Fitting) -> None:
        contributions = self.head.weight * self.centre.mean
        self.sparse_weight = self.head.weight.where(contributions > self.percentile_of(contributions), 0)

    def evaluate(self, batch: Batch) -> Tensor:
        return energy(linear(batch.features.float(), self.sparse_weight, self.head.bias))


class TopFeatures(Shaping):
    """This base counts the features of a row that are above the percentile, and warns about signed features."""

    grid = {"percentile": (65, 70, 75, 80, 85, 90, 95)}

    kept: int = stored()

    def finish(self, fitting: Fitting) -> None:
        features = fitting.sample.features
        width = features.shape[1]
        self.kept = count_above(self.percentile, width)
        if self.kept == 0:
            raise TooLittleDataError(f"percentile = {self.percentile} keeps none of the {width} features")
        if -features.clamp_max(0).sum() > _MOST_NEGATIVE_SHARE * features.abs().sum():
            warn_unsuitable(
                f"{self.name} presumes features that are not negative, as after a ReLU, and is known to fail on "
                "signed ones like these: prefer mdspp, knn or default"
            )

    def ratio(self, features: Tensor, least_kept: Tensor) -> Tensor:
        """Returns each row's sum, over the sum of its kept features."""
        top_sum = (features - least_kept).relu_().sum(1, keepdim=True) + self.kept * least_kept
        return sum_ratio(features.sum(1, keepdim=True), top_sum)


def count_above(percentile: float, width: int) -> int:
    """Returns how many of `width` features lie above the percentile."""
    return width - round(width * percentile / 100)


def sum_ratio(total: Tensor, top_sum: Tensor) -> Tensor:
    """Returns `total / top_sum`, capped, or 1 where the largest features sum to 0."""
    return (total / top_sum).where(top_sum != 0, 1).clamp_max(_LARGEST_RATIO)


@register("ash")
class Ash(TopFeatures):
    """Scores the energy after each row's smaller features are set to zero.

    Args:
        percentile: Each row's features above this percentile are the ones that stay.
        variant: The features that stay are made equal ("b"), left as they are ("p"), or scaled up ("s").
    """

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
    """Scores the energy after the features are scaled by exp(r), for r the ratio of their sum to that of the largest.

    Args:
        percentile: Each row's features above this percentile are the ones that count as the largest.
    """

    percentile: float = 85.0

    def evaluate(self, batch: Batch) -> Tensor:
        features = batch.features.float()
        scale = self.ratio(features, kth_largest(features, self.kept)).exp()
        return energy(torch.addcmul(self.head.bias, scale, self.head.unbiased(batch)))
