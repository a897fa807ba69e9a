"""Adds up all that the choice of a head needs, and all that a closed-form head is computed from."""

from typing import Any

import torch
from torch import Tensor

from trajkern.core.activations import Activations
from trajkern.core.tensors import checked_count
from trajkern.detectors.framework.fit_state import class_index_of
from trajkern.detectors.framework.fitting import fitting_arithmetic
from trajkern.detectors.statistics.agreement import HeadAgreement
from trajkern.detectors.statistics.moments import ClassMoments
from trajkern.probes.discriminant import fit_discriminant

MAX_WIDTH = 8192
"""The covariance of wider features would take over 512 MiB, so it is not kept."""


class HeadStatistics:
    """This statistic counts the labels and the model's predictions of them, and may add up the features' moments.

    Args:
        with_moments: Whether to add up the moments, which only a fitted head needs.
    """

    def __init__(self, with_moments: bool, labels: list[Any] | None = None) -> None:
        self._with_moments = with_moments
        self._class_index = class_index_of(labels or [])
        self.agreement = HeadAgreement(self._class_index)
        self.moments: ClassMoments | None = None
        self.are_objects = False

    def add(self, rows: Activations) -> None:
        if rows.labels is None:
            return
        classes = torch.from_numpy(self._class_index(rows))
        self.agreement.add(rows)
        self.are_objects |= rows.labels.dtype == object
        if self._with_moments and rows.features is not None and rows.features.shape[1] <= MAX_WIDTH:
            with fitting_arithmetic():
                self.moments = self.moments or ClassMoments(
                    rows.features.shape[1], rows.features.device, self._class_index
                )
                self.moments.add(rows.features, classes.to(rows.features.device))

    def merge(self, other: "HeadStatistics") -> None:
        numbers = self._class_index.numbers
        for label in other._class_index.numbers:
            numbers.setdefault(label, len(numbers))
        self.agreement.merge(other.agreement)
        self.are_objects |= other.are_objects
        if other.moments is not None:
            with fitting_arithmetic():
                means = other.moments.means
                self.moments = self.moments or ClassMoments(means.shape[1], means.device, self._class_index)
                self.moments.merge(other.moments)

    def discriminant(self, labels: list[Any], any_units: bool = False) -> tuple[Tensor, Tensor]:
        """Returns the closed-form (W, b), with a row for each of `labels`."""
        assert self.moments is not None
        order = [self._class_index.numbers[label] for label in labels]
        with fitting_arithmetic():
            weight, bias = fit_discriminant(self.moments, any_units=any_units)
            return weight[order], bias[order]

    def state_dict(self) -> dict[str, Any]:
        return {
            "labels": list(self._class_index.numbers),
            "with_moments": self._with_moments,
            "are_objects": bool(self.are_objects),
            "agreement": self.agreement.state_dict(),
            "width": 0 if self.moments is None else self.moments.means.shape[1],
            "moments": self.moments and self.moments.state_dict(),
        }

    @staticmethod
    def from_state_dict(state: dict[str, Any], device: torch.device) -> "HeadStatistics":
        """Returns a working copy on `device`, after checking every value."""
        statistics = HeadStatistics(bool(state["with_moments"]), state["labels"])
        statistics.are_objects = bool(state["are_objects"])
        statistics.agreement.load_state_dict(state["agreement"])
        if width := checked_count(state["width"]):
            with fitting_arithmetic():
                statistics.moments = ClassMoments(width, device, statistics._class_index)
                statistics.moments.load_state_dict(state["moments"])
        return statistics
