"""Reads how sure a model's own head is, where that head predicts the labels."""

import torch
from torch import Tensor

from trajkern.core.checks import warn_unsuitable
from trajkern.detectors.framework import Batch, Component, Fitting, stored
from trajkern.detectors.statistics.agreement import HeadAgreement


class HeadDoubt(Component, kind="head-doubt"):
    """This component evaluates to two columns: minus the largest logit, and minus its lead over the second.

    It evaluates to None if the fit found no use for the logits, or if a batch comes without them.
    """

    optional = ("logits",)

    logit_count: int = stored()
    """This is 0 if the logits are not read."""

    def start(self, fitting: Fitting) -> None:
        self._agreement = HeadAgreement()

    def update(self, batch: Batch) -> None:
        self._agreement.add(batch.acts)

    def finish(self, fitting: Fitting) -> None:
        count, held_out = self._agreement.logit_count, fitting.val.acts.logits
        given = count > 1 and held_out is not None and held_out.shape[1] == count and not fitting.head_is_fitted
        self.logit_count = count if given and self._agreement.finish() else 0

    def evaluate(self, batch: Batch) -> Tensor | None:
        if not self.logit_count:
            return None
        if batch.acts.logits is None or batch.logits.shape[1] != self.logit_count:
            warn_unsuitable(
                f"the detector was fitted with {self.logit_count} logits, which these activations lack, so the scores "
                "leave out the head's confidence, and a threshold may not hold: pass the logits, or fit without them"
            )
            return None
        first, second = batch.logits.float().topk(2).values.unbind(1)
        return torch.stack([-first, second - first], 1)
