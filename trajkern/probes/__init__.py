"""Classifies from all of a model's blocks, with linear probes across depth fused with one on the final state."""

from trajkern.probes.classifier import PathClassifier
from trajkern.probes.comparison import Comparison, Interval, compare

__all__ = ["Comparison", "Interval", "PathClassifier", "compare"]
