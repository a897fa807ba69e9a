"""The weighted energy of virtual outlier synthesis has a weight for each class, which is learnt with the model."""

import torch
from torch import Tensor

from trajkern.core.errors import MissingInputError
from trajkern.detectors.framework import Batch, Detector, Fitting, register, stored
from trajkern.detectors.framework.given_array import GivenArray, given_array
from trajkern.detectors.methods.softmax import energy

_SAFE_LOG = 60


@register("weighted-ebo")
class WeightedEnergy(Detector):
    """Scores log Σ max(v, 0)·exp(z), for the logits z and the weights v.

    Args:
        weights: The weight of each logit, as an array, a list or the path of an .npy file. It must be given.
    """

    needs = ("logits",)
    required_settings = ("weights",)
    condition = "it needs the weights that were learnt with the model, one for each logit"

    weights: GivenArray | None = None

    log_weights: Tensor = stored()

    def check_settings(self) -> None:
        vars(self)["weights"] = weights = given_array("weights", self.weights, ("classes",))
        if weights is not None and weights.values.max() <= 0:
            raise ValueError("weights must have a value above 0, or every score would be −∞")

    def start(self, fitting: Fitting) -> None:
        self.check_required_settings()
        assert self.weights is not None
        if fitting.head_is_fitted:
            raise MissingInputError(
                "weighted-ebo's weights belong to the model's own logits, but a head was fitted: pass fit_head=False"
            )
        if (count := len(self.weights.values)) != (columns := fitting.layout["logits"][0]):
            raise MissingInputError(f"weighted-ebo has {count} weights, but there are {columns} logits")
        self.log_weights = self.weights.values.relu().log().to(fitting.device)

    def evaluate(self, batch: Batch) -> Tensor:
        logits = batch.logits
        if logits.is_cpu and not torch.compiler.is_compiling():
            # Where it neither overflows nor vanishes, the plain sum takes half the passes. A GPU would have to wait.
            plain = (logits.exp() @ self.log_weights.exp().to(logits.dtype)).log_()
            if (is_safe := plain.abs() < _SAFE_LOG).all():
                return plain
            return plain.where(is_safe, energy(logits + self.log_weights))
        return energy(logits + self.log_weights)
