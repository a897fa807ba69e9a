"""Builds a copy of the native sources in a temporary folder. CMAKE_BUILD_PARALLEL_LEVEL limits the jobs."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import trajkern

ROOT = Path(__file__).parents[2]
# The caller's compiler flags may not suit a cross compiler, and the other two would change what a nested pytest runs.
_NOT_INHERITED = ("CXXFLAGS", "LDFLAGS", "PYTEST_ADDOPTS", "TRAJKERN_BACKEND")


def require(*tools):
    if sys.platform != "linux":
        pytest.skip("the native tests need Linux")
    if missing := [tool for tool in tools if not shutil.which(tool)]:
        pytest.skip(f"{' and '.join(missing)} not found on PATH")


def run(*command, cwd=None, timeout=900, **variables):
    """The finished process, with stdout and stderr together."""
    environment = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED} | variables
    return subprocess.run(
        command, cwd=cwd, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=timeout
    )


def output_of(*command, **options):
    result = run(*command, **options)
    if result.returncode:
        pytest.fail(f"{' '.join(map(str, command))} ended with {result.returncode}:\n{result.stdout}", pytrace=False)
    return result.stdout


def library(name, compiler="g++"):
    """The path of one of the compiler's own libraries, or a skip."""
    require(compiler)
    path = Path(output_of(compiler, f"-print-file-name={name}").strip())
    if not path.is_absolute():
        pytest.skip(f"{compiler} has no {name}")
    return path


def require_sanitizers():
    library("libasan.so")
    library("libubsan.so")


def run_sanitized_pytest(*arguments, folder, **options):
    """Runs pytest so that it can load a sanitized module, and leaves report.xml in `folder`."""
    return run(
        *(sys.executable, "-m", "pytest", *arguments),
        *("-s", "-p", "no:cacheprovider"),  # without -s, a sanitizer's report would be lost with the process
        *(f"--junitxml={folder / 'report.xml'}", f"--basetemp={folder / 'temporary'}"),
        cwd=folder,
        PYTHONPATH=str(Path(trajkern.__file__).parents[1]),
        # Python links neither. AddressSanitizer must come first, and needs the C++ library to intercept exceptions.
        LD_PRELOAD=f"{library('libasan.so')} {library('libstdc++.so')}",
        # Python and torch free little at exit, and allocate too often to record a stack each time.
        ASAN_OPTIONS="detect_leaks=0:malloc_context_size=0",
        CUDA_VISIBLE_DEVICES="",
        OMP_NUM_THREADS="1",
        **options,
    )


class Build:
    def __init__(self, folder, compiler="g++", **options):
        require("cmake", "ninja", compiler)
        self.source, self.output = folder / "source", folder / "build"
        for part in ("csrc", "tests/native"):
            shutil.copytree(ROOT / part, self.source / part, ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copy(ROOT / "CMakeLists.txt", self.source)
        options = {"CMAKE_CXX_COMPILER": compiler, "TRAJKERN_TESTS": "ON", "TRAJKERN_CUDA": "OFF"} | options
        definitions = [f"-D{name}={value}" for name, value in options.items()]
        self.configure_log = output_of("cmake", "-G", "Ninja", "-S", self.source, "-B", self.output, *definitions)

    def make(self, target):
        return output_of("cmake", "--build", self.output, "--target", target)
