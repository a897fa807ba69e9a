"""trajkern needs nothing that Windows lacks. tests/native/test_windows_build.py covers the kernels."""

import ast
import importlib
import os
import pkgutil
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from children import in_a_child, needs_linux

import trajkern

PACKAGE = Path(trajkern.__file__).parent
SOURCES = {path.relative_to(PACKAGE): ast.parse(path.read_bytes()) for path in PACKAGE.rglob("*.py")}


def import_every_module():
    for module in pkgutil.walk_packages([str(PACKAGE)], "trajkern."):
        try:
            if module.name != "trajkern.__main__":  # which runs the program
                importlib.import_module(module.name)
        except ImportError as error:
            if "on Windows" in str(error):  # and not an extra, or the CUDA kernels, that this install lacks
                raise


def the_main_job():
    from stand_in import windows

    for name in [name for name in sys.modules if name.startswith("trajkern") and ".ops._c" not in name]:
        del sys.modules[name]
    windows.install()
    import_every_module()
    assert not sys.modules["trajkern.core.forking"]._CAN_FORK
    runpy.run_path(str(Path(__file__).with_name("main_job.py")))

    from trajkern.cli import main
    from trajkern.io import storage
    from trajkern.ops import KnnBank

    np.savez("grün.npz", vectors=np.random.default_rng(0).normal(size=(300, 8)))
    for line in ("fit grün.npz --out scorer", "update scorer grün.npz", "score scorer grün.npz --out scores.csv"):
        assert main([*line.split(), "--traceback"]) == 0

    storage.MAPPED_BYTES = 1
    KnnBank(torch.eye(4)).save("bank")
    mapped = KnnBank.load("bank")
    with pytest.raises(PermissionError, match=r"cannot replace .*bank.*choose another name"):
        mapped.save("bank")
    assert torch.equal(KnnBank.load("bank").rows, torch.eye(4))
    assert sorted(os.listdir()) == ["bank", "grün.npz", "scorer", "scores.csv"]


@needs_linux
def test_every_module_imports_and_the_main_job_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert in_a_child(the_main_job) == 0


@needs_linux
def test_no_line_that_the_job_misses_needs_posix():
    from stand_in.windows import MODULES, NAMES

    found = set()
    for path, tree in SOURCES.items():
        for node in ast.walk(tree):
            match node:
                case ast.Attribute(value=ast.Name(id=module), attr=name) if name in NAMES.get(module, ()):
                    found.add((path.name, name))
                case ast.alias(name=name) | ast.ImportFrom(module=name) if name in MODULES:
                    found.add((path.name, name))
    assert found == {("forking.py", "register_at_fork"), ("tensor_file.py", "MAP_PRIVATE")}  # each behind a check


def _is_text_without_encoding(call):
    name = getattr(call.func, "attr", None) or getattr(call.func, "id", None)
    owner = ast.unparse(call.func).rpartition(".")[0]
    if name in ("read_text", "write_text"):
        is_text = bool(owner)  # trajkern's own function of that name reads bytes
    else:
        modes = [each.value for each in call.args if isinstance(each, ast.Constant)]
        is_text = name == "open" and owner not in ("Image", "archive") and not any("b" in mode for mode in modes)
    return is_text and "utf-8" not in ast.unparse(call)


def test_every_text_file_names_its_encoding():
    calls = [(path, node) for path, tree in SOURCES.items() for node in ast.walk(tree) if isinstance(node, ast.Call)]
    assert [f"{path}:{call.lineno}" for path, call in calls if _is_text_without_encoding(call)] == []
