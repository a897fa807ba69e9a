"""Runs the examples in the package's docstrings."""

import doctest
from pathlib import Path
from unittest.mock import patch

import pytest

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
    with patch.dict(registry._DETECTORS), patch.dict(component_base.KINDS):  # an example may register a detector
        failed, attempted = doctest.testmod(pytest.importorskip(name, exc_type=ImportError))
    assert attempted
    assert not failed
