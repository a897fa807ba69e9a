"""Times each op at each of its tile shapes, and at other values of the thresholds in its cuda.py, one at a time."""

import sys

import pytest
import torch
from gpu_cases import run_once
from results import duration

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

BUDGET = 0.1
# The values to try for each constant, given its own. The last two choose between two kernels, so each is forced.
ALTERNATIVES = {
    "FIRST_SEGMENT": lambda own: [own // 4, own // 2, 2 * own, 4 * own],
    "SEGMENT_GROWTH": lambda own: [2, 4, 8, 16],
    "CANDIDATE_BUDGET": lambda own: [own // 4, 4 * own],
    "MAX_SMALL_BATCH": lambda own: [0, 32],
    "MAX_FUSED_ROWS": lambda own: [0, 1 << 14],
}


@pytest.fixture(scope="module")
def asked(pytestconfig):
    """The values that --sweep gives, by constant."""
    pairs = [text.partition("=")[::2] for text in pytestconfig.getoption("sweep")]
    for name, values in pairs:
        if name not in ALTERNATIVES or not all(value.isdecimal() for value in values.split(",")):
            pytest.exit(f"--sweep takes NAME=1,2,... with one of {', '.join(ALTERNATIVES)}, not {name}={values}", 4)
    return {name: [int(value) for value in values.split(",")] for name, values in pairs}


@pytest.fixture
def sweep(measure, results, monkeypatch, asked):
    """Checks and times `case` with the setting as it is, and then at each other value."""

    def run(case, name):
        owner = case.kernel if name == "tile" else sys.modules[type(case.kernel).__module__]
        own = getattr(owner, name)
        values = case.kernel.tiles if name == "tile" else asked.get(name) or ALTERNATIVES[name](own)
        expected, times, cells = case.run(*case.calls[0]), {}, []
        for value in dict.fromkeys([own, *values]):
            monkeypatch.setattr(owner, name, value)
            label = "automatic" if name == "tile" and value == own else f"{value:,}"
            answer, full_scans = run_once(case)
            assert torch.allclose(answer, expected, rtol=1e-3, atol=0), f"{name} = {label} changes the answer"
            times[label] = measure(case.run, case.calls, BUDGET)
            scans = f" ({full_scans} scanned in full)" if full_scans and not full_scans.startswith("0 ") else ""
            cells.append(f"{label}: {duration(times[label])}{scans}")
            best, first = min(times, key=times.get), next(iter(times.values()))
            row = {"Work": case.work, "Setting": f"`{name}`", "Times, first as set now": "; ".join(cells)}
            row["Fastest"] = f"{best}, {first / times[best]:.2f}×"
            results.add_row("Sweeps", row, key=f"{case.work}, {name}")

    return run


@pytest.mark.parametrize(("k", "count"), [("k1000", "b1024"), ("k50", "b1024"), ("k1000", "b1"), ("k50", "b1")])
@pytest.mark.parametrize("name", ["FIRST_SEGMENT", "SEGMENT_GROWTH"])
def test_knn_segments(sweep, cases, sizes, name, k, count):
    sweep(cases.knn(sizes.ks[k], sizes.batches[count], "half far"), name)


@pytest.mark.parametrize("k", ["k1000", "k50"])
def test_knn_candidates(sweep, cases, sizes, k):
    sweep(cases.knn(sizes.ks[k], sizes.batches["b1024"], "half far"), "CANDIDATE_BUDGET")


@pytest.mark.parametrize("count", ["b1", "b4", "b8", "b32", "b128", "b1024"])
def test_knn_tiles(sweep, cases, sizes, count):
    sweep(cases.knn(sizes.ks["k50"], sizes.batches[count], "half far"), "tile")


@pytest.mark.parametrize("batch", ["b1", "b8", "b32", "b128", "b1024"])
@pytest.mark.parametrize("op", ["mahalanobis", "surprise", "linear_surprise"])
def test_fused_tiles(sweep, cases, sizes, monkeypatch, op, batch):
    from trajkern.ops.surprise import cuda as surprise_cuda

    if op == "surprise":  # beyond the threshold, cuBLAS would run whatever the tile
        monkeypatch.setattr(surprise_cuda, "MAX_FUSED_ROWS", 1 << 14)
    sweep(getattr(cases, op)(sizes.batches[batch]), "tile")


@pytest.mark.parametrize("batch", ["b1", "b4", "b8", "b16", "b32"])
def test_mahalanobis_threshold(sweep, cases, sizes, batch):
    sweep(cases.mahalanobis(sizes.batches[batch]), "MAX_SMALL_BATCH")


@pytest.mark.parametrize("batch", ["b32", "b128", "b256", "b1024"])
def test_surprise_threshold(sweep, cases, sizes, batch):
    sweep(cases.surprise(sizes.batches[batch]), "MAX_FUSED_ROWS")
