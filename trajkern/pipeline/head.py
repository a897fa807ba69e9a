"""The head stage decides whether the logits come from the model's own head or a fitted one, and labels them."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from trajkern.core.activations import Activations, FittedHead, Labels, as_labels
from trajkern.core.checks import check_choice
from trajkern.core.errors import MissingInputError, NotUpdatableError
from trajkern.core.labels import columns_of, sorted_labels
from trajkern.core.sampling import Reservoir
from trajkern.core.seeds import SeedStream
from trajkern.detectors.framework.fitting import fitting_arithmetic
from trajkern.models.head import head_logits
from trajkern.pipeline.head_statistics import MAX_WIDTH, HeadStatistics
from trajkern.probes import PathClassifier
from trajkern.probes.fused import FusedProbes
from trajkern.probes.logistic import fit_linear
from trajkern.probes.training import sources_of

_log = logging.getLogger("trajkern")

FitHead = bool | Literal["path"] | None

_MAX_ROWS = 50_000
_MAX_PATH_ROWS = 20_000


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
    """This class collects statistics, and perhaps a sample, from the training rows, and then chooses the head.

    If the model already predicts the labels, as `HeadAgreement` judges, its own head is kept. Otherwise a linear one is
    fitted. `fit_head` forces the choice either way.

    Args:
        fit_head: As for `Scorer`.
        seed: The seed of the sample.
        progress: Whether to show progress bars.
        closed_form: Whether a fitted head is the linear discriminant, in place of logistic regression on a sample.
        statistics: The statistics to go on from. By default there are none, and they have moments if `closed_form`.
    """

    def __init__(
        self,
        fit_head: FitHead,
        seed: int,
        progress: bool,
        *,
        closed_form: bool = False,
        statistics: HeadStatistics | None = None,
    ) -> None:
        self._fit_head = fit_head = checked_fit_head(fit_head)
        self._seed, self._progress = seed, progress
        self.reads_states = fit_head == "path"
        self._closed_form = closed_form and not self.reads_states
        self.statistics = statistics or HeadStatistics(with_moments=self._closed_form and fit_head is not False)
        capacity = _MAX_PATH_ROWS if self.reads_states else _MAX_ROWS
        self._sample = Reservoir(capacity, (seed, SeedStream.HEAD_SAMPLE), cover=True)
        self._labels_are_columns = True
        self.has_model = True
        self.announces = True
        """This says whether to log that a head is fitted, which an update has often said before."""
        self.model_predicts_labels = False
        """`choose` sets this, whichever head it returns."""

    @property
    def wants_more(self) -> bool:
        """Returns whether more rows could change the head, or the labels that its columns stand for."""
        agreement = self.statistics.agreement
        needs_classes = bool(agreement.logit_count) and not (self._labels_are_columns and 0 in agreement.label_counts)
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
        self.statistics.add(chunk)
        if self._fit_head is not False and not self._has_discriminant:
            states = chunk.states if self.reads_states else None
            if states:
                sources_of("updates", chunk)  # so that a model without updates is refused early
            self._sample.add(Activations(features=chunk.features, states=states, labels=chunk.labels))

    def choose(self, *, lacks_weights: bool = False, earlier: Head | None = None) -> Head:
        """Returns the head for the rows that were added, fitting one if need be. Call it once.

        `lacks_weights` says that a detector needs (W, b), which the model's own head does not have. If `earlier` is a
        fitted head, so is the result. If it is the model's own and must stay, its columns keep their labels.
        """
        agreement = self.statistics.agreement
        labels = sorted_labels(agreement.label_counts)
        if not labels:
            return Head()
        classes = as_labels(np.array(labels, dtype=object if self.statistics.are_objects else None))
        recall, self.model_predicts_labels = agreement.mean_recall(), agreement.finish()
        self.model_predicts_labels |= agreement.logit_count == 1 and len(labels) == 2  # a binary classifier
        own = Head(classes=None if recall is None or agreement.labels_are_columns else classes)
        if self._fit_head is False:
            return earlier if earlier is not None and recall is None else own
        if self.reads_states:
            path = PathClassifier(seed=self._seed).fit(self._sample.split()[0], progress=self._progress).fused
            return Head((path.final.weight, path.final.bias), classes, path)
        if earlier is not None and earlier.fitted is not None:
            return Head(self._fit(labels), classes)
        if self._fit_head:
            reason = "fit_head=True"
        elif not agreement.logit_count:
            reason = "the model has no head"
        elif lacks_weights:
            reason = "the model's own head is not linear" if self.has_model else "the logits came without weights"
        elif recall is None:
            reason = f"the model's {agreement.logit_count} outputs are not these labels"
        elif self.model_predicts_labels:
            return own
        else:
            reason = f"the model's own head gets {recall:.0%} of these labels right"
        if self.announces and (self.has_model or agreement.logit_count):  # bare vectors leave no other choice
            _log.warning("Fitting a linear head for %d classes: %s.", len(labels), reason)
        return Head(self._fit(labels), classes)

    @property
    def _has_discriminant(self) -> bool:
        return self._closed_form and self.statistics.moments is not None

    def _fit(self, labels: list[Any]) -> tuple[Tensor, Tensor]:
        if self._has_discriminant:
            return self.statistics.discriminant(labels, any_units=not self.has_model)
        if self._sample.rows_seen < self.statistics.agreement.label_counts.total():
            raise NotUpdatableError(
                f"a head on over {MAX_WIDTH:,} features cannot be fitted in parts: call fit once with all the rows, "
                "or pass fit_head=False"
            )
        with fitting_arithmetic():
            sample = self._sample.split()[0]
            assert sample.features is not None
            assert sample.labels is not None
            columns = columns_of(sample.labels, labels).to(sample.features.device)
            return fit_linear(sample.features, columns, len(labels), self._progress)
