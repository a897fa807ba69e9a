"""Finds the manual's pages, and follows one as a reader would."""

import re
import shlex
from pathlib import Path

from trajkern.cli import main

ROOT = Path(__file__).parents[1]
PAGES = {path.relative_to(ROOT).as_posix(): path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]}


def read(name):
    (path,) = (path for path in PAGES.values() if path.name == name)
    return path.read_text("utf-8")


def blocks(name, language):
    return re.findall(f"```{language}\n(.*?)```", read(name), re.S)


def follow(text):
    """Saves each block that has a title, runs the Python and the trajkern commands in order, and returns the names."""
    names = {}
    for language, title, code in re.findall(r'^```(\w+)(?: title="(.*?)")?\n(.*?)^```', text, re.S | re.M):
        if title:
            Path(title).write_text(code, "utf-8")
        elif language == "python":
            exec(code, names)
        elif language == "sh":
            for program, *arguments in (shlex.split(line, comments=True) for line in code.splitlines()):
                assert program != "trajkern" or main(arguments) == 0, arguments
    return names
