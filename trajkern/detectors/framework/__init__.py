"""This package holds the base classes of detectors, and fits, scores and saves them from their declarations.

The author of a detector needs only the names that are exported here. `detector.py` and `component.py` describe them.
"""

from trajkern.detectors.framework.batch import Batch
from trajkern.detectors.framework.component import Component, accumulated, stored, uses
from trajkern.detectors.framework.detector import Detector
from trajkern.detectors.framework.fitting import Fitting
from trajkern.detectors.framework.registry import register

__all__ = ["Batch", "Component", "Detector", "Fitting", "accumulated", "register", "stored", "uses"]
