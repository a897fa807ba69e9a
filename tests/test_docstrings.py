"""Runs the examples in the package's docstrings, and checks that the public surface is documented."""

import doctest
import inspect
import re
from dataclasses import is_dataclass
from operator import attrgetter
from pathlib import Path
from unittest.mock import patch

import pytest
from test_public_surface import MODULES as PUBLIC_MODULES
from test_public_surface import RECORD

import trajkern
from trajkern.detectors.framework import component_base, registry

PACKAGE = Path(trajkern.__file__).parent
MODULES = [
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted(PACKAGE.rglob("*.py"))
    if ">>> " in path.read_text("utf-8")
]


@pytest.mark.parametrize("name", MODULES)
def test_the_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = pytest.importorskip(name, exc_type=ImportError)
    if ">>> import timm" in Path(module.__file__).read_text("utf-8"):
        pytest.importorskip("timm")
    with patch.dict(registry._DETECTORS), patch.dict(component_base.KINDS):  # an example may register a detector
        failed, attempted = doctest.testmod(module)
    assert attempted
    assert not failed


def public_paths():
    """Lists the library's part of the public surface, with whether each line has a signature. Aliases are left out."""
    lines = RECORD.read_text("utf-8").splitlines()
    found = (re.fullmatch(r"(trajkern\.[\w.]+)(\(.*|: .*)?", line) for line in lines)
    return [pytest.param(match[1], "(" in match[0], id=match[1]) for match in found if match]


def documented_names(docstring, heading):
    section = re.search(rf"^{heading}:\n((?: +.*\n?|\n)*)", docstring, re.MULTILINE)
    return set(re.findall(r"^ {4}\**(\w+):", section[1], re.MULTILINE)) if section else set()


@pytest.mark.parametrize(("path", "has_signature"), public_paths())
def test_the_public_surface_documents_its_arguments(path, has_signature):
    module = max((f"trajkern{each}" for each in PUBLIC_MODULES if path.startswith(f"trajkern{each}.")), key=len)
    value = attrgetter(path.removeprefix(f"{module}."))(pytest.importorskip(module, exc_type=ImportError))
    if not (has_signature or inspect.isclass(value) or isinstance(value, property)):
        return  # a constant, a field or a module
    docstring = inspect.cleandoc(value.__doc__ or "") if inspect.isclass(value) else inspect.getdoc(value)
    assert docstring, "it has no docstring"
    documented = documented_names(docstring, "Args")
    if is_dataclass(value) or hasattr(value, "_field_defaults"):  # a record's arguments are its attributes
        documented |= documented_names(docstring, "Attributes")
    arguments = set(inspect.signature(value).parameters) - {"self"} if has_signature else set()
    assert sorted(arguments - documented) == []
