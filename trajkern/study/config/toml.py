"""Parses a TOML file, within limits on its size and nesting."""

import re
import sys
from pathlib import Path
from typing import Any

from trajkern.core.errors import StudyError
from trajkern.data.text import read_text

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

MAX_STUDY_BYTES = 1_000_000
MAX_KEY_PARTS = 32
BACKSLASH_ADVICE = "write a path with /, or in 'single quotes'"

# The parser's memory grows with the square of a dotted key's length.
_LONG_KEY = re.compile(rf"""(?:\.[ \t]*(?:[\w-]+|"(?:[^"\\\n]|\\.)*"|'[^'\n]*')[ \t]*){{{MAX_KEY_PARTS}}}""")


def read_toml(path: Path) -> dict[str, Any]:
    """Returns the content of a study file, or raises a `StudyError` that says why it cannot be parsed."""
    try:
        text = re.sub(r"\r\n?", "\n", read_text(path, MAX_STUDY_BYTES))
    except ValueError as error:
        raise StudyError([str(error)]) from error
    if _LONG_KEY.search(text):
        raise StudyError([f"{path} is nested too deeply: a dotted key has over {MAX_KEY_PARTS} parts"])
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise StudyError([f"{path} is nested too deeply"]) from None
    except ValueError as error:
        number = re.search(r"at line (\d+)", str(error))
        has_backslash = number and "\\" in text.split("\n")[int(number[1]) - 1]
        advice = f"; a backslash starts an escape: {BACKSLASH_ADVICE}" if has_backslash else ""
        raise StudyError([f"{path} is not TOML: {error}{advice}"]) from error
