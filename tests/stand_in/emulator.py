"""Builds the CUDA sources over the host emulator, and loads the result."""

import importlib.util
import subprocess
import sys
from pathlib import Path
from types import ModuleType

ROOT = Path(__file__).parents[2]
MODULE = "trajkern.ops._cuda"


def build_emulator(folder: Path = ROOT / "build" / "emulator") -> Path:
    """Builds this checkout's emulated module in `folder`, or brings it up to date, and returns `folder`."""
    if not (folder / "build.ninja").is_file():
        options = ["-DTRAJKERN_TESTS=ON", "-DTRAJKERN_CUDA=OFF", f"-DPython_EXECUTABLE={sys.executable}"]
        _cmake("-G", "Ninja", "-S", str(ROOT), "-B", str(folder), *options)
    _cmake("--build", str(folder), "--target", "emulated_cuda")
    return folder


def load_emulator(folder: Path) -> ModuleType:
    """Makes the module that was built in `folder` take the place of `trajkern.ops._cuda`."""
    if MODULE in sys.modules:
        raise RuntimeError(f"{MODULE} is already imported, so the emulator can no longer take its place")
    if not (path := next(folder.glob("_cuda.*.so"), None)):
        raise FileNotFoundError(f"{folder} has no emulated _cuda module: build the target emulated_cuda there")
    spec = importlib.util.spec_from_file_location(MODULE, path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[MODULE] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    vars(importlib.import_module("trajkern.ops"))["_cuda"] = module
    return module


def _cmake(*arguments: str) -> None:
    result = subprocess.run(["cmake", *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if result.returncode:
        raise RuntimeError(f"cmake {' '.join(arguments)} ended with {result.returncode}:\n{result.stdout}")
