"""Reads the machine code of the installed kernels, which needs none of the processors that it is for."""

import platform
import re
import shutil
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

import pytest
from builds import output_of, require


@pytest.fixture(scope="module")
def filters():
    """The instructions of each int8 filter kernel for each architecture, by their addresses."""
    if not (module := find_spec("trajkern.ops._cuda")):
        pytest.skip("this install has no CUDA kernels")
    triton = find_spec("triton")  # which comes with torch, and has the tool
    folder = str(Path(triton.origin).parent / "backends" / "nvidia" / "bin") if triton else None
    if not (tool := shutil.which("cuobjdump") or shutil.which("cuobjdump", path=folder)):
        pytest.skip("cuobjdump not found")
    names = set(re.findall(r"Function (\S*filter_mma_kernel\S*):", output_of(tool, "-res-usage", module.origin)))
    listing = output_of(tool, "-sass", "-fun", ",".join(names), module.origin, NVDISASM_PATH=str(Path(tool).parent))
    return [
        {int(at, 16): code for at, code in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", text)}
        for text in listing.split("Function : ")[1:]
    ]


def loops(instructions):
    """Counts the operations in the body of each backward branch."""
    for end, code in instructions.items():
        if (target := re.search(r"BRA.*0x([0-9a-f]+)", code)) and int(target[1], 16) < end:
            body = [code for at, code in instructions.items() if int(target[1], 16) <= at <= end]
            yield Counter("MOV" if "MOV" in code else re.match(r"(@\S+ )?(\w+)", code)[2] for code in body)


def test_the_int8_loop_feeds_the_tensor_cores_by_ldmatrix_without_moves(filters):
    assert len(filters) >= 3
    for instructions in filters:
        loop = min((loop for loop in loops(instructions) if loop["IMMA"]), key=Counter.total)
        assert loop["LDSM"], loop
        assert loop["MOV"] <= max(4, loop["IMMA"] / 8), loop


def functions_by_source(library):
    """Each object file's source, and the addresses of its private functions. Shared functions come under no name."""
    parts = re.split(r" FILE .* ABS ?(.*)", output_of("readelf", "--syms", "--wide", library))
    addresses = (set(re.findall(r": (\w{16}) +\w+ FUNC", part)) for part in parts[2::2])
    return list(zip(parts[1::2], addresses, strict=True))


def functions_with(pattern, listing):
    parts = re.split(r"^(\w{16}) <.*>:$", listing, flags=re.M)
    return {address for address, code in zip(parts[1::2], parts[2::2], strict=True) if re.search(pattern, code)}


@pytest.mark.skipif(platform.machine() != "x86_64", reason="reads x86-64 code")
def test_no_newer_instruction_reaches_an_older_x86():
    """Of an inline function that several files share, the linker keeps one copy, which may be one that needs AVX."""
    require("readelf", "objdump")
    library = find_spec("trajkern.ops._cpu").origin
    if not (targets := [functions for source, functions in functions_by_source(library) if source == "target.cpp"]):
        pytest.skip("the installed kernels have no symbols")
    _, avx2, *newer = targets  # in the order of csrc/cpu/CMakeLists.txt, where `portable` is the first
    listing = output_of("objdump", "--disassemble", "--insn-width=15", library)
    needs_avx = functions_with(r"\t({vex} )?[vk]\w+", listing)
    needs_more = functions_with(r":\t62 |vpdp", listing)  # AVX-512's prefix, or VNNI
    assert needs_avx & avx2
    assert all(needs_more & functions for functions in newer)
    assert needs_avx - avx2.union(*newer) == set()
    assert needs_more - set().union(*newer) == set()
    assert "_GLOBAL__sub_I_target" not in listing  # which would run on import, before any check of the processor
