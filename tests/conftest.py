import gc
import importlib.util
import os
import sys
import sysconfig
from pathlib import Path

import pytest
import stand_in
import torch


def pytest_addoption(parser):
    parser.addoption("--backend", action="append", help="run the kernel tests on this back end only, or fail")
    parser.addoption("--emulator", type=Path, help="the folder of an emulated CUDA build, to run the kernel tests on")
    parser.addoption("--cpu-build", type=Path, help="the folder of a build whose _cpu replaces the installed one")
    parser.addoption("--stand-in", action="store_true", help="use tests/stand_in as the GPU, over --emulator if given")


def pytest_configure(config):
    gc.set_threshold(50_000)  # by default, Python keeps walking the millions of objects that the imports make
    os.environ["PATH"] += os.pathsep + sysconfig.get_path("scripts")  # for cmake and ninja, in an inactive environment
    if config.getoption("numprocesses", None):
        # Most tests are too small to use a second thread. A file's tests share fixtures, so they stay in one process.
        os.environ.setdefault("OMP_NUM_THREADS", "1")
        config.option.dist, config.option.loadscopereorder = "loadfile", False
    if folder := config.getoption("cpu_build"):
        _use_cpu_build(folder)
    if config.getoption("stand_in"):
        stand_in.install(config.getoption("emulator") or stand_in.build_emulator())
        stand_in.shrink_thresholds()


def pytest_collection_modifyitems(config, items):
    """Without a GPU, test_without_a_gpu.py runs the tests that need one, in a process of their own."""
    if not torch.cuda.is_available():
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("gpu")])
        items[:] = [item for item in items if not item.get_closest_marker("gpu")]
    # The longest files start first, so that no process of a parallel run is left alone with one at the end.
    longest = [
        "test_without_a_gpu.py",
        "test_running.py",
        "test_export.py",
        "test_guides.py",
        "test_docs.py",
    ]
    items.sort(key=lambda item: longest.index(item.path.name) if item.path.name in longest else len(longest))


def _use_cpu_build(folder):
    if "trajkern.ops._cpu" in sys.modules:
        raise pytest.UsageError("--cpu-build comes too late: a plugin or a conftest.py has imported trajkern")
    if not (path := next(folder.glob("_cpu.*.so"), None)):
        raise pytest.UsageError(f"--cpu-build: {folder} has no _cpu extension")
    spec = importlib.util.spec_from_file_location("trajkern.ops._cpu", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    importlib.import_module("trajkern.ops")._cpu = module
