"""KL matching measures how far the softmax is from the nearest of the classes' typical ones."""

import torch
from torch import Tensor

from trajkern.detectors.framework import Batch, Fitting, register, stored
from trajkern.detectors.methods.softmax import LEAST_LOG, ComparesClasses
from trajkern.detectors.statistics.moments import sum_by_class

_ROWS_PER_PASS = 1024


@register("klm")
class KlMatching(ComparesClasses):
    """Scores −min_k KL(p ‖ d_k), where d_k is the mean p of the `val` rows predicted as k. It has no settings."""

    needs = ("logits", "val")

    log_templates: Tensor = stored()
    """There is one row for each class that was ever predicted."""

    def finish(self, fitting: Fitting) -> None:
        logits = fitting.val.logits
        predicted, place, counts = logits.argmax(1).unique(return_inverse=True, return_counts=True)
        sums = logits.new_zeros(len(predicted), logits.shape[1], dtype=torch.float64)
        for chunk, places in zip(logits.split(_ROWS_PER_PASS), place.split(_ROWS_PER_PASS), strict=True):
            sum_by_class(sums, places, chunk.double().softmax(1))
        self.log_templates = (sums / counts[:, None]).clamp_min(torch.finfo(sums.dtype).tiny).log().float()

    def evaluate(self, batch: Batch) -> Tensor:
        log_p = batch.logits.log_softmax(1).float().clamp_min(LEAST_LOG)
        p = log_p.exp()
        return (p @ self.log_templates.T).amax(1) - (p * log_p).sum(1)
