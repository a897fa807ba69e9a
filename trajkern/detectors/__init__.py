"""Detectors: each maps activations to one score for each row, higher for in-distribution."""

from trajkern.detectors import methods  # noqa: F401 (they register)
from trajkern.detectors.framework.batch import Batch
from trajkern.detectors.framework.component import Component, stored, uses
from trajkern.detectors.framework.detector import Detector, fit_together, score_together
from trajkern.detectors.framework.fitting import Fitting
from trajkern.detectors.framework.registry import create_detector, list_detectors, register

Part = Component
"""An earlier name."""

__all__ = [
    "Batch",
    "Component",
    "Detector",
    "Fitting",
    "Part",
    "create_detector",
    "fit_together",
    "list_detectors",
    "register",
    "score_together",
    "stored",
    "uses",
]
