"""Runs the tests that need a GPU on the stand-in. It changes torch for good, so they get a process of their own."""

import sys
from collections import Counter
from xml.etree import ElementTree

import pytest
import torch
from builds import ROOT, output_of, require
from stand_in import build_emulator

FILES = ("scorer/test_on_gpu.py", "models/test_recorder.py", "ops/test_cuda_streams.py")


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
        *(ROOT / "tests" / file for file in FILES),
        cwd=ROOT,
    )
    cases = list(ElementTree.parse(tmp_path / "report.xml").iter("testcase"))
    assert not [case.get("name") for case in cases if case.find("skipped") is not None]
    counts = Counter(case.get("classname") for case in cases)
    assert set(counts) == {f"tests.{file.removesuffix('.py').replace('/', '.')}" for file in FILES}
