"""Reads and checks a study: its file, its data, its models and its detectors."""
