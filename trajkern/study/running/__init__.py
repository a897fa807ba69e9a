"""Runs a checked study in stages, on one process or several, and caches each piece of work."""
