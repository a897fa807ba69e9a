"""Reads and writes the table of results, and turns it into an HTML report."""
