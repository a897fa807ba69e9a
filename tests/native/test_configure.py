import sys

import pytest
from builds import Build, output_of


def test_without_nvcc_only_the_cpu_module_is_built(tmp_path):
    pytest.importorskip("pybind11")
    options = {"TRAJKERN_CUDA": "ON", "TRAJKERN_TESTS": "OFF", "CMAKE_CUDA_COMPILER": "NOTFOUND"}
    build = Build(tmp_path, Python_EXECUTABLE=sys.executable, **options)
    assert "CUDA tensors will take the slower fallback" in build.configure_log
    commands = output_of("ninja", "-C", build.output, "-t", "commands")
    assert "bindings/cpu.cpp" in commands
    assert "bindings/cuda.cpp" not in commands
    assert "-march=native" not in commands
