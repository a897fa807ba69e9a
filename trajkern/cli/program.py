"""Parses the command line, runs a subcommand, and turns its failure into a message."""

import argparse
import importlib
import inspect
import pkgutil
import re
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from trajkern.cli import commands
from trajkern.cli.allocator import keep_freed_memory
from trajkern.cli.console import Status, plain_output, print_notice
from trajkern.core.data_names import CALIBRATION_DATA, naming_data
from trajkern.core.errors import describe, hint
from trajkern.core.paths import path_hint
from trajkern.core.version import __version__
from trajkern.data.images import MAX_PIXELS

_OUTPUTS = ("out", "report", "table", "heat_maps", "cache")


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command that `arguments` or else `sys.argv` gives, and returns its exit status."""
    options = _parse(arguments)
    # Pillow refuses above twice this. It is the whole process's setting, so only the program raises it.
    Image.MAX_IMAGE_PIXELS = MAX_PIXELS // 2
    if arguments is None:  # the process is the program's own
        keep_freed_memory()
    data = getattr(options, "data", None)
    names = {"train": data, CALIBRATION_DATA: data, "val": getattr(options, "val", None)}
    with warnings.catch_warnings(), plain_output(), naming_data(names):
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)
        warnings.showwarning = lambda message, *_, **__: print_notice(f"warning: {message}")
        try:
            return int(options.run(options))
        except KeyboardInterrupt:
            print_notice("interrupted")
            return int(Status.INTERRUPTED)
        except Exception as error:
            if options.traceback:
                raise
            message = describe(error, "; --traceback shows where it came from")
            print_notice(f"error: {message}{_hint_of_input(message, options) if isinstance(error, OSError) else ''}")
            return int(Status.FAILED)


def _hint_of_input(message: str, options: argparse.Namespace) -> str:
    """Suggests a path for the missing input that a message names, whichever library failed to open it."""
    if "did you mean" in message:
        return ""
    values = (value for name, value in vars(options).items() if name not in _OUTPUTS)
    paths = (each for value in values for each in (value if isinstance(value, list) else [value]))
    return next(filter(None, (path_hint(p) for p in paths if isinstance(p, Path) and str(p) in message)), "")


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    """Parses the command line. An unknown option gets the usage of its own command, not the program's."""
    parser, words = _parser(), sys.argv[1:] if arguments is None else arguments
    names = [name for _, name, _ in pkgutil.iter_modules(commands.__path__)]
    if words and not words[0].startswith("-") and words[0] not in names:
        parser.error(f"there is no command {words[0]!r}; {hint(words[0], names)}")
    options, unknown = parser.parse_known_args(words)
    if unknown:
        known = re.findall(r"--[\w-]+", options.parser.format_usage())
        advice = hint(unknown[0].partition("=")[0], known, f"see {options.parser.prog} --help")
        options.parser.error(f"unrecognized arguments: {' '.join(unknown)}; {advice}")
    return options


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="trajkern", description="Tell when an image or a vector is out of distribution (OOD)."
    )
    parser.add_argument("--version", action="version", version=f"trajkern {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for _, name, _ in pkgutil.iter_modules(commands.__path__):
        command = importlib.import_module(f"{commands.__name__}.{name}")
        summary = inspect.getdoc(command)
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        command.add_arguments(subparser)
        subparser.add_argument("--traceback", action="store_true", help="show where an error came from")
        subparser.set_defaults(run=command.run, parser=subparser)
    return parser
