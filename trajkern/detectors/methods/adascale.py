"""AdaSCALE applies SCALE at a percentile that falls as the top features react more to a small perturbation."""

from itertools import combinations

import torch
from torch import Tensor

from trajkern.core.checks import check_choice, check_percentile, warn_unsuitable
from trajkern.detectors.framework import Batch, Component, Detector, Fitting, register, stored, uses
from trajkern.detectors.methods.shaping import sum_ratio
from trajkern.detectors.methods.softmax import energy
from trajkern.detectors.statistics.head import LinearHead
from trajkern.models.readings import AdaScalePerturbation, Reading

_FEWEST_FEATURES = 20
"""The shift is measured on the largest one in this many features."""


class FeatureShift(Component, kind="feature-shift"):
    """This component measures how far a perturbation of the input shifts its largest features.

    It evaluates to the share of `val` whose shift is no larger, and to the running sums of the sorted features.
    """

    needs = ("features", "val")

    val_shifts: Tensor = stored()

    def own_readings(self) -> tuple[Reading, ...]:
        return (AdaScalePerturbation(),)

    def finish(self, fitting: Fitting) -> None:
        self.val_shifts = self._shifts(fitting.val)[0].sort().values

    def evaluate(self, batch: Batch) -> tuple[Tensor, Tensor]:
        shifts, descending = self._shifts(batch)
        ranks = torch.searchsorted(self.val_shifts, shifts, right=True)
        return ranks.double() / len(self.val_shifts), descending.relu().cumsum(1)

    def _shifts(self, batch: Batch) -> tuple[Tensor, Tensor]:
        descending, order = batch.features.float().sort(dim=1, descending=True, stable=True)
        many, few = order.shape[1] // _FEWEST_FEATURES, order.shape[1] // 100
        moved = batch.reading(AdaScalePerturbation())[0].gather(1, order[:, :many])
        return moved.relu().sum(1) + 10 * (descending[:, :few] - moved[:, :few]).abs().sum(1), descending


@register("adascale")
class AdaScale(Detector):
    """Scores the energy after scaling by SCALE's ratio r, at a percentile that is chosen for each input.

    Args:
        variant: "a" scales the features, giving exp(r)·Wh + b, and "l" the logits, giving r²·z.
        percentiles: The percentiles for the inputs whose features shift most and least.
    """

    grid = {"percentiles": tuple(combinations((60, 65, 70, 75, 80, 85, 90, 95, 99), 2))}

    variant: str = "a"
    percentiles: tuple[float, float] = (75.0, 85.0)

    head: LinearHead = uses(lambda _: LinearHead())
    shift: FeatureShift = uses(lambda _: FeatureShift())

    def check_settings(self) -> None:
        check_choice("variant", str(self.variant).lower(), ("a", "l"))
        pair = self.percentiles if isinstance(self.percentiles, tuple) else ()
        for percentile in pair:
            check_percentile("each of percentiles", percentile)
        if len(pair) != 2 or self.percentiles[0] > self.percentiles[1]:
            raise ValueError(
                f"percentiles must be a lower and an upper one, such as (75, 85), not {self.percentiles!r}"
            )

    def finish(self, fitting: Fitting) -> None:
        features = fitting.val.features
        width, inactive = features.shape[1], int((features <= 0).sum(1).median())
        if width < _FEWEST_FEATURES:
            warn_unsuitable(
                f"adascale cannot adapt on {width} features, as it watches the largest 5% of them, which is none: "
                "every input gets the lower percentile, as in scale"
            )
        elif inactive >= round(width * self.percentiles[1] / 100):
            # A search fits many percentiles, so the message names only what holds for all that it concerns.
            share = 100 * inactive // width
            warn_unsuitable(
                f"adascale cannot adapt at percentiles up to {share}: in most inputs {share}% of the features are not "
                "above 0, so the ratio r is 1 there, as in scale. Higher percentiles do adapt"
            )

    def evaluate(self, batch: Batch) -> Tensor:
        (share, sums), (low, high) = batch[self.shift], self.percentiles
        width = sums.shape[1]
        kept = (width - (width * (low + (1 - share) * (high - low)) / 100).round().long()).clamp_min(1)
        ratio = sum_ratio(sums[:, -1:], sums.gather(1, kept[:, None] - 1))
        if self.variant.lower() == "l":
            return energy(ratio.square() * batch[self.head])
        return energy(torch.addcmul(self.head.bias, ratio.exp(), self.head.unbiased(batch)))
