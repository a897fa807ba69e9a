"""Which code an op runs, and what the user is told about it. Other machines and installs are simulated."""

import platform
import re
import warnings
from pathlib import Path

import pytest
import torch
from calls import NAMES, build, inputs
from oracles import check_knn, draw

from trajkern import ops
from trajkern.ops import backend as backends
from trajkern.ops import describe_backends, reference

CPU = torch.device("cpu")
X86 = ["avx512-vnni", "avx512-bw", "avx2-vnni", "avx2", "portable"]
ARM = ["neon-dot", "neon-base", "portable"]
needs_kernels = pytest.mark.skipif(not backends.cpu_targets(), reason="the CPU kernels are not built")


@pytest.fixture(autouse=True)
def force(monkeypatch):
    """Sets TRAJKERN_BACKEND. Each test starts without it, and without a GPU."""
    monkeypatch.delenv("TRAJKERN_BACKEND", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    return lambda name: monkeypatch.setenv("TRAJKERN_BACKEND", name)


@pytest.fixture
def pretend_targets(monkeypatch):
    return lambda targets: monkeypatch.setattr(backends, "cpu_targets", lambda: targets)


@pytest.fixture
def without(monkeypatch):
    """Hides one of the two extension modules."""
    find = backends.find_spec
    return lambda module: monkeypatch.setattr(
        backends, "find_spec", lambda name: None if name == f"trajkern.ops.{module}" else find(name)
    )


@pytest.fixture
def pretend_gpu(monkeypatch):
    def pretend(capability):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: "Some GPU")
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)

    return pretend


def target_packed_for(name, monkeypatch):
    from trajkern.ops import cpu

    packed = []
    with monkeypatch.context() as patch:
        patch.setattr(cpu, name, lambda target, **state: packed.append(target) or print)
        patch.setattr(reference, name, lambda **state: packed.append("reference") or print)
        build(name, CPU, rows=100)
    (target,) = packed
    return target


@needs_kernels
@pytest.mark.parametrize("name", NAMES)
def test_each_op_runs_on_the_fastest_target_unless_another_is_named(name, force, monkeypatch):
    targets = backends.cpu_targets()
    assert target_packed_for(name, monkeypatch) == targets[0]
    for target in ["reference", *targets]:
        force(target)
        assert target_packed_for(name, monkeypatch) == target


@needs_kernels
@pytest.mark.parametrize(
    ("targets", "forced", "expected"),
    [
        (X86, "", "avx512-vnni"),
        (X86, "avx512", "avx512-vnni"),
        (X86, "avx512-bw", "avx512-bw"),
        (X86, "avx2", "avx2"),  # a target's own name comes before its family's
        (ARM, "neon", "neon-dot"),
        (ARM[1:], "neon", "neon-base"),
    ],
)
def test_a_family_means_its_fastest_member(force, pretend_targets, monkeypatch, targets, forced, expected):
    pretend_targets(targets)
    force(forced)
    assert target_packed_for("knn", monkeypatch) == expected
    reason = f"because TRAJKERN_BACKEND={forced}" if forced else "the fastest that this processor runs"
    assert describe_backends()["CPU back end"].startswith(f"{expected}, {reason}")


@needs_kernels
@pytest.mark.skipif(platform.system() != "Linux", reason="reads /proc/cpuinfo")
def test_the_targets_match_the_processors_flags():
    listed = re.search(r"^(?:flags|Features)\s*:(.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    flags = set(listed[1].split()) if listed else set()
    avx2 = {"avx2", "fma"}
    avx512 = avx2 | {"avx512bw", "avx512dq", "avx512vl"}
    needs = {
        "avx512-vnni": avx512 | {"avx512_vnni"},
        "avx512-bw": avx512,
        "avx2": avx2,
        "neon-dot": {"asimddp"},
        "neon-base": {"asimd"},
        "portable": set(),
    }
    # The newest targets are left out, since an older compiler cannot build them.
    found = [target for target in backends.cpu_targets() if target in needs]
    assert found == [target for target, needed in needs.items() if needed <= flags]


@pytest.mark.parametrize(
    ("forced", "message"),
    [
        ("avx512", "this processor or this build lacks it; choose from reference, neon-dot, neon-base, portable"),
        ("fastest", "there is no such back end here; choose from reference, neon-dot, neon-base, portable"),
        ("ne", "there is no such back end here"),
        ("cuda", "torch sees no GPU"),
    ],
)
def test_a_back_end_that_cannot_run_is_an_error_not_a_fallback(force, pretend_targets, forced, message):
    pretend_targets(ARM)
    force(forced)
    for attempt in (describe_backends, lambda: ops.KnnBank(draw(5, 3))):
        with pytest.raises(RuntimeError, match=f"TRAJKERN_BACKEND={forced}, but {message}"):
            attempt()


def test_the_twins_on_request_need_no_extension_and_give_no_warning(force, without):
    without("_cpu")
    force("reference")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        check_knn(draw(50, 8), draw(2, 8, seed=1), [3], CPU)
    assert set(describe_backends().values()) == {"torch twins, because TRAJKERN_BACKEND=reference"}


@needs_kernels
@pytest.mark.parametrize("name", NAMES)
def test_without_the_extension_the_twins_run_and_warn(without, name):
    x = inputs(3, CPU)
    expected = build(name, CPU)[1](x)
    without("_cpu")
    with pytest.warns(RuntimeWarning, match="slow torch twins, because .* not been built: run `pip install"):
        _, call = build(name, CPU)
    torch.testing.assert_close(call(x), expected, rtol=1e-3, atol=0)
    assert describe_backends()["CPU back end"].startswith("torch twins, because this copy")


def test_without_the_extension_a_named_target_is_an_error(force, without):
    without("_cpu")
    force("portable")
    with pytest.raises(RuntimeError, match=r"this build lacks it; choose from reference$"):
        ops.KnnBank(draw(5, 3))


def test_no_gpu_and_no_toolkit(without):
    without("_cuda")
    assert re.match("none, because torch sees no GPU; .*no CUDA kernels.*nvcc", describe_backends()["CUDA back end"])


@pytest.mark.skipif(not backends._has_cuda_kernels(), reason="the CUDA kernels are not built")
def test_a_cuda_build_without_a_gpu_names_its_architectures():
    assert re.match(r"none, because torch sees no GPU; kernels built for \w", describe_backends()["CUDA back end"])


@pytest.mark.parametrize(
    ("built", "capability", "cause"),
    [(False, (9, 0), "this install has no CUDA kernels"), (True, (7, 5), "the kernels need .* 8.0 or newer")],
)
def test_a_gpu_that_the_kernels_cannot_serve(force, pretend_gpu, monkeypatch, built, capability, cause):
    pretend_gpu(capability)
    monkeypatch.setattr(backends, "_has_cuda_kernels", lambda: built)
    arguments = "knn", {"rows": draw(5, 3)}, torch.device("cuda", 0)
    assert re.match(f"torch twins, because {cause}", describe_backends()["CUDA back end 0 (Some GPU)"])
    assert backends._pack_for_cuda(*arguments) is None
    force("cuda")
    with pytest.raises(RuntimeError, match=f"TRAJKERN_BACKEND=cuda, but {cause}"):
        backends._pack_for_cuda(*arguments)
