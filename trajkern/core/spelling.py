"""Finds what a misspelt name was meant to be."""

import difflib
from collections.abc import Iterable

_LEAST_LIKENESS = 0.75
"""This allows one wrong letter in four."""


def closest(word: object, known: Iterable[str]) -> str | None:
    """Returns the known name that is much like the word, whatever the letter case, or else None."""
    by_lower_case, typed = {name.lower(): name for name in known}, str(word).lower()
    nearest = difflib.get_close_matches(typed, by_lower_case, 1, _LEAST_LIKENESS)
    # Two swapped letters are too large a part of a short name to pass that test.
    nearest = nearest or [name for name in by_lower_case if len(name) < 4 and sorted(name) == sorted(typed)]
    return by_lower_case[nearest[0]] if nearest else None
