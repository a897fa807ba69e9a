import runpy
from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def cuda_options():
    pytest.importorskip("setuptools")
    return runpy.run_path(str(Path(__file__).parents[1] / "setup.py"))["cuda_options"]


@pytest.mark.parametrize(
    ("arch_list", "architectures"),
    [
        ("8.0", "80-real"),
        ("9.0+PTX", "90"),
        ("8.0;9.0+PTX", "80-real;90"),
        (" 8.6  8.9 ;", "86-real;89-real"),
        ("9.0a 12.0+PTX", "90a-real;120"),
        ("Ampere;Hopper", "80-real;86;90"),
        ("6.1 7.2 7.5+PTX 8.0", "75;80-real"),
        ("Turing", "75"),
    ],
)
def test_torchs_list_becomes_cmakes(cuda_options, arch_list, architectures):
    assert cuda_options(arch_list) == [f"-DTRAJKERN_CUDA_ARCHITECTURES={architectures}"]


@pytest.mark.parametrize("arch_list", ["", "  "])
def test_an_empty_list_keeps_the_default(cuda_options, arch_list):
    assert cuda_options(arch_list) == []


def test_a_list_of_only_older_gpus_builds_no_kernels(cuda_options):
    assert cuda_options("6.1;7.0+PTX") == ["-DTRAJKERN_CUDA=OFF"]


@pytest.mark.parametrize("entry", ["sm_80", "80", "8.0,9.0", "9.0+ptx"])
def test_a_malformed_entry_is_named(cuda_options, entry):
    with pytest.raises(ValueError, match="TORCH_CUDA_ARCH_LIST") as error:
        cuda_options(f"8.6;{entry}")
    assert repr(entry) in str(error.value)
