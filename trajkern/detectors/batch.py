"""One batch of activations as detectors see it."""

import math
from collections.abc import Callable, Collection, Hashable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from trajkern.activations import Activations
from trajkern.detectors.part import Part
from trajkern.errors import MissingInputError
from trajkern.trajectory import unit

TENSOR_FIELDS = ("features", "logits", "states")

Layout = dict[str, list[int]]
"""The widths of each field that a detector reads."""


def tensors_of(acts: Activations, name: str) -> list[Tensor]:
    value = getattr(acts, name)
    if value is None:
        return []
    return list(value) if name == "states" else [value]


def layout_of(acts: Activations, names: Collection[str]) -> Layout:
    return {name: [t.shape[1] for t in tensors_of(acts, name)] for name in TENSOR_FIELDS if name in names}


def check_layout(acts: Activations, expected: Layout) -> None:
    for name, widths in layout_of(acts, expected).items():
        if not widths:
            raise MissingInputError(f"these activations have no {name}, which the detector was fitted on")
        if widths != expected[name]:
            raise ValueError(f"these {name} have widths {widths}, but the detector is fitted on {expected[name]}")


def finite_rows(tensors: list[Tensor]) -> Tensor:
    """Which rows hold no NaN or infinity in any of these (N, width) tensors."""
    return _zero_or_nan(tensors) == 0


def rejecting_bad_rows(scores: Tensor, tensors: list[Tensor]) -> Tensor:
    """`scores`, with −∞ wherever a score or a row of `tensors` is not finite."""
    return (scores + _zero_or_nan(tensors).to(scores.dtype)).nan_to_num_(-math.inf, -math.inf, -math.inf)


def _zero_or_nan(tensors: list[Tensor]) -> Tensor:
    # Zero times anything finite is zero, so the sum cannot overflow.
    return torch.cat(tensors, 1).mul_(0).sum(1)


class Batch:
    """Holds activations in float32 or wider, and remembers each part's result so that it is computed once."""

    def __init__(self, acts: Activations, classes: Tensor | None = None) -> None:
        self.acts = acts
        self._classes = classes
        self._results: dict[Hashable, Any] = {}

    def __getitem__(self, part: Part) -> Any:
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

    @cached_property
    def unit_features(self) -> Tensor:
        return unit(self.features)


def _widened(tensor: Any) -> Tensor:
    return tensor if tensor.dtype in (torch.float32, torch.float64) else tensor.float()
