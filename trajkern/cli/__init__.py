"""Implements the `trajkern` command."""

from trajkern.cli.program import main

__all__ = ["main"]
