"""Parses the command line, runs a subcommand, and turns its failure into a message."""

import argparse
import importlib
import inspect
import pkgutil
import re
import warnings
from collections.abc import Sequence

from PIL import Image

from trajkern.cli import commands
from trajkern.cli.allocator import keep_freed_memory
from trajkern.cli.console import Status, plain_output, print_notice
from trajkern.core.errors import describe, hint
from trajkern.core.version import __version__
from trajkern.data.images import MAX_PIXELS


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command that `arguments` or else `sys.argv` gives, and returns its exit status."""
    options = _parse(arguments)
    # Pillow refuses above twice this. It is the whole process's setting, so only the program raises it.
    Image.MAX_IMAGE_PIXELS = MAX_PIXELS // 2
    if arguments is None:  # the process is the program's own
        keep_freed_memory()
    with warnings.catch_warnings(), plain_output():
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
            print_notice(f"error: {describe(error, '; --traceback shows where it came from')}")
            return int(Status.FAILED)


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    """Parses the command line. An unknown option gets the usage of its own command, not the program's."""
    options, unknown = _parser().parse_known_args(arguments)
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
