"""Drives the CMake build. pyproject.toml has the rest."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

NAMED_ARCHITECTURES = {
    "Turing": "7.5+PTX",
    "Ampere": "8.0 8.6+PTX",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0 12.0+PTX",
}


def cuda_options(arch_list: str) -> list[str]:
    """Turn a TORCH_CUDA_ARCH_LIST such as "8.0;9.0+PTX" into CMake's form."""
    architectures = []
    for name in arch_list.replace(";", " ").split():
        for entry in NAMED_ARCHITECTURES.get(name, name).split():
            match = re.fullmatch(r"(\d+)\.(\d[af]?)(\+PTX)?", entry)
            if not match:
                raise ValueError(f"TORCH_CUDA_ARCH_LIST has {entry!r}; write entries such as 8.0 or 9.0+PTX")
            if (int(match[1]), int(match[2][0])) >= (7, 5):  # older GPUs lack the instructions, and take the fallback
                architectures.append(match[1] + match[2] + ("" if match[3] else "-real"))
    if not arch_list.strip():
        return []
    return [f"-DTRAJKERN_CUDA_ARCHITECTURES={';'.join(architectures)}" if architectures else "-DTRAJKERN_CUDA=OFF"]


class CMakeBuild(build_ext):
    def build_extensions(self) -> None:
        modules = [Path(self.get_ext_fullpath(extension.name)).resolve() for extension in self.extensions]
        for module in modules:
            module.unlink(missing_ok=True)  # an earlier build may have had nvcc
        configure = [
            *("cmake", "--fresh", "-G", "Ninja", "-S", str(Path(__file__).parent), "-B", self.build_temp),
            f"-DPython_EXECUTABLE={Path(sys.executable).as_posix()}",  # CMake takes a backslash for an escape
            f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={modules[0].parent.as_posix()}",
            *cuda_options(os.environ.get("TORCH_CUDA_ARCH_LIST", "")),
            *shlex.split(os.environ.get("CMAKE_ARGS", "")),
        ]
        subprocess.run(configure, check=True)
        subprocess.run(["cmake", "--build", self.build_temp], check=True)


if __name__ == "__main__":
    setup(
        ext_modules=[Extension("trajkern.ops._cpu", []), Extension("trajkern.ops._cuda", [], optional=True)],
        cmdclass={"build_ext": CMakeBuild},
    )
