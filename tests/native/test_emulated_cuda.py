"""Runs tests/ops on the CUDA sources, built over emulator/ with sanitizers, and shows that those tests can fail."""

import re
import shutil
import sys
from collections import Counter
from xml.etree import ElementTree

import pytest
from builds import ROOT, Build, require_sanitizers, run_sanitized_pytest

pytestmark = pytest.mark.builds

TESTS = ROOT / "tests" / "ops"
# What each mutant must fail. Its sizes fit no tile.
PROBE_FILE, PROBE_NAME = "test_cuda_paths", "test_every_tile_shape_of_surprise[emulated]"


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    require_sanitizers()
    pytest.importorskip("pybind11")
    return Build(tmp_path_factory.mktemp("emulated"), TRAJKERN_SANITIZE="ON", Python_EXECUTABLE=sys.executable)


def run_emulated(build, tests, folder):
    """Bring the build up to date, and run pytest on it, with a report in `folder`."""
    build.make("emulated_cuda")
    return run_sanitized_pytest(tests, "-k", "emulated", f"--emulator={build.output}", folder=folder)


def test_the_kernel_tests_pass(build, tmp_path):
    result = run_emulated(build, TESTS, tmp_path)
    assert result.returncode == 0, result.stdout
    cases = list(ElementTree.parse(tmp_path / "report.xml").iter("testcase"))
    passed = [
        (case.get("classname").split(".")[-1], case.get("name")) for case in cases if case.find("skipped") is None
    ]
    assert len(passed) == len(cases), "some tests were skipped"
    assert (PROBE_FILE, PROBE_NAME) in passed
    counts = Counter(file for file, _ in passed)
    for file in ("test_knn_op", "test_mahalanobis_op", "test_surprise_op", "test_every_op", "test_cuda_counts"):
        assert counts[file] >= 10, f"only {counts[file]} tests of {file} ran"


@pytest.fixture
def probe_mutant(build, tmp_path):
    """Replaces `pattern` in the build's own copy of a CUDA source, and runs the probe."""

    def probe(file, pattern, replacement):
        path = build.source / "csrc" / "cuda" / file
        mutant, count = re.subn(pattern, replacement, path.read_text())
        assert count == 1, f"{file} has {count} matches of {pattern}: point this mutation at the code as it is now"
        original = shutil.copyfile(path, tmp_path / file)
        path.write_text(mutant)
        try:
            return run_emulated(build, f"{TESTS / PROBE_FILE}.py::{PROBE_NAME}", tmp_path)
        finally:
            shutil.copyfile(original, path)

    return probe


def test_a_missing_bounds_check_is_caught(probe_mutant):
    # The values read are then multiplied by zero padding, so only the sanitizer can be sure to tell.
    result = probe_mutant("surprise.cu", r"[\w +*]+ < model\.width \? (difference\([^()]*\)) : 0", r"\1")
    assert result.returncode != 0
    assert "AddressSanitizer: heap-buffer-overflow" in result.stdout, result.stdout
    assert "subtract_routes" in result.stdout, result.stdout


@pytest.mark.slow
def test_a_missing_barrier_is_caught(probe_mutant):
    # Warps then read a stage of shared memory that others have not yet filled.
    result = probe_mutant("product.cuh", r"(wait_for_copies<.*>\(\);\s*)__syncthreads\(\);", r"\1")
    assert result.returncode == pytest.ExitCode.TESTS_FAILED, result.stdout
    assert "AssertionError: Tensor-likes are not close" in result.stdout, result.stdout


@pytest.mark.slow
def test_an_overrun_into_the_next_part_of_the_workspace_is_caught(probe_mutant):
    result = probe_mutant(
        "surprise.cu", r"(hidden = arena.take<float>\(rows \* padded<float>\(model.hidden\))", r"\1 - 1"
    )
    assert result.returncode != 0
    assert "AddressSanitizer: heap-buffer-overflow" in result.stdout, result.stdout
