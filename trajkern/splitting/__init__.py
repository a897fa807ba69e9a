"""Finds duplicate rows, and splits data so that they stay on one side."""
