"""Adapts the detectors to other libraries' interfaces. Only an adapter's own module imports its library."""
