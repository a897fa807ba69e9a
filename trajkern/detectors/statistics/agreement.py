"""Tells whether a model's own head predicts the labels, and how sure it is of an input."""

from collections import Counter
from typing import Any

import torch

from trajkern.core.activations import Activations
from trajkern.core.labels import sorted_labels
from trajkern.core.sampling import ClassIndex
from trajkern.core.tensors import checked_count, restored_like

_MIN_GAIN_OVER_CHANCE = 1 / 3
"""A head predicts the labels if its mean recall is at least this far along the way from chance to perfect."""


class HeadAgreement:
    """This statistic counts the rows of each label, and the columns of the logits that they are predicted as.

    It is saved by the class numbers of `class_index`, which must have numbered every label that was added.
    """

    def __init__(self, class_index: ClassIndex | None = None) -> None:
        self._class_index = class_index or ClassIndex()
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

    def state_dict(self) -> dict[str, Any]:
        """Returns the counts as rows of (class number, predicted column, count). Column −1 counts all of a class."""
        numbers = self._class_index.numbers
        rows = [(numbers[label], -1, count) for label, count in self.label_counts.items()]
        rows += [(numbers[label], column, count) for (label, column), count in self._predictions.items()]
        counts = torch.tensor(rows, dtype=torch.int64, device="cpu").view(len(rows), 3)
        return {"logit_count": self.logit_count, "counts": counts}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        labels, self.logit_count = list(self._class_index.numbers), checked_count(state["logit_count"])
        like = torch.empty(0, 3, dtype=torch.int64, device="cpu")
        for number, column, count in restored_like(state["counts"], like, len(state["counts"])).tolist():
            if not (0 <= number < len(labels) and -1 <= column < self.logit_count and count > 0):
                raise ValueError(f"the saved predictions count class {number} as column {column}, {count} times")
            if column < 0:
                self.label_counts[labels[number]] = count
            else:
                self._predictions[labels[number], column] = count
        if any(count > self.label_counts[label] for (label, _), count in self._predictions.items()):
            raise ValueError("the saved predictions count more rows than a class has")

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
