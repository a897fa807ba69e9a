"""Detectors: each maps activations to one score for each row, higher for in-distribution."""

from trajkern.detectors import (  # noqa: F401 (they register)
    adascale,
    ats,
    default,
    geometry,
    gram,
    klm,
    knn,
    logits,
    mahalanobis,
    nnguide,
    odin,
    shaping,
    she,
    surprise,
    tempscale,
    vim,
    xmds,
)
from trajkern.detectors.base import Detector, fit_together, score_together
from trajkern.detectors.batch import Batch
from trajkern.detectors.fitting import Fitting
from trajkern.detectors.part import Part, stored, uses
from trajkern.detectors.registry import create_detector, list_detectors, register

__all__ = [
    "Batch",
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
