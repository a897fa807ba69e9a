"""ORA measures the angles between the features and the decision boundaries, seen from the centre of the data."""

import math

import torch
from torch import Tensor

from trajkern.core.checks import check_choice
from trajkern.detectors.framework import Batch, Fitting, accumulated, register, stored, uses
from trajkern.detectors.methods.geometry import boundary_closeness
from trajkern.detectors.methods.softmax import ComparesClasses
from trajkern.detectors.statistics.head import LinearHead
from trajkern.detectors.statistics.moments import ClassMeans

_LEAST_LENGTH = 1e-12


@register("ora")
class RelativeAngles(ComparesClasses):
    """Scores the angle between the features and their projection on a decision boundary, as a share of π.

    The angle is seen from the mean of the class means, which without labels is the training mean.

    Args:
        reduction: The score is the "max" or the "mean" of the angles, of which there is one for each class.
    """

    needs = ("features",)
    grid = {"reduction": ("max", "mean")}

    reduction: str = "max"

    head: LinearHead = uses(lambda _: LinearHead())
    sums: ClassMeans = accumulated(
        lambda _, fitting: ClassMeans(tuple(fitting.layout["features"]), fitting.device, fitting.class_index)
    )
    centre: Tensor = stored()
    centre_logits: Tensor = stored()
    closeness: Tensor = stored()

    def check_settings(self) -> None:
        check_choice("reduction", self.reduction, ("max", "mean"))

    def update(self, batch: Batch) -> None:
        self.sums.add(batch.features, batch.classes)

    def finish(self, fitting: Fitting) -> None:
        self.centre = self.sums.finish()[self.sums.counts > 0].mean(0).float()
        self.centre_logits = self.head(self.centre[None])[0]
        self.closeness = boundary_closeness(self.head.weight)

    def evaluate(self, batch: Batch) -> Tensor:
        logits, length = batch[self.head], (batch.features.float() - self.centre).norm(dim=1, keepdim=True)
        top, winner = logits.max(1, keepdim=True)
        # Distances are in units of the offset from the centre. At the centre itself every angle is 0.
        scale = self.closeness[winner[:, 0]] * length.reciprocal().where(length > _LEAST_LENGTH, 0)
        to_boundary = (top - logits) * scale
        along_normal = to_boundary - (self.centre_logits[winner] - self.centre_logits) * scale
        across = (1 - along_normal.square()).relu().sqrt()
        angles = torch.atan2(to_boundary * across, 1 - to_boundary * along_normal)
        return (angles.amax(1) if self.reduction == "max" else angles.mean(1)) / math.pi
