"""Tells a deployed image model when an input is out of distribution."""

import importlib
from types import ModuleType

from trajkern import _compat, analysis, ops, probes
from trajkern.auditing import Audit, audit
from trajkern.core import errors, metrics
from trajkern.core.activations import Activations
from trajkern.core.errors import NotFittedError
from trajkern.core.version import __version__ as __version__
from trajkern.detectors import Detector, create_detector, fit_together, list_detectors, score_together
from trajkern.models import extract
from trajkern.monitor import Monitor, MonitorStatus
from trajkern.probes import PathClassifier
from trajkern.scorer import Explanation, Scorer, ScorerOutput
from trajkern.tuning import rank_detectors, tune

__all__ = [
    "Activations",
    "Audit",
    "Detector",
    "Explanation",
    "Monitor",
    "MonitorStatus",
    "NotFittedError",
    "PathClassifier",
    "Scorer",
    "ScorerOutput",
    "analysis",
    "audit",
    "create_detector",
    "errors",
    "extract",
    "fit_together",
    "list_detectors",
    "metrics",
    "ops",
    "probes",
    "rank_detectors",
    "score_together",
    "tune",
]

_compat.install()


def __getattr__(name: str) -> ModuleType:
    """`trajkern.study` needs optional packages, so it is imported on first use."""
    if name == "study":
        return importlib.import_module("trajkern.study")
    raise AttributeError(f"module 'trajkern' has no attribute {name!r}")
