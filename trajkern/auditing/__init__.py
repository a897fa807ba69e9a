"""Finds the outliers, duplicates and wrong labels of a data set, by comparing its rows with each other."""

from trajkern.auditing.main import audit
from trajkern.auditing.result import Audit

__all__ = ["Audit", "audit"]
