"""Presents a batch of activations to detectors, and checks its fields and widths."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor

from trajkern.core.activations import Activations
from trajkern.core.errors import MissingInputError
from trajkern.models.patches import PatchPaths, check_image_size
from trajkern.models.readings import Reading
from trajkern.trajectory import unit

TENSOR_FIELDS = ("features", "logits", "states")
_NOT_TENSORS = ("labels", "head", "val", "val_labels")
KEPT_PREFIX = "kept-"
"""A reading whose key starts with this stands in for the states of held-out rows."""
UNIT_FEATURES = "unit features"
"""A batch remembers its unit features under this key."""
TO_READ = "use Scorer, or extract(model, batches, readings=detector.readings)"

Layout = dict[str, list[int]]
"""A layout lists the widths of each field that a detector reads, and none for a reading that its fit did not see."""


def tensors_of(acts: Activations, name: str) -> list[Tensor]:
    """Returns the tensors of the field or the reading called `name`, or an empty list if the activations lack it."""
    if name not in (*TENSOR_FIELDS, "labels"):
        return acts.readings.get(name, [])
    value = getattr(acts, name)
    if value is None:
        return []
    return list(value) if name == "states" else [value]


def tensor_names(needs: Collection[str]) -> list[str]:
    """Returns the fields and readings among `needs`, in a fixed order."""
    return [name for name in TENSOR_FIELDS if name in needs] + sorted({*needs} - {*TENSOR_FIELDS, *_NOT_TENSORS})


def layout_of(acts: Activations, names: Collection[str]) -> Layout:
    return {name: [t.shape[1] for t in tensors_of(acts, name)] for name in tensor_names(names)}


def advice_on(name: str) -> str:
    """Returns the end of an error message that says how to get a missing reading, or nothing for a field."""
    if name in (*TENSOR_FIELDS, *_NOT_TENSORS):
        return ""
    reason = "That is read from the images as the model runs, and features, logits and states do not give it"
    return f". {reason}: {TO_READ}" + ", after the fit" * (", fit=" in name)


def check_layout(acts: Activations, expected: Layout) -> None:
    for name, widths in layout_of(acts, expected).items():
        if not widths:
            raise MissingInputError(f"these activations have no {name}, which the detector reads{advice_on(name)}")
        if expected[name] and widths != expected[name]:
            if name.startswith(f"{PatchPaths.name}("):
                check_image_size(widths, expected[name])
            raise ValueError(f"these {name} have widths {widths}, but the detector is fitted on {expected[name]}")


def first_bad_row(tensors: list[Tensor]) -> int | None:
    """Returns the first row with a NaN or an infinity in any of these (N, width) tensors, if there is one."""
    if sum(tensor.sum() for tensor in tensors) * 0 == 0:
        return None
    bad = torch.stack([~tensor.isfinite().all(1) for tensor in tensors]).any(0).nonzero()
    return int(bad[0]) if len(bad) else None  # the sum may only have overflowed


def rejecting_bad_rows(scores: Tensor, tensors: list[Tensor]) -> Tensor:
    """Returns `scores`, with −∞ wherever a score or the sum of a row of `tensors` is not finite."""
    if len(tensors) > 3:  # one copy costs less than many calls
        tensors = [torch.cat(tensors, 1)]
    for tensor in tensors:
        scores = scores + (0 * _widened(tensor).sum(1)).to(scores.dtype)
    return scores.nan_to_num_(-math.inf, -math.inf, -math.inf)


class _Evaluable(Hashable, Protocol):
    def evaluate(self, batch: "Batch") -> Any: ...


class Batch:
    """A batch holds activations, and remembers each component's result so that it is computed once.

    `batch[component]` returns the result of `component.evaluate(batch)`.

    Args:
        acts: The activations.
        classes: In training data, the number of each row's class.

    Attributes:
        requests: For each shared component, what its users will ask of it. `announce` adds to these sets.
    """

    def __init__(self, acts: Activations, classes: Tensor | None = None) -> None:
        self.acts = acts
        self._classes = classes
        self._results: dict[Hashable, Any] = {}
        self.requests: defaultdict[Any, set[Any]] = defaultdict(set)

    def __getitem__(self, component: _Evaluable) -> Any:
        return self.once(component, lambda: self._evaluated(component))

    def _evaluated(self, component: _Evaluable) -> Any:
        result = component.evaluate(self)
        # One number, or a column, would broadcast against the rows and pass for their scores.
        if getattr(component, "_gives_scores", False) and not torch.compiler.is_compiling():
            is_tensor, rows = isinstance(result, Tensor), len(self.acts)
            if not is_tensor or result.shape != (rows,):
                found = f"one of shape {tuple(result.shape)}" if is_tensor else type(result).__name__
                raise TypeError(
                    f"{type(component).__name__}.evaluate must return a torch tensor of shape ({rows},), with a score "
                    f"for each row, not {found}"
                )
        return result

    def once(self, key: Hashable, compute: Callable[[], Any]) -> Any:
        """Computes a value at most once for this batch, however many components ask for it.

        Args:
            key: What the value is remembered under.
            compute: A function that returns the value. It is called only if the key is new.

        Returns:
            The value.
        """
        if key not in self._results:
            self._results[key] = compute()
        return self._results[key]

    @property
    def classes(self) -> Tensor:
        """Returns each training row's class, counted from 0 in order of appearance. Without labels, all are 0."""
        assert self._classes is not None
        return self._classes

    @property
    def features(self) -> Tensor:
        """Returns the (N, D) features, in float32 or float64."""
        return _widened(self.acts.features)

    @property
    def logits(self) -> Tensor:
        """Returns the (N, C) logits, in float32 or float64."""
        return _widened(self.acts.logits)

    @property
    def states(self) -> list[Tensor]:
        """Returns the (N, width) state of each block, in the dtype that it came in."""
        return tensors_of(self.acts, "states")

    def reading(self, reading: Reading) -> list[Tensor]:
        """Looks up something that was recorded while the model ran.

        Args:
            reading: One of the component's `own_readings()`.

        Returns:
            The reading's (N, width) tensors, in float32.
        """
        return [tensor.float() for tensor in self.acts.readings[reading.key]]

    def label_columns(self, column_count: int, *, allow_unknown: bool = False) -> Tensor:
        """Checks that the labels number the logits' columns. It waits for a GPU, so call it only while fitting.

        Args:
            column_count: The number of logits.
            allow_unknown: Whether to accept −1, which `Scorer` gives to a class that the training data lacks.

        Returns:
            The (N,) int64 labels.

        Raises:
            MissingInputError: A label is not the number of a column.
        """
        labels = self.acts.labels
        assert labels is not None
        if isinstance(labels, Tensor):
            invalid = labels[(labels < (-1 if allow_unknown else 0)) | (labels >= column_count)]
            if not len(invalid):
                return labels
        raise MissingInputError(
            f"this detector needs labels that number the logits' columns, 0 to {column_count - 1}, but one is "
            f"{(invalid if isinstance(labels, Tensor) else labels)[:1].tolist()[0]!r}. "
            "Scorer converts labels if there is one for each column, or if it fits the head"
        )

    @property
    def unit_features(self) -> Tensor:
        """Returns the features, with each row scaled to length 1."""
        return self.once(UNIT_FEATURES, lambda: unit(self.features))


@contextmanager
def refusing_writes(batch: Batch, components: Sequence[object]) -> Iterator[None]:
    """Raises if a user's component among these changes the batch in place. Use it where others read the batch later."""
    users = [type(each).__name__ for each in components if not type(each).__module__.startswith("trajkern.")]
    shared = [tensor for name in (*TENSOR_FIELDS, *batch.acts.readings) for tensor in tensors_of(batch.acts, name)]
    shared += [result for result in batch._results.values() if isinstance(result, Tensor)]
    versions = [(tensor, tensor._version) for tensor in shared if users and not tensor.is_inference()]
    yield
    if any(tensor._version != version for tensor, version in versions):
        raise RuntimeError(
            f"{users[-1]} changes the batch's tensors in place, which other detectors or settings then read: "
            "write x = x - y in place of x -= y, or clone the tensor first"
        )


def _widened(tensor: Any) -> Tensor:
    return tensor if tensor.dtype in (torch.float32, torch.float64) else tensor.float()
