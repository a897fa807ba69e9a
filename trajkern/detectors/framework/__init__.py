"""The base classes of detectors, and the code that fits, scores and saves them from their declarations."""
