"""Runs the tests that need a GPU on the stand-in. It changes torch for good, so they get a process of their own."""

import sys
from collections import Counter
from xml.etree import ElementTree

import pytest
import torch
from builds import ROOT, output_of, require
from shared_data import NO_DATA
from stand_in import build_emulator

# These are slow to emulate, and differ from other tests only within a kernel. test_emulated_cuda.py runs them.
ON_THE_EMULATOR_ALONE = (
    "test_knn_op.py::test_awkward_data",
    "test_knn_op.py::test_ties_go_to_the_lower_index",
    "test_knn_op.py::test_a_bank_sorted_from_far_to_near",
    "test_cuda_paths.py::test_more_candidates_than_fit",
)


def files_with_gpu_tests():
    """Collecting the others would only import large packages. In tests/ops, conftest.py adds the mark."""
    files = sorted(path for path in (ROOT / "tests").rglob("test_*.py") if not path.samefile(__file__))
    return [path for path in files if path.parent.name == "ops" or "mark.gpu" in path.read_text("utf-8")]


@pytest.fixture(scope="module")
def emulator(tmp_path_factory):
    require("cmake", "ninja", "c++")
    pytest.importorskip("pybind11")
    return build_emulator(tmp_path_factory.mktemp("emulator"))


@pytest.mark.skipif(torch.cuda.is_available(), reason="they run on the GPU itself")
def test_the_gpu_tests_pass_on_the_stand_in(emulator, tmp_path):
    output_of(
        *(sys.executable, "-m", "pytest", "--stand-in", f"--emulator={emulator}", "-m", "gpu and not slow"),
        *("-q", "-p", "no:cacheprovider", f"--junitxml={tmp_path / 'report.xml'}", f"--basetemp={tmp_path / 'files'}"),
        *(f"--deselect=tests/ops/{test}" for test in ON_THE_EMULATOR_ALONE),
        *files_with_gpu_tests(),
        cwd=ROOT,
    )
    report = ElementTree.parse(tmp_path / "report.xml")
    assert {skip.get("message") for skip in report.iter("skipped")} <= {NO_DATA}
    counts = Counter(case.get("classname").rpartition(".")[2] for case in report.iter("testcase"))
    for file in ("test_on_gpu", "test_cuda_streams", "test_every_op", "test_knn_op", "test_stand_in"):
        assert counts[file] >= 10, f"only {counts[file]} tests of {file} ran"
