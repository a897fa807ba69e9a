import importlib.util
import sys
from pathlib import Path

import pytest


def pytest_addoption(parser):
    parser.addoption("--backend", action="append", help="run the kernel tests on this back end only, or fail")
    parser.addoption("--emulator", type=Path, help="the folder of an emulated CUDA build, to run the kernel tests on")
    parser.addoption("--cpu-build", type=Path, help="the folder of a build whose _cpu replaces the installed one")


def pytest_configure(config):
    if not (folder := config.getoption("cpu_build")):
        return
    if "trajkern.ops._cpu" in sys.modules:
        raise pytest.UsageError("--cpu-build comes too late: a plugin or a conftest.py has imported trajkern")
    if not (path := next(folder.glob("_cpu.*.so"), None)):
        raise pytest.UsageError(f"--cpu-build: {folder} has no _cpu extension")
    spec = importlib.util.spec_from_file_location("trajkern.ops._cpu", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    importlib.import_module("trajkern.ops")._cpu = module
