"""Runs the driver in cpu/ under sanitizers, and under qemu on processors that this machine is not.

tests/fuzz runs from here too, so that one process builds the sanitized kernels once.
"""

import os
import platform
import random
import re
import sys
from importlib.util import find_spec
from pathlib import Path
from xml.etree import ElementTree

import pytest
from builds import ROOT, Build, library, output_of, require, require_sanitizers, run_sanitized_pytest

from trajkern.ops.backend import cpu_targets

OPS = ("knn", "mahalanobis", "surprise", "linear-surprise", "fold-roots")
ARM_COMPILER = "aarch64-linux-gnu-g++"
NEWER_X86 = ("avx2-vnni", "avx512-bw", "avx512-vnni", "avx512-bf16")


def leaving_out(names):
    """The options that keep these targets from being compiled, which takes most of a build's time."""
    return {f"compiles_{name.replace('-', '_')}": "OFF" for name in names}


def build_driver(folder, **options):
    build = Build(folder, TRAJKERN_PYTHON="OFF", **options)
    build.make("cpu_tests")
    return build.output / "cpu_tests"


def targets(*driver):
    # qemu warns about the features of a model that it cannot emulate.
    return [line for line in output_of(*driver, "--list").splitlines() if "warning" not in line]


def assert_passes(driver, expected_targets):
    assert targets(*driver) == expected_targets
    passed = re.findall(r"^passed (\S+) (\S+): [1-9]\d* checks", output_of(*driver), re.MULTILINE)
    assert set(passed) >= {(target, op) for target in expected_targets for op in OPS}


@pytest.fixture(scope="module")
def sanitized(tmp_path_factory):
    require_sanitizers()
    options = {"Python_EXECUTABLE": sys.executable} if find_spec("pybind11") else {"TRAJKERN_PYTHON": "OFF"}
    options |= leaving_out({*NEWER_X86} - {*cpu_targets()})
    return Build(tmp_path_factory.mktemp("sanitized"), TRAJKERN_SANITIZE="ON", **options)


@pytest.mark.builds
def test_every_target_here_under_sanitizers(sanitized):
    sanitized.make("cpu_tests")
    driver = sanitized.output / "cpu_tests"
    available = targets(driver)
    assert available == cpu_targets()
    assert_passes([driver], available)


@pytest.mark.builds
def test_fuzzing_under_sanitizers(sanitized, tmp_path):
    pytest.importorskip("pybind11")
    sanitized.make("_cpu")
    (extension,) = sanitized.output.glob("_cpu.*.so")
    assert b"__asan_report_load" in extension.read_bytes()
    assert b"__ubsan_handle" in extension.read_bytes()

    # A sanitizer ends the process before hypothesis can print the example, so the seed is the way back to it.
    is_long = os.environ.get("TRAJKERN_FUZZ") == "long"
    seed = [f"--hypothesis-seed={random.SystemRandom().getrandbits(32)}"] if is_long else []
    folder, timeout = ROOT / "tests" / "fuzz", 4 * 3600 if is_long else 900
    result = run_sanitized_pytest(
        folder, "-v", f"--cpu-build={sanitized.output}", *seed, folder=tmp_path, timeout=timeout
    )
    assert result.returncode == 0, " ".join([result.stdout, *seed])

    report = ElementTree.parse(tmp_path / "report.xml")
    assert report.find(".//property[@name='extension']").get("value") == str(extension)
    ran = {case.get("classname").split(".")[-1] for case in report.iter("testcase") if case.find("skipped") is None}
    assert ran == {path.stem for path in folder.glob("test_*.py")}


@pytest.fixture(scope="module")
def on_arm(tmp_path_factory):
    require(ARM_COMPILER, "qemu-aarch64")
    system_root = library("ld-linux-aarch64.so.1", ARM_COMPILER).parent.resolve().parent
    driver = build_driver(
        tmp_path_factory.mktemp("aarch64"),
        compiler=ARM_COMPILER,
        CMAKE_SYSTEM_NAME="Linux",
        CMAKE_SYSTEM_PROCESSOR="aarch64",
        TRAJKERN_STRICT="ON",  # no other build on x86 would show a warning in the NEON code
    )
    return lambda model: ["qemu-aarch64", "-L", system_root, "-cpu", model, driver]


@pytest.mark.builds
def test_arm(on_arm):
    assert_passes(on_arm("cortex-a76"), ["neon-dot", "neon-base", "portable"])


@pytest.mark.builds
def test_arm_without_dot_products(on_arm):
    assert_passes(on_arm("cortex-a53"), ["neon-base", "portable"])


@pytest.fixture(scope="module")
def qemu_x86():
    if platform.machine() != "x86_64":
        pytest.skip("needs a compiler for x86-64")
    require("qemu-x86_64")
    version = re.search(r"version (\d+)\.(\d+)", output_of("qemu-x86_64", "--version"))
    if (int(version[1]), int(version[2])) < (7, 2):
        pytest.skip("qemu emulates AVX2 from version 7.2 on")
    return lambda model: ["qemu-x86_64", "-cpu", model]


@pytest.mark.parametrize("model", ["Haswell", "Nehalem", "SandyBridge", "Haswell,-fma", "Haswell,-xsave"])
def test_the_installed_kernels_take_avx2_only_with_all_of_its_parts(qemu_x86, model):
    script = "import sys; sys.path.append(sys.argv[1]); import _cpu; print('targets:', *_cpu.targets())"
    folder = Path(find_spec("trajkern.ops._cpu").origin).parent
    output = output_of(*qemu_x86(model), sys.executable, "-ISc", script, folder)
    assert output.endswith("targets: avx2 portable\n" if model == "Haswell" else "targets: portable\n"), output


@pytest.mark.slow  # test_machine_code.py looks for the same fault without a build
def test_the_driver_passes_on_an_older_x86(qemu_x86, tmp_path):
    driver = build_driver(tmp_path)
    assert_passes([*qemu_x86("Nehalem"), driver], ["portable"])
    assert_passes([*qemu_x86("Haswell"), driver], ["avx2", "portable"])
