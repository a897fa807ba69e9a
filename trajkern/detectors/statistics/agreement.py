"""Tells whether a model's own head predicts the labels, and how sure it is of an input."""

from collections import Counter
from typing import Any

from trajkern.core.activations import Activations
from trajkern.core.labels import sorted_labels

_MIN_GAIN_OVER_CHANCE = 1 / 3
"""A head predicts the labels if its mean recall is at least this far along the way from chance to perfect."""


class HeadAgreement:
    """This statistic counts the rows of each label, and the columns of the logits that they are predicted as."""

    def __init__(self) -> None:
        self.label_counts: Counter[Any] = Counter()
        self.logit_count = 0
        self._predictions: Counter[tuple[Any, int]] = Counter()

    def add(self, rows: Activations) -> None:
        if rows.labels is None:
            return
        labels = rows.labels.tolist()
        self.label_counts.update(labels)
        if rows.logits is not None:
            self.logit_count = rows.logits.shape[1]
            self._predictions.update(zip(labels, rows.logits.argmax(1).tolist(), strict=True))

    def merge(self, other: "HeadAgreement") -> None:
        self.label_counts += other.label_counts
        self._predictions += other._predictions
        self.logit_count = self.logit_count or other.logit_count

    def finish(self) -> bool:
        """Returns whether the head predicts the labels."""
        if (recall := self.mean_recall()) is None:
            return False
        return recall >= 1 / self.logit_count + _MIN_GAIN_OVER_CHANCE * (1 - 1 / self.logit_count)

    @property
    def labels_are_columns(self) -> bool:
        """Returns whether every label is the index of a logit."""
        return all(type(label) is int and 0 <= label < self.logit_count for label in self.label_counts)

    def mean_recall(self) -> float | None:
        """Returns the mean over the classes of the share predicted rightly, or None if the columns are not the labels.

        A classifier's columns are its labels, or else follow their sorted order, as ImageFolder's do.
        """
        labels = sorted_labels(self.label_counts)
        if not labels or not (self.labels_are_columns or len(labels) == self.logit_count):
            return None
        pairs = zip(labels, labels if self.labels_are_columns else range(len(labels)), strict=True)
        return sum(self._predictions[pair] / self.label_counts[pair[0]] for pair in pairs) / len(labels)
