"""Everything that `Scorer.fit` learns, and its form in a file."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trajkern.detectors import Detector
from trajkern.detectors.serialise import dump_detector, restore_detector
from trajkern.scorer.calibration import Calibration
from trajkern.scorer.head import Head


@dataclass(frozen=True)
class State:
    detector: Detector
    head: Head
    calibration: Calibration
    model_fingerprint: str

    @property
    def device(self) -> torch.device:
        return self.calibration.scores.device

    def to(self, device: torch.device) -> "State":
        self.detector.to(device)
        return replace(self, head=self.head.to(device), calibration=self.calibration.to(device))

    def dump(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        detector, tensors = dump_detector(self.detector)
        description: dict[str, Any] = {"model_fingerprint": self.model_fingerprint, "detector": detector}
        tensors["calibration.scores"] = self.calibration.scores
        if self.head.fitted is not None:
            tensors["head.weight"], tensors["head.bias"] = self.head.fitted
        if isinstance(self.head.classes, Tensor):
            tensors["head.classes"] = self.head.classes
        elif self.head.classes is not None:
            description["classes"] = _dump_names(self.head.classes)
        return description, tensors

    @staticmethod
    def restore(description: dict[str, Any], tensors: dict[str, Tensor]) -> "State":
        fitted = (tensors["head.weight"], tensors["head.bias"]) if "head.weight" in tensors else None
        names = description.get("classes")
        classes = tensors.get("head.classes") if names is None else _restore_names(names)
        return State(
            restore_detector(description["detector"], tensors),
            Head(fitted, classes),
            Calibration(tensors["calibration.scores"]),
            description["model_fingerprint"],
        )


def _dump_names(labels: np.ndarray) -> dict[str, Any]:
    # Latin-1 gives every byte a character.
    values = (np.char.decode(labels, "latin-1") if labels.dtype.kind == "S" else labels).tolist()
    if unknown := [value for value in values if not isinstance(value, str | int | float | None)]:
        raise TypeError(f"a file holds labels that are numbers, strings or bytes, not {unknown[0]!r}")
    return {"values": values, "dtype": labels.dtype.str}


def _restore_names(names: dict[str, Any]) -> np.ndarray:
    dtype = np.dtype(names["dtype"])
    return np.array([value.encode("latin-1") if dtype.kind == "S" else value for value in names["values"]], dtype)
