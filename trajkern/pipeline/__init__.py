"""The stages of a fit: record, split, choose the head, fit, select, calibrate.

Start with `run.py`, which takes one detector through them. A grid search fits its candidates with `select.py`.
"""
