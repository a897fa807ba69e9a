"""The names, signatures, settings and flags that programs are written against.

A line of public_surface.txt may gain an optional argument at its end, and nothing else. Run this file to rewrite it.
"""

import argparse
import importlib
import inspect
import re
from pathlib import Path

import pytest

import trajkern
from trajkern.cli.program import _parser

RECORD = Path(__file__).with_name("public_surface.txt")
MODULES = (
    *("", ".analysis", ".data", ".detectors", ".errors", ".metrics", ".models", ".ops", ".probes", ".storage"),
    *(".study", ".study.statistics", ".trajectory", ".tuning"),
    *(".integrations.pytorch_ood", ".integrations.sklearn"),
)


def signature(function):
    parameters = [each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()]
    return re.sub(" at 0x[0-9a-f]+", "", str(inspect.Signature(parameters)))


def is_ours(value):
    return str(getattr(value, "__module__", "")).startswith("trajkern")


def class_lines(name, kind):
    bases = [base for base in kind.__mro__ if is_ours(base)]
    if issubclass(kind, BaseException):
        yield f"{name}: {kind.__base__.__name__}"
    else:
        yield name + (signature(kind) if any(vars(base).keys() & {"__init__", "__new__"} for base in bases) else "")
    members = {member for base in bases for member in vars(base) if member[0] != "_" or member == "__call__"}
    for member in sorted(members):
        if not callable(value := getattr(kind, member)):
            yield f"{name}.{member}"
        elif is_ours(value):
            yield f"{name}.{member}{signature(value)}"


def library_lines():
    first_names = {}
    for module_path in (f"trajkern{suffix}" for suffix in MODULES):
        module = importlib.import_module(module_path)
        own = [name for name, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
        for name in sorted(getattr(module, "__all__", [name for name in own if name[0] != "_"])):
            value, path = getattr(module, name), f"{module_path}.{name}"
            if not callable(value) or not is_ours(value):
                yield path
            elif first_names.setdefault(value, path) != path:
                yield f"{path} = {first_names[value]}"
            else:
                yield from class_lines(path, value) if inspect.isclass(value) else [path + signature(value)]


def detector_lines():
    for name in trajkern.list_detectors(conditional=True):
        if type(detector := trajkern.create_detector(name)).__module__.startswith("trajkern."):
            yield f"detector {name}({', '.join(f'{key}={value!r}' for key, value in detector.settings.items())})"


def command_lines():
    (commands,) = (action for action in _parser()._actions if isinstance(action, argparse._SubParsersAction))
    for command, parser in commands.choices.items():
        for action in parser._actions[1:]:
            flags = " ".join(action.option_strings) or action.dest.upper()
            yield f"trajkern {command} {flags}" + (" (required)" if action.required else f" = {action.default}")


def surface():
    return [*library_lines(), *detector_lines(), *command_lines()]


def test_it_is_as_recorded():
    for package in ("trajkern.study", "pytorch_ood", "sklearn"):
        pytest.importorskip(package)
    assert surface() == RECORD.read_text("utf-8").splitlines()


if __name__ == "__main__":
    RECORD.write_text("\n".join(surface()) + "\n", "utf-8")
