"""Cross-compiles the CPU kernels for Windows with MinGW-w64, and runs them under Wine."""

import os
import re
import shutil

import pytest
from builds import ROOT, Build, output_of, require, run
from test_cpu_kernels import OPS

COMPILER, DISASSEMBLER = "x86_64-w64-mingw32-g++-posix", "x86_64-w64-mingw32-objdump"


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    system = {"CMAKE_SYSTEM_NAME": "Windows", "CMAKE_SYSTEM_PROCESSOR": "AMD64"}
    return Build(tmp_path_factory.mktemp("windows"), COMPILER, TRAJKERN_PYTHON="OFF", TRAJKERN_STRICT="ON", **system)


def compiled(build, target, source):
    build.make(path := f"csrc/cpu/CMakeFiles/{target}.dir/{source}.obj")
    return build.output / path


def test_every_source_is_valid_on_windows(build):
    sources = [path for path in (build.source / "csrc" / "cpu").glob("*.cpp") if path.name != "target.cpp"]
    flags = ("-std=c++17", "-Wall", "-Wextra", "-Werror", "-fsyntax-only", f"-I{build.source / 'csrc'}")
    assert len(sources) > 10
    assert output_of(COMPILER, *flags, *sources) == ""


def test_avx_code_does_not_count_on_an_aligned_stack(build):
    require(DISASSEMBLER)
    code = output_of(DISASSEMBLER, "-d", compiled(build, "avx2", "target.cpp"))
    assert re.search(r"vmov(up[sd]|dqu) .*%ymm\d+,.*\(%r[sb]p\)", code)
    assert not re.findall(r"vmov(?:ap[sd]|dqa) (?=.*%ymm).*\(.*", code)


def test_no_thread_local_variable_has_its_own_destructor():
    sources = [path for path in (ROOT / "csrc" / "cpu").rglob("*.*") if path.name != "thread_local.h"]
    declared = [line for path in sources for line in re.findall(r"thread_local .*", path.read_text("utf-8"))]
    assert declared == ["thread_local InterruptCheck* active_check = nullptr;"], "use TRAJKERN_THREAD_LOCAL"


@pytest.mark.slow
def test_the_driver_links_and_passes_under_wine(build, tmp_path):
    build.make("cpu_tests")
    driver = build.output / "cpu_tests.exe"
    assert set(re.findall(r"DLL Name: (\S+)", output_of(DISASSEMBLER, "-p", driver))) == {"KERNEL32.dll", "msvcrt.dll"}
    if not (wine := shutil.which("wine64", path=f"{os.environ['PATH']}:/usr/lib/wine")):
        pytest.skip("the driver was built, but wine64 is not installed")
    settings = {"WINEPREFIX": str(tmp_path), "WINEDEBUG": "-all", "WINEDLLOVERRIDES": "mscoree,mshtml,winedbg.exe="}
    result = run(wine, driver, **settings)
    assert result.returncode == 0, result.stdout
    assert set(re.findall(r"^passed portable (\S+): [1-9]", result.stdout, re.MULTILINE)) >= set(OPS)
