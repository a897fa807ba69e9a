"""Writes the pages of `trajkern audit` and `trajkern score --report`."""
