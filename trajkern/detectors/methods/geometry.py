"""fDBD, NCI and GradNorm are closed forms in the feature vector and the head."""

import torch
from torch import Tensor

from trajkern.core.checks import check_choice, check_finite, check_positive
from trajkern.detectors.framework import Batch, Detector, Fitting, register, stored, uses
from trajkern.detectors.methods.softmax import ComparesClasses
from trajkern.detectors.statistics.head import FeatureMean, LinearHead

_LEAST_LENGTH = 1e-12


def boundary_closeness(weight: Tensor) -> Tensor:
    """Returns 1 / ‖w_i − w_j‖ for each pair of rows, or 0 where the two are equal and so have no boundary."""
    weight = weight.double()
    distances = torch.cdist(weight, weight)
    closeness = distances.reciprocal().where(distances > 1e-6 * weight.norm(dim=1), 0).float()
    return closeness.fill_diagonal_(0).nan_to_num_(posinf=0)


@register("fdbd")
class DecisionBoundaries(ComparesClasses):
    """Scores the summed distance to the boundaries with the other classes, over the distance to the training mean.

    Args:
        distance_as_normalizer: False divides by the feature vector's length instead.
    """

    grid = {"distance_as_normalizer": (True, False)}

    distance_as_normalizer: bool = True

    head: LinearHead = uses(lambda _: LinearHead())
    centre: FeatureMean = uses(lambda _: FeatureMean())
    closeness: Tensor = stored()

    def check_settings(self) -> None:
        check_choice("distance_as_normalizer", self.distance_as_normalizer, (True, False))

    def finish(self, fitting: Fitting) -> None:
        self.closeness = boundary_closeness(self.head.weight)

    def evaluate(self, batch: Batch) -> Tensor:
        logits = batch[self.head]
        top, winner = logits.max(1, keepdim=True)
        length = batch[self.centre] if self.distance_as_normalizer else batch.features.norm(dim=1).float()
        return ((top - logits) * self.closeness[winner[:, 0]]).sum(1) / length.clamp_min(_LEAST_LENGTH)


@register("nci")
class NeuralCollapse(Detector):
    """Scores how well the centred features align with the predicted class's weights: w_ĉ·unit(h − μ) + α·‖h‖₁.

    Args:
        alpha: The weight α of the features' L1 norm.
    """

    grid = {"alpha": (1e-4, 1e-3, 1e-2, 1e-1)}

    alpha: float = 1e-4

    head: LinearHead = uses(lambda _: LinearHead())
    centre: FeatureMean = uses(lambda _: FeatureMean())
    centre_logits: Tensor = stored()

    def check_settings(self) -> None:
        check_finite("alpha", self.alpha)

    def finish(self, fitting: Fitting) -> None:
        self.centre_logits = self.head(self.centre.mean[None])[0]

    def evaluate(self, batch: Batch) -> Tensor:
        top, winner = batch[self.head].max(1)
        # At the mean itself, the difference of logits is only rounding.
        length = batch[self.centre]
        alignment = ((top - self.centre_logits[winner]) / length).where(length > _LEAST_LENGTH, 0)
        return alignment + self.alpha * batch.features.abs().sum(1).float()


@register("gradnorm")
class GradNorm(ComparesClasses):
    """Scores the L1 norm of the gradient of −Σ log p by W, which is ‖h‖₁·Σ |C·p − 1| / T.

    Args:
        temperature: What the logits are divided by.
    """

    needs = ("features", "logits")

    temperature: float = 1.0

    def check_settings(self) -> None:
        check_positive("temperature", self.temperature)

    def evaluate(self, batch: Batch) -> Tensor:
        p = (batch.logits / self.temperature).softmax(1)
        return batch.features.abs().sum(1) * (p.shape[1] * p - 1).abs().sum(1) / self.temperature
