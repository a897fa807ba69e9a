"""Where the real images and weights are. They are not in the repository, so the tests that read them can skip."""

import os
from pathlib import Path

import pytest

DATA = Path(os.environ.get("TRAJKERN_TEST_DATA") or Path(__file__).resolve().parents[2] / "shared" / "data").resolve()
NO_DATA = "needs the real images and weights: set TRAJKERN_TEST_DATA to their folder"

needs_data = pytest.mark.skipif(not DATA.is_dir(), reason=NO_DATA)
