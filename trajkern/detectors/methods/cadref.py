"""CARef and CADRef measure the relative error between the features and the mean ones of the predicted class."""

import torch
from torch import Tensor

from trajkern.core.checks import check_choice, warn_unsuitable
from trajkern.detectors.framework import Batch, Detector, Fitting, register, stored, uses
from trajkern.detectors.methods.logits import log_terms
from trajkern.detectors.methods.softmax import best_known, energy, max_softmax
from trajkern.detectors.statistics.head import LinearHead
from trajkern.detectors.statistics.moments import ClassMeans

_LEAST_LENGTH = 1e-12
_LEAST_SHARE_OF_MEAN = 1e-3
"""A logit score counts as at least this share of its mean, as one below 0 would turn an error into a reward."""
_MOST_ROWS_AT_FLOOR = 0.01
_GEN_GAMMA = 0.1


@register("cadref")
class RelativeError(Detector):
    """Scores minus the features' relative L1 error from the mean training ones that are predicted as their class.

    The part of the error that raises the top logit is divided by the input's logit score, and the rest by its mean.

    Args:
        logit_score: The logit score is the "energy", "mls", "msp" or "gen". "none" leaves the error whole, as CARef.
    """

    needs = ("features", "logits")

    logit_score: str = "energy"

    head: LinearHead = uses(lambda _: LinearHead())
    means: Tensor = stored()
    known: Tensor = stored()
    mean_score: float | None = stored()
    """This is the training mean of the logit score, or None if the error is left whole."""

    def check_settings(self) -> None:
        check_choice("logit_score", self.logit_score, ("energy", "mls", "msp", "gen", "none"))

    def start(self, fitting: Fitting) -> None:
        self._means = ClassMeans(tuple(fitting.layout["features"]), fitting.device)
        self._scores: list[Tensor] = []

    def update(self, batch: Batch) -> None:
        self._means.add(batch.features, batch.logits.argmax(1))
        self._scores.append(self._logit_scores(batch.logits))

    def finish(self, fitting: Fitting) -> None:
        self.head.check_columns(fitting)
        missing = len(self.head.weight) - len(self._means.counts)
        self.means = torch.nn.functional.pad(self._means.finish(), (0, 0, 0, missing)).float()
        self.known = torch.nn.functional.pad(self._means.counts, (0, missing)) > 0
        self.mean_score = None if self.logit_score == "none" else self._checked_mean(torch.cat(self._scores).double())

    def evaluate(self, batch: Batch) -> Tensor:
        features, winners = batch.features.float(), best_known(batch.logits, self.known)
        errors, length = features - self.means[winners], features.abs().sum(1).clamp_min(_LEAST_LENGTH)
        if self.mean_score is None:
            return -errors.abs().sum(1) / length
        errors = errors * self.head.weight[winners].sign()
        scores = self._logit_scores(batch.logits).float().clamp_min(_LEAST_SHARE_OF_MEAN * self.mean_score)
        return (errors.clamp_max(0).sum(1) / self.mean_score - errors.relu().sum(1) / scores) / length

    def _logit_scores(self, logits: Tensor) -> Tensor:
        if self.logit_score == "gen":
            count = min(max(10, logits.shape[1] // 10), logits.shape[1])
            return (_GEN_GAMMA * log_terms(logits, count)).exp().sum(1).clamp_min(_LEAST_LENGTH).reciprocal()
        if self.logit_score == "msp":
            return max_softmax(logits)
        return logits.amax(1) if self.logit_score == "mls" else energy(logits)

    def _checked_mean(self, scores: Tensor) -> float | None:
        mean, advice = float(scores.mean()), 'logit_score="msp" is always above 0'
        if mean <= 0:
            warn_unsuitable(f"cadref cannot divide by a mean {self.logit_score} below 0, so it scores CARef: {advice}")
            return None
        if (share := float((scores <= 0).double().mean())) > _MOST_ROWS_AT_FLOOR:
            warn_unsuitable(
                f"the {self.logit_score} of {share:.0%} of the training rows is below 0, and cadref scores such "
                f"inputs as far out of distribution: {advice}"
            )
        return mean
