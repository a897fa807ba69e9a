"""Tells a deployed image model when an input is out of distribution."""

from trajkern import errors, metrics, ops
from trajkern.activations import Activations
from trajkern.detectors import Detector, create_detector, fit_together, list_detectors, score_together
from trajkern.errors import NotFittedError
from trajkern.models import extract
from trajkern.scorer import Scorer, ScorerOutput
from trajkern.tuning import rank_detectors, tune

__version__ = "0.1.0"

__all__ = [
    "Activations",
    "Detector",
    "NotFittedError",
    "Scorer",
    "ScorerOutput",
    "create_detector",
    "errors",
    "extract",
    "fit_together",
    "list_detectors",
    "metrics",
    "ops",
    "rank_detectors",
    "score_together",
    "tune",
]
