"""The head stage decides whether the logits come from the model's own head or a fitted one, and labels them."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from trajkern.core.activations import Activations, FittedHead, Labels, as_labels
from trajkern.core.checks import check_choice
from trajkern.core.errors import MissingInputError
from trajkern.core.labels import columns_of, sorted_labels
from trajkern.core.sampling import Reservoir
from trajkern.core.seeds import SeedStream
from trajkern.detectors.framework.fitting import fitting_arithmetic
from trajkern.models.head import head_logits
from trajkern.probes import PathClassifier
from trajkern.probes.fused import FusedProbes
from trajkern.probes.logistic import fit_linear
from trajkern.probes.training import sources_of

_log = logging.getLogger("trajkern")

FitHead = bool | Literal["path"] | None

_MAX_ROWS = 50_000
_MAX_PATH_ROWS = 20_000
_MIN_GAIN_OVER_CHANCE = 1 / 3
"""The model's head is kept if its accuracy is at least this far along the way from chance to perfect."""


@dataclass(frozen=True)
class Head:
    """A head says where the logits come from, and which label each of their columns stands for."""

    fitted: tuple[Tensor, Tensor] | None = None
    """This is the fitted (W, b), or None to use the model's own logits."""
    classes: Labels | None = None
    """This holds the label of each column of the logits, or is None where the label is the column's index."""
    path: FusedProbes | None = None
    """Path probes, if any, give the predictions. Detectors still read `fitted`, which is their final-state probe."""

    def __post_init__(self) -> None:
        if self.fitted is not None:
            object.__setattr__(self, "fitted", FittedHead(*self.fitted))

    def apply(self, acts: Activations) -> Activations:
        """Returns `acts` with this head's logits, and with each label replaced by its column (−1 if it has none)."""
        logits, labels = acts.logits, acts.labels
        if self.fitted is not None and acts.features is not None:
            logits = head_logits(acts.features, self.fitted)
        if self.classes is not None and labels is not None:
            labels = columns_of(labels, self.classes.tolist())
        unchanged = logits is acts.logits and labels is acts.labels
        return acts if unchanged else acts.replace(logits=logits, labels=labels)

    def apply_all(self, chunks: Iterable[Activations], device: torch.device) -> Iterator[Activations]:
        """Yields the result of `apply` for each chunk, on `device`."""
        return (self.apply(chunk.to(device)) for chunk in chunks)

    def to(self, device: torch.device) -> "Head":
        fitted = None if self.fitted is None else (self.fitted[0].to(device), self.fitted[1].to(device))
        classes = self.classes.to(device) if isinstance(self.classes, Tensor) else self.classes
        return Head(fitted, classes, self.path and self.path.to(device))


def checked_fit_head(fit_head: Any) -> FitHead:
    if fit_head is None:
        return None
    if isinstance(fit_head, str) and fit_head.lower().startswith("path"):
        check_choice("fit_head", fit_head, (None, True, False, "path"))
        return "path"
    return bool(fit_head)


def has_columns_as_labels(acts: Activations) -> bool:
    """Returns whether every label is the index of a logit. It is True if there are no labels, or no logits."""
    if acts.labels is None or acts.logits is None:
        return True
    return isinstance(acts.labels, Tensor) and bool(((acts.labels >= 0) & (acts.labels < acts.logits.shape[1])).all())


def choose_head(
    chunks: Iterable[Activations], fit_head: FitHead, seed: int, progress: bool, *, lacks_weights: bool = False
) -> Head:
    """Returns the head that `Scorer` would choose if it were fitted on these checked chunks."""
    chooser = HeadChooser(fit_head, seed, progress)
    for chunk in chunks:
        chooser.add(chunk)
    return chooser.choose(lacks_weights=lacks_weights)


class HeadChooser:
    """This class collects label counts and a sample from the training rows, and then chooses the head.

    If the model already predicts the labels, its own head is kept. Otherwise a linear one is trained on the sample.
    The model passes if its mean recall is at least a third of the way from chance to perfect. `fit_head` forces the
    choice either way.
    """

    def __init__(self, fit_head: FitHead, seed: int, progress: bool) -> None:
        self._fit_head = fit_head = checked_fit_head(fit_head)
        self._seed, self._progress = seed, progress
        self.reads_states = fit_head == "path"
        capacity = _MAX_PATH_ROWS if self.reads_states else _MAX_ROWS
        self._sample = Reservoir(capacity, (seed, SeedStream.HEAD_SAMPLE), cover=True)
        self._label_counts: Counter[Any] = Counter()
        self._label_dtype: Any = None
        self._predictions: Counter[tuple[Any, int]] = Counter()
        self._logit_count = 0
        self._labels_are_columns = True
        self.model_predicts_labels = False
        """`choose` sets this, whichever head it returns."""

    @property
    def wants_more(self) -> bool:
        """Returns whether more rows could change the head, or the labels that its columns stand for."""
        needs_classes = bool(self._logit_count) and not (self._labels_are_columns and 0 in self._label_counts)
        return self._fit_head is not False or needs_classes

    def note_label_range(self, chunk: Activations) -> None:
        """Notes whether the labels are indices of the logits. It is all that validation rows may tell the chooser."""
        self._labels_are_columns &= has_columns_as_labels(chunk)

    def add(self, chunk: Activations) -> None:
        """Takes a chunk of the rows that the detector is fitted on."""
        if chunk.labels is None:
            if self._fit_head:
                raise MissingInputError(f"fit_head={self._fit_head!r} needs labels, but train has none")
            return
        self.note_label_range(chunk)
        self._label_counts.update(chunk.labels.tolist())
        self._label_dtype = object if chunk.labels.dtype == object else None
        if chunk.logits is not None:
            self._logit_count = chunk.logits.shape[1]
            self._predictions.update(zip(chunk.labels.tolist(), chunk.logits.argmax(1).tolist(), strict=True))
        if self._fit_head is not False:
            states = chunk.states if self.reads_states else None
            if states:
                sources_of("updates", chunk)  # so that a model without updates is refused early
            self._sample.add(Activations(features=chunk.features, states=states, labels=chunk.labels))

    def choose(self, *, lacks_weights: bool = False) -> Head:
        """Returns the head for the rows that were added, fitting one if need be. Call it once.

        `lacks_weights` says that a detector needs (W, b), which the model's own head does not have.
        """
        labels = sorted_labels(self._label_counts)
        if not labels:
            return Head()
        classes = as_labels(np.array(labels, dtype=self._label_dtype))
        # A classifier's columns are its labels, or else follow their sorted order, as ImageFolder's do.
        are_columns = isinstance(classes, Tensor) and labels[0] >= 0 and labels[-1] < self._logit_count
        matches = are_columns or len(labels) == self._logit_count
        own = Head(classes=classes if matches and not are_columns else None)
        accuracy = self._mean_recall(labels, labels if are_columns else range(len(labels))) if matches else 0
        if matches:
            chance = 1 / self._logit_count
            self.model_predicts_labels = accuracy >= chance + _MIN_GAIN_OVER_CHANCE * (1 - chance)
        if self._fit_head is False:
            return own
        if self.reads_states:
            path = PathClassifier(seed=self._seed).fit(self._sample.split()[0], progress=self._progress).fused
            return Head((path.final.weight, path.final.bias), classes, path)
        if self._fit_head:
            reason = "fit_head=True"
        elif not self._logit_count:
            reason = "the model has no head"
        elif lacks_weights:
            reason = "the model's own head is not linear"
        elif not matches:
            reason = f"the model's {self._logit_count} outputs are not these labels"
        elif self.model_predicts_labels:
            return own
        else:
            reason = f"the model's own head gets {accuracy:.0%} of these labels right"
        _log.warning("Fitting a linear head for %d classes: %s.", len(labels), reason)
        return Head(self._fit(labels), classes)

    def _mean_recall(self, labels: list[Any], columns: Sequence[int]) -> float:
        recalls = (self._predictions[pair] / self._label_counts[pair[0]] for pair in zip(labels, columns, strict=True))
        return sum(recalls) / len(labels)

    def _fit(self, labels: list[Any]) -> tuple[Tensor, Tensor]:
        with fitting_arithmetic():
            sample = self._sample.split()[0]
            assert sample.features is not None
            assert sample.labels is not None
            columns = columns_of(sample.labels, labels).to(sample.features.device)
            return fit_linear(sample.features, columns, len(labels), self._progress)
