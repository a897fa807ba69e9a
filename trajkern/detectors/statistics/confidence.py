"""Reads how sure a model's own head is, where that head predicts the labels."""

import torch
from torch import Tensor

from trajkern.core.checks import warn_unsuitable
from trajkern.detectors.framework import Batch, Component, Fitting, accumulated, stored
from trajkern.detectors.statistics.agreement import HeadAgreement

_FEW_LOGITS = 256
_EXPONENT, _MOST_RIVALS = 0.1, 100


class HeadDoubt(Component, kind="head-doubt"):
    """This component evaluates to Σ (q / max q)^0.1 over the largest softmax probabilities q, much as GEN does.

    It evaluates to None if the fit found no use for the logits, or if a batch comes without them.
    """

    optional = ("logits",)

    agreement: HeadAgreement = accumulated(lambda _, fitting: HeadAgreement(fitting.class_index))
    logit_count: int = stored()
    """This is 0 if the logits are not read."""

    def update(self, batch: Batch) -> None:
        self.agreement.add(batch.acts)

    def finish(self, fitting: Fitting) -> None:
        count, held_out = self.agreement.logit_count, fitting.val.acts.logits
        given = count > 1 and held_out is not None and held_out.shape[1] == count and not fitting.head_is_fitted
        self.logit_count = count if given and self.agreement.finish() else 0

    def held_out_fields(self, batch: Batch) -> dict[str, list[Tensor]]:
        """Keeps logits that are not read only if they are few. More classes may yet make them useful."""
        logits, may_be_read = batch.acts.logits, vars(self).get("logit_count", 1) > 0
        return {"logits": [logits]} if logits is not None and (may_be_read or logits.shape[1] <= _FEW_LOGITS) else {}

    def evaluate(self, batch: Batch) -> Tensor | None:
        return None if (logits := self.logits_in(batch)) is None else self.of(logits)

    def logits_in(self, batch: Batch) -> Tensor | None:
        """Returns the logits if they are to be read."""
        if not self.logit_count:
            return None
        if batch.acts.logits is None or batch.logits.shape[1] != self.logit_count:
            warn_unsuitable(
                f"the detector was fitted with {self.logit_count} logits, which these activations lack, so the scores "
                "leave out the head's confidence, and a threshold may not hold: pass the logits, or fit without them"
            )
            return None
        return batch.logits

    def of(self, logits: Tensor) -> Tensor:
        """Computes the result in a form that can be part of a `fused` method."""
        top = logits.float().topk(min(_MOST_RIVALS, self.logit_count), sorted=False).values
        # The largest term is 1, or NaN for a logit of +∞, which gets the row rejected.
        return (((top - top.amax(1, keepdim=True)) * _EXPONENT).exp().sum(1, dtype=torch.float64) - 1).float()
