"""One batch of activations as detectors see it."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable
from typing import Any

import torch
from torch import Tensor

from trajkern.core.activations import Activations
from trajkern.core.errors import MissingInputError
from trajkern.detectors.framework.component import Component
from trajkern.models.readings import Reading
from trajkern.trajectory import unit

TENSOR_FIELDS = ("features", "logits", "states")
_NOT_TENSORS = ("labels", "head", "val", "val_labels")
TO_READ = "use Scorer, or extract(model, batches, readings=detector.readings)"

Layout = dict[str, list[int]]
"""The widths of each field that a detector reads; none for a reading that its fit did not see."""


def tensors_of(acts: Activations, name: str) -> list[Tensor]:
    """`name` is a field, or the key of a reading."""
    if name not in (*TENSOR_FIELDS, "labels"):
        return acts.readings.get(name, [])
    value = getattr(acts, name)
    if value is None:
        return []
    return list(value) if name == "states" else [value]


def tensor_names(needs: Collection[str]) -> list[str]:
    """The fields and readings among `needs`, in a fixed order."""
    return [name for name in TENSOR_FIELDS if name in needs] + sorted({*needs} - {*TENSOR_FIELDS, *_NOT_TENSORS})


def layout_of(acts: Activations, names: Collection[str]) -> Layout:
    return {name: [t.shape[1] for t in tensors_of(acts, name)] for name in tensor_names(names)}


def advice_on(name: str) -> str:
    if name in (*TENSOR_FIELDS, *_NOT_TENSORS):
        return ""
    reason = "That is read from the images as the model runs, and features, logits and states do not give it"
    return f". {reason}: {TO_READ}"


def check_layout(acts: Activations, expected: Layout) -> None:
    for name, widths in layout_of(acts, expected).items():
        if not widths:
            raise MissingInputError(f"these activations have no {name}, which the detector reads{advice_on(name)}")
        if expected[name] and widths != expected[name]:
            raise ValueError(f"these {name} have widths {widths}, but the detector is fitted on {expected[name]}")


def first_bad_row(tensors: list[Tensor]) -> int | None:
    """The first row with a NaN or an infinity in any of these (N, width) tensors."""
    if sum(tensor.sum() for tensor in tensors) * 0 == 0:
        return None
    bad = torch.stack([~tensor.isfinite().all(1) for tensor in tensors]).any(0).nonzero()
    return int(bad[0]) if len(bad) else None  # the sum may only have overflowed


def rejecting_bad_rows(scores: Tensor, tensors: list[Tensor]) -> Tensor:
    """`scores`, with −∞ wherever a score or the sum of a row of `tensors` is not finite."""
    if len(tensors) > 3:  # one copy costs less than many calls
        tensors = [torch.cat(tensors, 1)]
    for tensor in tensors:
        scores = scores + (0 * _widened(tensor).sum(1)).to(scores.dtype)
    return scores.nan_to_num_(-math.inf, -math.inf, -math.inf)


class Batch:
    """Holds activations in float32 or wider, and remembers each part's result so that it is computed once."""

    def __init__(self, acts: Activations, classes: Tensor | None = None) -> None:
        self.acts = acts
        self._classes = classes
        self._results: dict[Hashable, Any] = {}
        self.requests: defaultdict[Component, set[Any]] = defaultdict(set)
        """What each part will be asked for, where the askers have announced it."""

    def __getitem__(self, part: Component) -> Any:
        return self.once(part, lambda: part.evaluate(self))

    def once(self, key: Hashable, compute: Callable[[], Any]) -> Any:
        if key not in self._results:
            self._results[key] = compute()
        return self._results[key]

    @property
    def classes(self) -> Tensor:
        """In training data, each row's class, counted from 0 in order of appearance; all 0 without labels."""
        assert self._classes is not None
        return self._classes

    @property
    def features(self) -> Tensor:
        return _widened(self.acts.features)

    @property
    def logits(self) -> Tensor:
        return _widened(self.acts.logits)

    @property
    def states(self) -> list[Tensor]:
        return tensors_of(self.acts, "states")

    def reading(self, reading: Reading) -> list[Tensor]:
        return [tensor.float() for tensor in self.acts.readings[reading.key]]

    def label_columns(self, column_count: int, *, allow_unknown: bool = False) -> Tensor:
        """The labels, for a detector that compares them with the logits' columns. It waits for a GPU.

        `Scorer` gives −1 to a class that train lacks, which is refused without `allow_unknown`.
        """
        labels = self.acts.labels
        assert labels is not None
        if isinstance(labels, Tensor):
            strangers = labels[(labels < (-1 if allow_unknown else 0)) | (labels >= column_count)]
            if not len(strangers):
                return labels
        raise MissingInputError(
            f"this detector needs labels that number the logits' columns, 0 to {column_count - 1}, but one is "
            f"{(strangers if isinstance(labels, Tensor) else labels)[:1].tolist()[0]!r}. "
            "Scorer converts labels if there is one for each column, or if it fits the head"
        )

    @property
    def unit_features(self) -> Tensor:
        return self.once("unit features", lambda: unit(self.features))


def _widened(tensor: Any) -> Tensor:
    return tensor if tensor.dtype in (torch.float32, torch.float64) else tensor.float()
