"""The simplified Hopfield energy compares a feature vector with a stored pattern of its predicted class."""

import torch
from torch import Tensor

from trajkern.core.checks import check_choice, warn_small_data
from trajkern.detectors.framework import Batch, Component, Detector, Fitting, register, stored, uses
from trajkern.detectors.methods.softmax import best_known
from trajkern.detectors.statistics.moments import sum_by_class
from trajkern.trajectory import unit


class Patterns(Component, kind="patterns"):
    """This component evaluates to the mean correctly classified training feature of the predicted class."""

    needs = ("features", "logits", "labels")

    means: Tensor = stored()
    known: Tensor = stored()

    def start(self, fitting: Fitting) -> None:
        (self._columns,), (width,) = fitting.layout["logits"], fitting.layout["features"]
        # The correct rows of each class, then its other rows.
        self._sums = torch.zeros(2 * self._columns, width, dtype=torch.float64, device=fitting.device)
        self._counts = torch.zeros(2 * self._columns, dtype=torch.int64, device=fitting.device)

    def update(self, batch: Batch) -> None:
        labels = batch.label_columns(self._columns)
        slots = labels + self._columns * (batch.logits.max(1).indices != labels)
        sum_by_class(self._sums, slots, batch.features.double())
        self._counts += slots.bincount(minlength=len(self._counts))

    def finish(self, fitting: Fitting) -> None:
        right, wrong = (self._sums / self._counts.clamp_min(1)[:, None]).float().chunk(2)
        has_right, has_wrong = (self._counts > 0).chunk(2)
        self.means, self.known = right.where(has_right[:, None], wrong), has_right | has_wrong
        if count := int((self.known & ~has_right).sum()):
            warn_small_data(f"{count} classes have no correctly classified row, so all their rows make their patterns")

    def evaluate(self, batch: Batch) -> Tensor:
        return self.means[best_known(batch.logits, self.known)]


@register("she")
class HopfieldEnergy(Detector):
    """Scores the similarity of the features to the mean correctly classified ones of the predicted class.

    Args:
        metric: The similarity is "inner_product", "cosine", or minus the "euclidean" distance.
    """

    metric: str = "inner_product"

    patterns: Patterns = uses(lambda _: Patterns())

    def check_settings(self) -> None:
        check_choice("metric", self.metric, ("inner_product", "euclidean", "cosine"))

    def evaluate(self, batch: Batch) -> Tensor:
        patterns = batch[self.patterns]
        if self.metric == "euclidean":
            return -(batch.features - patterns).norm(dim=1)
        return (batch.unit_features * unit(patterns) if self.metric == "cosine" else batch.features * patterns).sum(1)
