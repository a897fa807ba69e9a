"""How the kernels share a process: forks, other libraries, threads and memory. Each test starts its own."""

import os
import re
import subprocess
import sys
import textwrap
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

import trajkern
from trajkern.ops.backend import cpu_targets

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="uses fork and /proc"),
    pytest.mark.skipif(not cpu_targets(), reason="the CPU kernels are not built"),
]

# `score` runs every op, on enough samples that each uses its threads.
SCORING = """
    import torch
    from calls import NAMES, build, inputs, same

    torch.set_num_threads(1)
    calls, x = [build(name, "cpu")[1] for name in NAMES], inputs(256, "cpu")

    def score():
        return [result for call in calls for result in call(x)]

    expected = score()
"""
USE_TORCHS_THREADS = """
    torch.set_num_threads(2)
    torch.ones(1 << 20).exp_()
"""
FORKING = """
    import os, signal

    def assert_in_a_child(holds):
        if (child := os.fork()) == 0:
            signal.alarm(20)
            os._exit(0 if holds() else 1)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status == 0, "the child hung" if status == -signal.SIGALRM else f"the child ended with {status}"
"""


@pytest.fixture
def run(tmp_path):
    """Runs the pieces of a script in a new interpreter, and gives its output. A hang fails at the time limit."""
    environment = {name: value for name, value in os.environ.items() if name != "TRAJKERN_BACKEND"}
    environment["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parent), str(Path(trajkern.__file__).parents[1])])

    def run_script(*pieces):
        command = [sys.executable, "-X", "faulthandler", "-c", "\n".join(map(textwrap.dedent, pieces))]
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=180)
        assert result.returncode == 0, result.stderr
        return result.stdout

    return run_script


def test_a_child_forked_before_the_first_op(run):
    run(
        FORKING,
        "import torch, trajkern",
        USE_TORCHS_THREADS,
        """
        from oracles import draw, predictor

        model, states, classes = predictor(1, 2, 32, 32), draw(400, 2, 32), torch.zeros(400, dtype=torch.int64)
        assert_in_a_child(lambda: trajkern.ops.Surprise(**model)(states, classes).shape == (400, 1))
        """,
    )


def test_forked_children_and_data_loader_workers(run):
    run(
        FORKING,
        SCORING,
        USE_TORCHS_THREADS,
        """
        assert same(score(), expected)
        assert_in_a_child(lambda: torch.set_num_threads(2) or same(score(), expected))

        def in_a_worker(_):
            return score() + [result for name in NAMES for result in build(name, "cpu")[1](x)]

        loader = torch.utils.data.DataLoader(
            range(2), num_workers=2, collate_fn=in_a_worker, multiprocessing_context="fork", timeout=60
        )
        for results in loader:
            torch.testing.assert_close(results, 2 * expected, rtol=1e-4, atol=0)
        assert same(score(), expected)
        """,
    )


@pytest.mark.parametrize(
    "order",
    [
        "trajkern.ops._cpu, torch, numpy, sklearn, faiss",
        "faiss, sklearn, numpy, torch, trajkern",
        pytest.param("numpy, torch, faiss, trajkern, sklearn", marks=pytest.mark.slow),
    ],
)
def test_any_import_order(run, order):
    for package in ("faiss", "sklearn"):
        if not find_spec(package):
            pytest.skip(f"{package} is not installed")
    run(
        f"import {order}",
        SCORING,
        USE_TORCHS_THREADS,
        """
        from sklearn.cluster import KMeans

        faiss.omp_set_num_threads(2)
        for _ in range(2):
            assert same(score(), expected)
            assert faiss.knn(x.numpy(), x.numpy(), 1)[1][:, 0].tolist() == list(range(len(x)))
            KMeans(2, n_init=1).fit(x.numpy())
        """,
    )


@pytest.mark.parametrize("module", ["_cpu", "_cuda"])
def test_an_extension_loads_without_torch_openmp_or_a_cuda_driver(run, module):
    if not (spec := find_spec(f"trajkern.ops.{module}")):
        pytest.skip(f"{module} is not built")
    maps = run(f"""
        from importlib.util import module_from_spec, spec_from_file_location

        spec = spec_from_file_location({module!r}, {spec.origin!r})
        spec.loader.exec_module(module_from_spec(spec))
        print(open("/proc/self/maps").read())
    """)
    libraries = set(re.findall(r"[^/\s]+\.so[.\d]*", maps))
    assert Path(spec.origin).name in libraries
    assert not [name for name in libraries if re.match("lib(torch|c10|[gi]?omp|cuda|cublas)", name)]


@pytest.mark.skipif(not torch.backends.openmp.is_available(), reason="this torch has no OpenMP")
def test_the_kernels_run_on_torchs_threads(run):
    run(
        SCORING,
        """
        import os

        def threads():
            return set(os.listdir("/proc/self/task"))

        torch.set_num_threads(3)
        before = threads()
        assert same(score(), expected)
        pool = threads() - before
        assert len(pool) == 2, f"the kernels left {len(pool)} threads beside the caller's"
        torch.ones(1 << 20).exp_()
        assert threads() - before == pool, "torch has a pool of its own"
        """,
    )


def test_a_batch_of_50_000_needs_no_temporary_that_is_quadratic(run):
    # Queries by rows, samples by classes, or all the hidden units would each take 400 MB or more.
    growth = run("""
        import re
        import torch
        from oracles import draw, predictor
        from trajkern import ops

        def peak_megabytes():
            return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) // 1024

        torch.set_num_threads(2)
        x, rows = draw(50_000, 16), draw(2000, 16, seed=1)
        bank, gaussians = ops.KnnBank(rows), ops.Mahalanobis(rows, torch.eye(16))
        surprise, classes = ops.Surprise(**predictor(1, 2, 8, 2000)), torch.zeros(len(x), dtype=torch.int64)
        before = peak_megabytes()
        bank.topk(x, 5), gaussians.nearest(x), surprise(x.view(-1, 2, 8), classes)
        print(peak_megabytes() - before)
    """)
    assert int(growth) < 100
