"""Calibrates each predicted class on its own samples, which is Mondrian conformal prediction."""

import numpy as np
import torch
from torch import Tensor

from trajkern.core.activations import Labels
from trajkern.core.errors import MissingInputError
from trajkern.detectors.framework.batch import rejecting_bad_rows
from trajkern.ops import fused
from trajkern.ops.select import count_at_most
from trajkern.pipeline.calibration import Calibration
from trajkern.pipeline.promise import Promise, check_class_counts, needed_in_each, p_values_of_ranks

_MOST_CLASSES_NAMED = 5


def predicted_columns(logits: Tensor, class_count: int) -> Tensor:
    """Returns the number of each row's class, as `ScorerOutput.label` chooses it. One logit may stand for two."""
    return (logits[:, 0] > 0).long() if logits.shape[1] < class_count else logits.argmax(1)


class ClassCalibration(Calibration):
    """This calibration ranks a score among the samples with the same predicted class.

    A class may have too few samples for any rank to be within the rate. Then a score below all of them gets the
    p-value of the whole set, if that is smaller, so that far outliers are still flagged.

    Args:
        scores: The (n,) calibration scores.
        columns: The predicted class of each, from 0.
        class_count: The number of classes that can be predicted.
        confidence: The probability that the rate holds for all the classes with enough samples at once.
    """

    def __init__(self, scores: Tensor, columns: Tensor, class_count: int, confidence: float | None = None) -> None:
        super().__init__(scores, confidence)
        self.promise = Promise(confidence, per_class=True)
        self.columns = columns.to(scores.device)[scores.argsort(stable=True)]
        counts = np.bincount(self.columns.cpu().numpy(), minlength=class_count)
        self.counts: list[int] = counts.tolist()
        # A key orders by class and then by score, so one search serves all classes, with no table of C × n.
        self._keys = (self.columns * (len(self) + 1) + count_at_most(self.scores, self.scores)).sort().values
        # The tables have an entry for each class and each rank in it.
        sizes = np.repeat(counts, counts + 1)
        ranks = np.concatenate([np.arange(1, count + 2) for count in counts])
        bounds = p_values_of_ranks(ranks, sizes, self.promise.confidence_of_each(int((counts > 0).sum())))
        self._class_p_values = self._table(p_values_of_ranks(ranks, sizes, None))
        self._class_bounds = self._table(bounds)
        self._later_bounds = self._table(np.where(ranks > 1, bounds, 0))
        self._countdown = self._table(np.arange(class_count, 0, -1))
        self._column_of_countdown = self._table(np.r_[0, np.arange(class_count)[::-1]])

    def p_value_in_group(self, scores: Tensor, logits: Tensor | None) -> Tensor:
        columns = predicted_columns(self._checked(logits), len(self.counts))
        return self._class_p_values[self._entries(count_at_most(self.scores, scores), columns)]

    def judge(
        self, scores: Tensor, input_sums: Tensor, logits: Tensor | None, rate: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        logits = self._checked(logits)
        logits = logits if logits.dtype is torch.float64 else logits.float()
        return self._judge_in_class(scores, input_sums, logits, logits.shape[1] < len(self.counts), rate)

    @fused
    def _judge_in_class(
        self, scores: Tensor, input_sums: Tensor, logits: Tensor, is_binary: bool, rate: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        scores = rejecting_bad_rows(scores, [input_sums])
        # This is `predicted_columns` in the operations that fuse, which saves a GPU a launch. The first of ties wins.
        if is_binary:
            columns = (logits[:, 0] <= 0) * -1 + 1
        else:
            first = ((logits.amax(1, keepdim=True) <= logits) * self._countdown).amax(1)
            columns = self._column_of_countdown.index_select(0, first)
        ranks = count_at_most(self.scores, scores)
        entries = self._entries(ranks, columns)
        own = self._class_bounds.index_select(0, entries)
        limit = own.new_tensor(rate)  # ONNX would round a bare number to float32
        # The floor is the class's own p-value, except that it is 0 below all the samples of a class with too few.
        floor = (own * (own <= limit)).clamp_min(self._later_bounds.index_select(0, entries))
        p_values = self._bounds.index_select(0, ranks).clamp_min(floor).clamp_max(own)
        return scores, p_values, p_values <= limit

    def check_size(self, rate: float, advice: str) -> None:
        check_class_counts(self.counts, rate, advice, self.promise)

    def cautions(self, rate: float, classes: Labels | None) -> tuple[str, ...]:
        needed = needed_in_each(self.counts, rate, self.promise)
        labels = range(len(self.counts)) if classes is None else classes.tolist()
        few = [(label, count) for label, count in zip(labels, self.counts, strict=False) if count < needed]
        if not few:
            return ()
        few.sort(key=lambda pair: -pair[1])  # these are predicted most often, so they matter most
        named = ", ".join(f"{label!r} has {count}" for label, count in few[:_MOST_CLASSES_NAMED])
        return (
            f"{self.promise.describe(rate)} needs at least {needed} calibration samples in each, so it does not hold "
            f"for {len(few):,} of the {len(self.counts):,} classes ({named}{', ...' * (len(few) > _MOST_CLASSES_NAMED)}"
            "), which may also raise the overall rate. An input that is predicted as one of those is flagged if it "
            "scores below all of that class's samples and the whole calibration set would flag it too. To mend this, "
            "calibrate with more samples of them",
        )

    def with_confidence(self, confidence: float | None) -> "ClassCalibration":
        return ClassCalibration(self.scores, self.columns, len(self.counts), confidence)

    def to(self, device: torch.device) -> "ClassCalibration":
        return ClassCalibration(self.scores.to(device), self.columns, len(self.counts), self.promise.confidence)

    def _entries(self, ranks: Tensor, columns: Tensor) -> Tensor:
        """Returns the place in the tables for a score that `ranks` samples of the whole set are no higher than."""
        return count_at_most(self._keys, columns * (len(self) + 1) + ranks) + columns

    def _checked(self, logits: Tensor | None) -> Tensor:
        if logits is None:
            raise MissingInputError("per_class=True needs each input's predicted class, but these have no logits")
        if logits.shape[1] != len(self.counts) and (logits.shape[1], len(self.counts)) != (1, 2):
            raise ValueError(f"there are {logits.shape[1]} logits, but {len(self.counts)} classes were calibrated")
        return logits
