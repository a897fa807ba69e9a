"""Adaptive temperature scaling divides the top logit by a temperature that rises with unusual activations."""

import torch
from torch import Tensor

from trajkern.core.checks import warn_unsuitable
from trajkern.detectors.framework import Batch, Fitting, register, stored
from trajkern.detectors.methods.maps import MapDetector
from trajkern.models.readings import MeanActivation
from trajkern.ops.select import count_at_most

_LEAST_TEMPERATURE = 1e-3


@register("ats")
class AdaptiveTemperature(MapDetector):
    """Scores the top logit, divided by a temperature that rises when the blocks' mean activations are unusual.

    The temperature is Fisher's −2·Σ log p, over each block's two-sided p-value. It has no settings.
    """

    needs = ("logits",)

    levels: Tensor = stored()
    """This (blocks, N) tensor holds the training rows' mean activations, in ascending order."""

    @property
    def reading(self) -> MeanActivation:
        return MeanActivation()

    def start(self, fitting: Fitting) -> None:
        self._levels: list[Tensor] = []

    def update(self, batch: Batch) -> None:
        self._levels.append(torch.cat(self.summaries(batch), 1))

    def finish(self, fitting: Fitting) -> None:
        self.levels = torch.cat(self._levels).T.contiguous().sort().values
        if fitting.sample.logits.amax(1).median() < 0:
            warn_unsuitable("most top logits are negative, so ats's temperature raises the scores of unusual inputs")

    def evaluate(self, batch: Batch) -> Tensor:
        count = self.levels.shape[1]
        ranks = count_at_most(self.levels, torch.cat(self.summaries(batch), 1).T.contiguous())
        p_values = (2 * ranks.minimum(count - ranks) / count).clamp_min(1 / (count + 1))
        return batch.logits.amax(1) / (-2 * p_values.log().sum(0)).clamp_min(_LEAST_TEMPERATURE)
