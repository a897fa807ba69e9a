"""Runs the driver in cpu/ under sanitizers, and under qemu on processors that this machine is not."""

import platform
import re

import pytest
from builds import Build, library, output_of, require, require_sanitizers

OPS = ("knn", "mahalanobis", "surprise")
ARM_COMPILER = "aarch64-linux-gnu-g++"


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


def test_every_target_here_under_sanitizers(tmp_path):
    require_sanitizers()
    driver = build_driver(tmp_path, TRAJKERN_SANITIZE="ON")
    available = targets(driver)
    assert available[-1] == "portable"
    assert_passes([driver], available)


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


@pytest.mark.parametrize(
    ("model", "expected"),
    [("cortex-a76", ["neon-dot", "neon-base", "portable"]), ("cortex-a53", ["neon-base", "portable"])],
    ids=["with dot products", "without"],
)
def test_arm(on_arm, model, expected):
    assert_passes(on_arm(model), expected)


@pytest.fixture(scope="module")
def on_x86(tmp_path_factory):
    if platform.machine() != "x86_64":
        pytest.skip("needs a compiler for x86-64")
    require("qemu-x86_64")
    version = re.search(r"version (\d+)\.(\d+)", output_of("qemu-x86_64", "--version"))
    if (int(version[1]), int(version[2])) < (7, 2):
        pytest.skip("qemu emulates AVX2 from version 7.2 on")
    driver = build_driver(tmp_path_factory.mktemp("x86_64"))
    return lambda model: ["qemu-x86_64", "-cpu", model, driver]


@pytest.mark.parametrize(
    ("model", "expected"), [("Nehalem", ["portable"]), ("Haswell", ["avx2", "portable"])], ids=["Nehalem", "Haswell"]
)
def test_no_newer_instruction_reaches_an_older_x86(on_x86, model, expected):
    assert_passes(on_x86(model), expected)


@pytest.mark.parametrize("model", ["SandyBridge", "Haswell,-fma", "Haswell,-xsave"])
def test_avx2_needs_all_of_its_parts(on_x86, model):
    assert targets(*on_x86(model)) == ["portable"]
