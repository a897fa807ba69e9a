"""Reads the machine code of the installed CUDA kernels, which needs cuobjdump but no GPU."""

import re
import shutil
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

import pytest
from builds import output_of


@pytest.fixture(scope="module")
def functions():
    """The instructions of each kernel for each architecture, by their addresses."""
    if not (module := find_spec("trajkern.ops._cuda")):
        pytest.skip("this install has no CUDA kernels")
    triton = find_spec("triton")  # which comes with torch, and has the tool
    folder = str(Path(triton.origin).parent / "backends" / "nvidia" / "bin") if triton else None
    if not (tool := shutil.which("cuobjdump") or shutil.which("cuobjdump", path=folder)):
        pytest.skip("cuobjdump not found")
    listing = output_of(tool, "-sass", module.origin, NVDISASM_PATH=str(Path(tool).parent))
    return [
        (text.split()[0], {int(at, 16): code for at, code in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", text)})
        for text in listing.split("Function : ")[1:]
    ]


def loops(instructions):
    """Counts the operations in the body of each backward branch."""
    for end, code in instructions.items():
        if (target := re.search(r"BRA.*0x([0-9a-f]+)", code)) and int(target[1], 16) < end:
            body = [code for at, code in instructions.items() if int(target[1], 16) <= at <= end]
            yield Counter("MOV" if "MOV" in code else re.match(r"(@\S+ )?(\w+)", code)[2] for code in body)


def test_the_int8_loop_feeds_the_tensor_cores_by_ldmatrix_without_moves(functions):
    filters = [instructions for name, instructions in functions if "filter_mma_kernel" in name]
    assert len(filters) >= 3
    for instructions in filters:
        loop = min((loop for loop in loops(instructions) if loop["IMMA"]), key=Counter.total)
        assert loop["LDSM"], loop
        assert loop["MOV"] <= max(4, loop["IMMA"] / 8), loop
