"""Analyses what a network's blocks do to its inputs, from their states."""

from trajkern.analysis.plots import plot_continuity, plot_profiles
from trajkern.analysis.prediction import Continuity, continuity
from trajkern.analysis.profiles import Profile, profile
from trajkern.analysis.updates import Update, decompose

__all__ = ["Continuity", "Profile", "Update", "continuity", "decompose", "plot_continuity", "plot_profiles", "profile"]
