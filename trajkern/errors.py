"""Lets tools find the documented `trajkern.errors`. An import gives `trajkern.core.errors` itself."""

from trajkern.core.errors import *  # noqa: F403
