"""Every module of the last release imports from its old path, with the classes and functions that it defined."""

import subprocess
import sys
from importlib import import_module
from operator import attrgetter
from pathlib import Path

import pytest
import torch

import trajkern

LINES = Path(__file__).with_name("released_names.txt").read_text("utf-8").splitlines()
RELEASED = {module: names.split() for module, _, names in (line.partition(":") for line in LINES)}
# The pipeline's stages now do the work of these internal classes. None was documented, or exported by a package.
REMOVED = [
    "trajkern.scorer.fit.Fit",
    "trajkern.scorer.shelf.Shelf",
    "trajkern.scorer.splits.Uncalibrated",
    "trajkern.scorer.witness.Witness",
]


@pytest.mark.parametrize("path", RELEASED)
def test_an_old_module_has_its_names(path):
    try:
        module = import_module(path)
    except ImportError as error:
        if "pip install" not in str(error) and "'_cuda'" not in str(error):
            raise
        pytest.skip(str(error))
    assert [name for name in RELEASED[path] if not hasattr(module, name) and f"{path}.{name}" not in REMOVED] == []
    assert path == "trajkern" or attrgetter(path.removeprefix("trajkern."))(trajkern) is module


@pytest.mark.parametrize("statement", ["from trajkern.detectors.part import Part", "import trajkern.study.spec"])
def test_an_old_path_can_be_a_programs_first_import(statement):
    pytest.importorskip("trajkern.study")
    assert subprocess.run([sys.executable, "-c", statement]).returncode == 0


def test_tools_find_the_documented_modules():
    found = "all(find_spec(f'trajkern.{name}') for name in ('metrics', 'errors', 'storage', 'ops.reference'))"
    assert (
        subprocess.run([sys.executable, "-c", f"from importlib.util import find_spec; assert {found}"]).returncode == 0
    )


def test_the_released_whitening_factor_inverts_a_covariance():
    from trajkern.ops.whitening import whitening_factor

    covariance = torch.tensor([[4.0, 1.0], [1.0, 2.0]])
    factor = whitening_factor(covariance, "covariance", 2)
    torch.testing.assert_close(factor.T @ factor, covariance.inverse())
