"""A detector maps activations to one score for each row, which is higher for in-distribution inputs."""

from trajkern.detectors import methods  # noqa: F401 (they register)
from trajkern.detectors.framework import Batch, Component, Detector, Fitting, accumulated, register, stored, uses
from trajkern.detectors.framework.detector_base import fit_together, score_together
from trajkern.detectors.framework.registry import create_detector, list_detectors

Part = Component
"""`Part` is the earlier name of `Component`."""

__all__ = [
    "Batch",
    "Component",
    "Detector",
    "Fitting",
    "Part",
    "accumulated",
    "create_detector",
    "fit_together",
    "list_detectors",
    "register",
    "score_together",
    "stored",
    "uses",
]
