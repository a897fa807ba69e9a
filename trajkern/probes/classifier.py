"""Defines `PathClassifier`, which fits, applies and saves the probes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from trajkern.core.activations import Activations, Labels
from trajkern.core.checks import check_choice, check_positive, check_seed
from trajkern.core.errors import NotFittedError, TooLittleDataError
from trajkern.core.labels import classes_of, columns_of, dump_labels, labels_at, restore_labels
from trajkern.detectors.framework.batch import Layout, check_layout, layout_of
from trajkern.detectors.framework.chunks import Data, checked_whole
from trajkern.detectors.framework.fitting import fitting_arithmetic
from trajkern.io import storage
from trajkern.probes.fused import FusedProbes
from trajkern.probes.training import COSTS, INPUTS, ProbeTrainer, sources_of

_FILE_CONTENT = "classifier"
_FIELDS = ("features", "states")


@dataclass(frozen=True)
class _Fitted:
    probes: FusedProbes
    classes: Labels
    layout: Layout


class PathClassifier:
    """Classifies with linear probes on a model's blocks, fused with one on the final state.

    Args:
        inputs: What the probes read. It is "updates", the change that each block makes, or one of two controls:
            "states", or "ensemble" for separately seeded probes of the final state.
        costs: The inverse regularisations to choose from, as scikit-learn's C on standardised inputs.
        seed: The seed of the splits.

    Raises:
        ValueError: A setting is out of range.

    Examples:
        >>> labels = torch.arange(60) % 2
        >>> states = [torch.rand(60, 4), torch.rand(60, 4) + 5 * labels[:, None]]
        >>> acts = Activations(features=states[-1], states=states, labels=labels)
        >>> PathClassifier().fit(acts).predict(acts[:4])
        tensor([0, 1, 0, 1])
    """

    def __init__(self, inputs: str = "updates", *, costs: Sequence[float] = COSTS, seed: int = 0) -> None:
        check_choice("inputs", inputs, INPUTS)
        check_seed(seed)
        if not isinstance(costs, Sequence | np.ndarray) or not len(costs):
            raise ValueError(f"costs must be a list of positive numbers, not {costs!r}")
        for cost in costs:
            check_positive("each of costs", cost)
        self.inputs, self.costs, self.seed = inputs, tuple(map(float, costs)), int(seed)
        self._fitted: _Fitted | None = None

    def fit(self, train: Data, val: Data | None = None, *, progress: bool = True) -> "PathClassifier":
        """Fits the probes and learns how to mix them. All the rows are held in memory.

        Args:
            train: `Activations` with features, states and labels, or an iterable of them.
            val: The rows on which the mixing is learned, and which no probe is fitted on. By default they are held out
                of `train`.
            progress: Whether to show a progress bar on a terminal.

        Returns:
            This classifier.

        Raises:
            MissingInputError: A field is missing, or updates are needed and no two blocks in a row have one width.
            TooLittleDataError: There is only one class, or there are too few rows for the splits.
            ValueError: `train` is empty, a row is not finite, or `val` has other widths or an unknown label.
        """
        fit_classifiers([self], train, val, progress)
        return self

    def predict_log_proba(self, acts: Activations, *, fused: bool = True) -> Tensor:
        """Computes the logarithm of each class's probability.

        Args:
            acts: `Activations` with features and states.
            fused: Whether to use all the probes. Otherwise only the one on the final state is used.

        Returns:
            An (N, C) tensor on the activations' device, with its columns in the order of `classes`.

        Raises:
            NotFittedError: The classifier is not fitted.
            TypeError: `acts` is not an `Activations`.
            ValueError: Features or states are missing, or have other widths than in the fit.
        """
        fitted = self._state()
        if not isinstance(acts, Activations):
            raise TypeError(f"predict takes an Activations, as `extract` returns, not a {type(acts).__name__}")
        check_layout(acts, fitted.layout)
        assert acts.features is not None
        return fitted.probes.to(acts.features.device).log_probabilities(acts, fused)

    def predict_proba(self, acts: Activations, *, fused: bool = True) -> Tensor:
        """Computes each class's probability. It raises what `predict_log_proba` raises.

        Args:
            acts: `Activations` with features and states.
            fused: Whether to use all the probes. Otherwise only the one on the final state is used.

        Returns:
            An (N, C) tensor on the activations' device, with its columns in the order of `classes`.
        """
        return self.predict_log_proba(acts, fused=fused).exp()

    def predict(self, acts: Activations, *, fused: bool = True) -> Labels:
        """Predicts the label of each row.

        Args:
            acts: `Activations` with features and states.
            fused: Whether to use all the probes. Otherwise only the one on the final state is used.

        Returns:
            The (N,) labels, as a tensor if they are integers and otherwise as a NumPy array.

        Raises:
            NotFittedError: The classifier is not fitted.
            ValueError: A row holds a NaN or an infinity, or the fields or widths are not those of the fit.
        """
        log_probabilities = self.predict_log_proba(acts, fused=fused)
        if len(bad := log_probabilities.isnan().any(1).nonzero()):
            raise ValueError(f"row {int(bad[0])} has a NaN or an infinity, so it has no label")
        return labels_at(self.classes, log_probabilities.argmax(1))

    def accuracy(self, acts: Activations, *, fused: bool = True) -> float:
        """Measures how often the predicted label is right.

        Args:
            acts: `Activations` with features, states and labels.
            fused: Whether to use all the probes. Otherwise only the one on the final state is used.

        Returns:
            The share of rows that are predicted correctly, from 0 to 1.

        Raises:
            NotFittedError: The classifier is not fitted.
            ValueError: There are no labelled rows, no label is one of `classes`, or `predict` refuses the rows.
        """
        predicted = self.predict(acts, fused=fused).tolist()
        if acts.labels is None or not len(acts):
            raise ValueError("accuracy needs rows with labels")
        check_labels_overlap(acts.labels, self.classes)
        return sum(a == b for a, b in zip(predicted, acts.labels.tolist(), strict=True)) / len(acts)

    def save(self, path: storage.FilePath, metadata: Mapping[str, str] | None = None) -> None:
        """Writes the classifier as one safetensors file, atomically.

        Args:
            path: The file to write. Its folder must exist.
            metadata: Strings to keep in the file, which `storage.read_metadata` returns.

        Raises:
            NotFittedError: The classifier is not fitted.
            TypeError: The labels are not numbers, strings or bytes.
            OSError: The file cannot be written.
        """
        fitted = self._state()
        description, tensors = fitted.probes.dump()
        options = {"inputs": self.inputs, "costs": self.costs, "seed": self.seed}
        description |= {"options": options, "classes": dump_labels(fitted.classes), "layout": fitted.layout}
        storage.write(path, description, tensors, metadata or {}, content=_FILE_CONTENT)

    @classmethod
    def load(cls, path: storage.FilePath) -> "PathClassifier":
        """Reads a classifier from a file.

        Args:
            path: A file that `save` wrote.

        Returns:
            The fitted classifier, on the CPU.

        Raises:
            FileFormatError: The file is not a saved classifier, is damaged, or comes from a newer release.
            OSError: The file cannot be read.
        """
        with storage.read(path, content=_FILE_CONTENT) as (description, tensors):
            classifier = cls(**description["options"])
            probes = FusedProbes.restore(description, tensors)
            classifier._fitted = _Fitted(probes, restore_labels(description["classes"]), description["layout"])
        return classifier

    @property
    def classes(self) -> Labels:
        """This holds the label of each column of the probabilities. It raises `NotFittedError` before the fit."""
        return self._state().classes

    @property
    def fused(self) -> FusedProbes:
        """This holds what was learned: the `final` probe, the other `probes` from best to worst, and their `mixing`."""
        return self._state().probes

    def _state(self) -> _Fitted:
        if self._fitted is None:
            raise NotFittedError("this PathClassifier is not fitted: call fit, or PathClassifier.load, first")
        return self._fitted


def fit_classifiers(classifiers: Sequence[PathClassifier], train: Data, val: Data | None, progress: bool) -> None:
    """Fits classifiers that differ only in `inputs`, with one final-state probe for them all."""
    rows = _labelled(train, "train")
    held = None if val is None else _labelled(val, "val")
    assert rows.labels is not None
    classes, layout = classes_of(rows.labels), layout_of(rows, _FIELDS)
    if len(classes) < 2:
        raise TooLittleDataError(f"a classifier needs two classes or more, but every label is {classes.tolist()[0]!r}")
    for classifier in classifiers:
        sources_of(classifier.inputs, rows)
    if held is not None:
        check_layout(held, layout)
    assert rows.features is not None
    with fitting_arithmetic():
        held = None if held is None else _with_columns(held, classes).to(rows.features.device)
        training = ProbeTrainer(_with_columns(rows, classes), held, classifiers[0].costs, classifiers[0].seed, progress)
        for classifier in classifiers:
            classifier._fitted = _Fitted(training.fused(classifier.inputs), classes, layout)


def check_labels_overlap(tested: Labels, known: Labels) -> None:
    if not set(tested.tolist()) & set(known.tolist()):
        raise ValueError(f"no test label is a class of train: {tested.tolist()[0]!r} against {known.tolist()[0]!r}")


def _labelled(data: Data, name: str) -> Activations:
    rows = checked_whole(data, name, (*_FIELDS, "labels"), reader="the classifier")
    if not len(rows):
        raise ValueError(f"{name} is empty")
    return rows


def _with_columns(rows: Activations, classes: Labels) -> Activations:
    assert rows.labels is not None
    columns = columns_of(rows.labels, classes.tolist())
    if len(unknown := torch.nonzero(columns < 0)):
        raise ValueError(f"the label {rows.labels.tolist()[int(unknown[0])]!r} is not a class of train")
    return rows.replace(labels=columns)
