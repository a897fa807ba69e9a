"""Lets tools find the documented `trajkern.metrics`. An import gives `trajkern.core.metrics` itself."""

from trajkern.core.metrics import *  # noqa: F403
