"""Chooses settings and detectors on validation data."""

from trajkern.tuning.result import SearchResult, Trial
from trajkern.tuning.search import rank_detectors, tune

__all__ = ["SearchResult", "Trial", "rank_detectors", "tune"]
