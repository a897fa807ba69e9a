"""Keeps what a fit saw of its inputs, and names later inputs that cannot have been prepared in the same way."""

from trajkern.input_checks.check import InputCheck
from trajkern.input_checks.preprocessing import compare_preprocessing
from trajkern.input_checks.profiler import InputProfiler

__all__ = ["InputCheck", "InputProfiler", "compare_preprocessing"]
