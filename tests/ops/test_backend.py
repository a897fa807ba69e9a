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
from trajkern.ops import describe_backends
from trajkern.ops.implementations import implementation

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
    """Hides an extension module."""
    find = backends.find_spec
    return lambda module: monkeypatch.setattr(
        backends, "find_spec", lambda name: None if name == f"trajkern.ops.{module}" else find(name)
    )


def target_packed_for(name, monkeypatch):
    packed = []
    with monkeypatch.context() as patch:
        patch.setattr(implementation(name, "cpu"), "pack", lambda target, **state: packed.append(target) or print)
        patch.setattr(implementation(name, "twin"), "pack", lambda **state: packed.append("reference") or print)
        if name == "knn":  # the others fall back on their twins
            patch.setattr(implementation(name, "fallback"), "pack", lambda **state: packed.append("fallback") or print)
        build(name, CPU, rows=100)
    (target,) = packed
    return target


@needs_kernels
@pytest.mark.parametrize("name", NAMES)
def test_each_op_runs_on_the_fastest_target_unless_another_is_named(name, force, monkeypatch):
    targets = backends.cpu_targets()
    assert target_packed_for(name, monkeypatch) == targets[0]
    for target in ["reference", "fallback", *targets]:
        force(target)
        expected = "reference" if target == "fallback" and name != "knn" else target
        assert target_packed_for(name, monkeypatch) == expected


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
        ("avx512", "this processor or this build lacks it; choose from reference, fallback, neon-dot, neon-base"),
        ("fastest", "there is no such back end here; choose from reference, fallback, neon-dot, neon-base, portable"),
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


@pytest.mark.parametrize(("name", "label"), [("reference", "torch twins"), ("fallback", "torch fallback")])
def test_plain_torch_on_request_needs_no_extension_and_gives_no_warning(force, without, name, label):
    without("_cpu")
    force(name)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        check_knn(draw(50, 8), draw(2, 8, seed=1), [3], CPU)
    assert set(describe_backends().values()) == {f"{label}, because TRAJKERN_BACKEND={name}"}


@needs_kernels
@pytest.mark.parametrize("name", NAMES)
def test_without_the_extension_the_fallback_runs_and_warns(without, name):
    x = inputs(3, CPU)
    expected = build(name, CPU)[1](x)
    without("_cpu")
    with pytest.warns(RuntimeWarning, match="slow torch fallback, because .* not been built: run `pip install"):
        _, call = build(name, CPU)
    torch.testing.assert_close(call(x), expected, rtol=1e-3, atol=0)
    assert describe_backends()["CPU back end"].startswith("torch fallback, because this copy")


def test_without_the_extension_a_named_target_is_an_error(force, without):
    without("_cpu")
    force("portable")
    with pytest.raises(RuntimeError, match=r"this build lacks it; choose from reference, fallback$"):
        ops.KnnBank(draw(5, 3))
