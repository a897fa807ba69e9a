"""The steps of on_gpu.sh, in the order that gives the most from a run which is cut short."""

from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]


class Step(NamedTuple):
    name: str
    purpose: str
    share: int
    """Its part of the time, beside the other steps that are still to run."""
    log: str
    files: tuple[str, ...] = ()
    """What pytest runs, as patterns."""
    marks: str = ""
    keywords: str = ""
    rehearsed: str | None = ""
    """Keywords that narrow the step to what the emulator runs quickly, or None if it needs a real GPU."""


_KERNEL_TESTS = ("tests/ops/test_cuda_paths.py", "tests/ops/test_*_op.py")
_MAIN_JOB = "tests/scorer/test_cifar_on_gpu.py"
# Collecting files with no GPU test would only import large packages. In tests/ops, conftest.py adds the mark.
_MARKED = [str(path.relative_to(ROOT)) for path in ROOT.glob("tests/**/test_*.py") if b"mark.gpu" in path.read_bytes()]
_OTHER_TESTS = ("tests/ops/test_cuda_*.py", "tests/ops/test_*_on_gpu.py", *sorted(set(_MARKED) - {_MAIN_JOB}))
_EVERY_PATH = "tile_shape or in_stages or small_batches or than_fit or full_scan or check_passes"
_PEERS = "compile or faiss or cuVS"


def _sanitizer(tool: str, purpose: str, share: int, rehearsed: str | None = None) -> Step:
    return Step(
        tool, f"compute-sanitizer: {purpose}", share, "sanitizer", _KERNEL_TESTS[:1], "gpu", _EVERY_PATH, rehearsed
    )


STEPS = (
    Step("build", "Builds for this GPU alone, unless that build is up to date", 70, "build"),
    Step("info", "`trajkern info`, which runs the self-checks", 25, "build"),
    Step(
        *("kernels", "Each kernel against float64, at small sizes", 40, "tests", _KERNEL_TESTS),
        marks="gpu and not large and not slow",
        rehearsed="not_finite or tile_shape or in_stages or overflow or other_dtypes or empty_batch",
    ),
    Step(
        *("timings", "Each op beside eager torch, and the fallback", 50, "benchmarks", ("bench/test_gpu.py",)),
        keywords=f"not ({_PEERS})",
    ),
    Step(
        *("scorer", "A whole `Scorer` beside a ResNet-50", 50, "benchmarks", ("bench/test_gpu_scorer.py",)),
        rehearsed="fitted or b1",
    ),
    Step(
        *("cifar", "The main job on real images, if TRAJKERN_TEST_DATA names their folder", 30, "tests"),
        files=(_MAIN_JOB,),
        rehearsed="not slow",
    ),
    _sanitizer("memcheck", "reads and writes out of bounds", 45, rehearsed="tile_shape or in_stages or normal"),
    Step("sweeps", "Tile sizes and thresholds", 55, "benchmarks", ("bench/test_gpu_sweeps.py",)),
    Step(
        *("detectors", "Streams, graphs, detectors, the `Scorer` and every other GPU test", 60, "tests", _OTHER_TESTS),
        marks="gpu and not large and not slow",
        keywords="not test_cuda_paths",
        rehearsed="current_stream or bank_on_gpu or (default and (captured or after_loading))",
    ),
    Step(
        *("peers", "`torch.compile`, and faiss and cuVS if installed", 90, "benchmarks", ("bench/test_gpu.py",)),
        keywords=_PEERS,
        rehearsed=None,
    ),
    _sanitizer("racecheck", "races in shared memory", 40),
    _sanitizer("synccheck", "misused barriers", 25),
    Step(
        *("large", "The kernel tests at large sizes", 40, "tests", _KERNEL_TESTS + _OTHER_TESTS),
        marks="gpu and (large or slow)",
        rehearsed=None,
    ),
)
