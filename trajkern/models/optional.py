"""Keeps a released import path working."""

from trajkern.optional import import_optional

__all__ = ["import_optional"]
