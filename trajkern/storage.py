"""Lets tools find the documented `trajkern.storage`. An import gives `trajkern.io.storage` itself."""

from trajkern.io.storage import *  # noqa: F403
