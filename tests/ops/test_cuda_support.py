"""What a user is told when the CUDA kernels cannot run. The GPU, its driver and the build are simulated."""

import re
import warnings
from types import SimpleNamespace

import pytest
import torch
from oracles import draw

from trajkern import cli, ops
from trajkern.ops import backend, cuda_support, self_check

GPU = torch.device("cuda", 0)
STATE = {"rows": draw(5, 3)}


@pytest.fixture(autouse=True)
def machine(monkeypatch):
    """Describes the machine. Whatever is not named suits the kernels."""

    def describe(capability=(9, 0), built="75-real,80-real,90", toolkit=13000, driver=13000, sees_gpu=True):
        module = SimpleNamespace(
            ARCHITECTURES=built, TOOLKIT_VERSION=toolkit, MAX_KNN_WIDTH=100, driver_version=lambda: driver
        )
        monkeypatch.setattr(ops, "_cuda", module, raising=False)
        monkeypatch.setattr(cuda_support, "has_kernels", lambda: built is not None)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: sees_gpu)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)

    monkeypatch.delenv(backend.VARIABLE, raising=False)
    monkeypatch.setattr(backend, "_warned", set())
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: "Some GPU")
    return describe


@pytest.mark.parametrize(
    "setup",
    [
        {"capability": (7, 5)},
        {"capability": (8, 9)},
        {"capability": (12, 0)},
        {"toolkit": 12080, "driver": 12000},
        {"toolkit": 11080},
        {"built": "90a-real"},
        {"capability": (10, 3), "built": "100f-real"},
        {"built": "native"},
    ],
    ids=str,
)
def test_a_gpu_that_the_kernels_can_serve(machine, setup):
    machine(**setup)
    assert cuda_support.obstacle_on(GPU) is None


@pytest.mark.parametrize(
    ("setup", "message"),
    [
        ({"built": None}, "this install has no CUDA kernels.* Put nvcc 11.8 or newer on PATH, and reinstall"),
        ({"capability": (7, 0)}, r"this GPU has compute capability 7\.0\. The kernels need 7\.5 or newer"),
        ({"capability": (7, 0), "built": None}, r"this GPU has compute capability 7\.0"),
        ({"driver": 12040}, r".* built with CUDA 13\.0, but the driver supports only CUDA 12\.4\. .* driver 580"),
        ({"toolkit": 12060, "driver": 11080}, r".* CUDA 12\.6, .* CUDA 11\.8\. .* driver 525"),
        ({"toolkit": 11080, "driver": 10020}, r".* CUDA 11\.8, .* driver 450"),
        ({"capability": (7, 5), "built": "80-real,90"}, r".* built for 80-real,90, .* TORCH_CUDA_ARCH_LIST=7\.5"),
        ({"built": "80-real"}, r".* TORCH_CUDA_ARCH_LIST=9\.0"),
        ({"capability": (10, 0), "built": "90a"}, r".* TORCH_CUDA_ARCH_LIST=10\.0"),
        ({"built": "80", "toolkit": 12080, "driver": 12020}, ".* must compile their PTX.* Update the NVIDIA driver"),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
def test_the_reason_and_the_cure_are_in_info_in_one_warning_and_in_the_error(
    machine, monkeypatch, capsys, setup, message
):
    machine(**setup)
    cli.main(["info"])
    assert re.search(rf"\(Some GPU\) +torch fallback, because {message}", capsys.readouterr().out)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [backend._pack_for_cuda(name, STATE, GPU) for name in backend.OPS] == [None] * len(backend.OPS)
    (warning,) = caught
    assert re.search(f"torch fallback on cuda:0, because {message}", str(warning.message))

    monkeypatch.setenv(backend.VARIABLE, "cuda")
    with pytest.raises(RuntimeError, match=f"TRAJKERN_BACKEND=cuda, but {message}"):
        backend._pack_for_cuda("knn", STATE, GPU)


def test_rows_too_wide_for_the_kernel_warn(machine):
    machine()
    with pytest.warns(RuntimeWarning, match="at most 100 values, and these have 101. Pool or project"):
        assert backend._pack_for_cuda("knn", {"rows": draw(2, 101)}, GPU) is None


@pytest.mark.parametrize(
    ("setup", "message"),
    [
        ({"built": None}, "no CUDA kernels.*nvcc"),
        ({"driver": 0}, r"kernels built for 75-real,80-real,90 with CUDA 13\.0$"),
        ({"driver": 12040}, "Install NVIDIA driver 580 or newer"),
    ],
)
def test_info_when_torch_sees_no_gpu(machine, setup, message):
    machine(sees_gpu=False, **setup)
    assert re.match(f"none, because torch sees no GPU; .*{message}", ops.describe_backends()["CUDA back end"])


@pytest.fixture
def failing_check(machine, monkeypatch):
    """Runs a self-check whose launch raises. After a sticky error, every wait for the device raises too."""
    machine()

    def run(error, sticky, earlier=False):
        faults = [error] if earlier else []

        def compare(name, device):
            faults.extend([error] if sticky else [])
            raise error

        def synchronize(device):
            if faults:
                raise faults[0]

        monkeypatch.setattr(self_check, "_compare", compare)
        monkeypatch.setattr(self_check, "failure", self_check.failure.__wrapped__)
        monkeypatch.setattr(torch.cuda, "synchronize", synchronize)
        return backend._pack_for_cuda("knn", STATE, GPU)

    return run


def test_a_launch_that_is_refused_leads_to_the_fallback(failing_check):
    with pytest.warns(RuntimeWarning, match="failed its self-check: too many resources"):
        assert failing_check(RuntimeError("too many resources"), sticky=False) is None


def test_a_sticky_fault_raises(failing_check):
    with pytest.raises(RuntimeError, match=r"faulted in its self-check.*TRAJKERN_BACKEND=fallback.*illegal memory"):
        failing_check(RuntimeError("an illegal memory access"), sticky=True)


def test_an_earlier_fault_is_not_blamed_on_the_kernels(failing_check):
    with pytest.raises(RuntimeError, match=r"^device-side assert$"):
        failing_check(RuntimeError("device-side assert"), sticky=True, earlier=True)
