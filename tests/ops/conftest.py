"""Runs each test that asks for `device` once on every back end that this machine has."""

import pytest
import stand_in
import torch
from hypothesis import HealthCheck, settings
from stand_in.emulator import load_emulator

from trajkern.ops import backend as backends
from trajkern.ops.implementations import implementation

settings.register_profile(
    "kernels",
    max_examples=3 if stand_in.is_installed() else 12,  # the emulated back end runs all 12 on the same kernels
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow, HealthCheck.differing_executors],
)
settings.load_profile("kernels")

NOT_CPU_KERNELS = ("reference", "fallback", "cuda", "emulated")


def pytest_generate_tests(metafunc):
    if "backend" not in metafunc.fixturenames:
        return
    names = metafunc.config.getoption("backend")
    if metafunc.config.getoption("emulator") and not stand_in.is_installed():
        names = ["emulated"]
    gpu = ["cuda"] if torch.cuda.is_available() else []
    # For these ops the fallback is the twin.
    fallback = [] if metafunc.module.__name__.endswith(("mahalanobis_op", "surprise_op")) else ["fallback"]
    names = names or ["reference", *fallback, *backends.cpu_targets(), *gpu]
    if only := metafunc.definition.get_closest_marker("only"):
        names = [name for name in names if (name if name in NOT_CPU_KERNELS else "cpu") in only.args]
    if metafunc.definition.get_closest_marker("large"):
        names = [name for name in names if name != ("cuda" if stand_in.is_installed() else "emulated")]
    marks = {"cuda": pytest.mark.gpu}
    metafunc.parametrize("backend", [pytest.param(name, marks=marks.get(name, ())) for name in names])


def pytest_collection_modifyitems(config, items):
    """A test with no back end to run on is left out, so that a skip always means something."""
    absent = [item for item in items if "backend" in item.fixturenames and not _has_backend(item)]
    config.hook.pytest_deselected(items=absent)
    items[:] = [item for item in items if item not in absent]


def _has_backend(item):
    return isinstance(item.callspec.params["backend"], str)


@pytest.fixture(scope="session")
def emulated_module(request):
    load_emulator(request.config.getoption("emulator"))


def _garbage(*shape, **options):
    tensor = torch.empty(*shape, **options)
    tensor.view(-1).view(torch.uint8).fill_(0xFF)
    return tensor


@pytest.fixture
def device(backend, monkeypatch, request):
    if backend == "emulated":
        request.getfixturevalue("emulated_module")
    else:
        monkeypatch.setenv(backends.VARIABLE, backend)
    if backend in ("cuda", "emulated"):
        from trajkern.ops import cuda
        from trajkern.ops.knn import cuda as knn_cuda
        from trajkern.ops.surprise import cuda as surprise_cuda

        monkeypatch.setattr(cuda, "empty", _garbage)
        monkeypatch.setattr(knn_cuda, "FIRST_SEGMENT", 256)  # so that small banks have several segments
    if backend == "emulated":
        monkeypatch.setattr(surprise_cuda, "MAX_FUSED_ROWS", 200)  # so that the self-check is quick
        monkeypatch.setattr(cuda, "device_index", lambda tensor: 0)
        monkeypatch.setattr(cuda, "current_stream", lambda index: 0)
        monkeypatch.setattr(
            backends, "_pack_for_cpu", lambda name, state, _: implementation(name, "cuda").pack(**state)
        )
    return torch.device("cuda", 0) if backend == "cuda" else torch.device("cpu")


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
