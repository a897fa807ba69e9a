"""Holds what every layer uses: activations, labels, errors, metrics and small helpers."""
