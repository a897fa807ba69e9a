"""Times every contender on the same inputs, checks its answer, and prints ratios to the fastest peer."""

import os
import platform
import subprocess
import time
from importlib.util import find_spec
from pathlib import Path
from statistics import median

import pytest
import torch
from floors import add_floors
from gpu_sizes import FULL, TINY
from results import OURS, Results

import trajkern

RESULTS = pytest.StashKey[Results]()
# These need no warming up, so a call of theirs that takes seconds is timed once.
SLOW_PEERS = ("Panorama", "pytorch-ood")


def pytest_addoption(parser):
    parser.addoption("--table", type=Path, help="also write the table to this Markdown file")
    parser.addoption("--plot", type=Path, help="draw the ratios in this image file")
    parser.addoption(
        "--activations", type=Path, help="the cache of cifar_suite.py --bf16, for the rows on real features"
    )
    parser.addoption("--data", type=Path, help="the images of cifar_suite.py, for the time of a fit")
    parser.addoption("--results", type=Path, help="add to the results in this JSON file, which earlier runs share")
    parser.addoption(
        "--tiny", action="store_true", help="run each GPU benchmark once, at sizes that the emulator takes"
    )
    parser.addoption(
        "--sweep",
        action="append",
        default=[],
        metavar="NAME=1,2",
        help="the values to try for a constant of ops/*/cuda.py",
    )


def pytest_configure(config):
    path = config.getoption("results")
    config.stash[RESULTS] = Results.load(path) if path else Results()


@pytest.fixture(autouse=True)
def results(pytestconfig):
    """What has been measured so far. It is saved after each benchmark, in case the run is cut short."""
    yield pytestconfig.stash[RESULTS]
    pytestconfig.stash[RESULTS].save(pytestconfig.getoption("results"), pytestconfig.getoption("table"))


@pytest.fixture(scope="session")
def sizes(pytestconfig):
    return TINY if pytestconfig.getoption("tiny") else FULL


@pytest.fixture(scope="session")
def cases(sizes):
    from gpu_cases import Cases

    return Cases(sizes)


@pytest.fixture
def note(results):
    return results.notes.append


@pytest.fixture
def record(results):
    """Seconds by work and contender, for a benchmark that does its own timing."""
    return results.seconds


@pytest.fixture(scope="session")
def limits(tmp_path_factory, pytestconfig):
    """Operations or bytes a second, at best. They are measured for x86 vector units only."""
    flags = {"avx512": "-march=native", "avx2": "-march=haswell"}
    family = (trajkern.ops.backend.cpu_target() or "").split("-")[0]
    if family not in flags:
        return {}
    here, program = Path(__file__).parent, tmp_path_factory.mktemp("limits") / "limits"
    build = [os.environ.get("CXX", "c++"), "-O3", "-std=c++17", "-pthread", flags[family], f"-I{here.parent / 'csrc'}"]
    subprocess.run(
        [*build, f'-DTRAJKERN_SIMD_HEADER="cpu/simd/{family}.h"', here / "limits.cpp", "-o", program], check=True
    )
    lines = subprocess.check_output([program, str(torch.get_num_threads())], text=True).splitlines()
    rates = {name: float(rate) for name, rate in map(str.split, lines)}
    pytestconfig.stash[RESULTS].notes.append(
        "Limits, in 10⁹ operations or bytes a second: " + ", ".join(f"{k} {v / 1e9:.0f}" for k, v in rates.items())
    )
    return rates


@pytest.fixture
def measure(pytestconfig):
    """Runs `run` over each of `calls` in turn for about `budget` seconds, and returns the median time of one call."""

    def seconds_per_call(run, calls, budget, benchmark=None):
        wait = torch.cuda.synchronize if is_on_gpu(calls) else lambda: None

        def one_round():
            start = time.perf_counter()
            for arguments in calls:
                run(*arguments)
            wait()
            return time.perf_counter() - start

        wait()
        with torch.no_grad():
            first = one_round()
            if pytestconfig.getoption("tiny"):
                return first / len(calls)
            rounds = min(2000, max(3, int(budget / first)))
            if benchmark is None:
                return median(one_round() for _ in range(rounds)) / len(calls)
            benchmark.pedantic(one_round, rounds=rounds)
        return benchmark.stats.stats.median / len(calls)

    return seconds_per_call


@pytest.fixture
def race(measure, results, request):
    """Checks the answer to the first of `calls`, and records the median time of one call.

    `cost` is what one of our calls would use of each limit, if it pruned nothing.
    """
    benchmark = request.getfixturevalue("benchmark") if request.config.pluginmanager.hasplugin("benchmark") else None

    def time_calls(work, contender, run, calls, expected=None, tolerance=1e-3, budget=1.5, cost=None):
        if not is_on_gpu(calls):
            time.sleep(0.2)  # the last contender's threads spin for a while
        start = time.perf_counter()
        if expected is not None:
            with torch.no_grad():
                torch.testing.assert_close(torch.as_tensor(run(*calls[0])), expected, rtol=tolerance, atol=0)
        seconds = time.perf_counter() - start
        if benchmark is not None:
            benchmark.group = work
        if contender not in SLOW_PEERS or len(calls) > 1 or seconds < 2:
            seconds = measure(run, calls, budget, benchmark)
        results.add_time(work, contender, seconds)
        if cost and contender.startswith(OURS) and cost.keys() <= (rates := request.getfixturevalue("limits")).keys():
            least = sum(amount / rates[name] for name, amount in cost.items())
            results.add_detail("Share of the limit", work, contender, f"{least / seconds:.0%} of {' + '.join(cost)}")

    return time_calls


def is_on_gpu(calls):
    return torch.is_tensor(calls[0][0]) and calls[0][0].is_cuda


def hardware():
    processor = platform.machine()
    if find_spec("cpuinfo"):  # comes with pytest-benchmark
        from cpuinfo import get_cpu_info

        processor = get_cpu_info().get("brand_raw", processor)
    lines = {"CPU": f"{processor}, {torch.get_num_threads()} threads"}
    lines |= trajkern.ops.describe_backends() | {"torch": torch.__version__}
    return [f"- {name}: {value}" for name, value in lines.items()]


def pytest_terminal_summary(terminalreporter, config):
    results = config.stash[RESULTS]
    # Whoever shares the results between runs describes the machine and prints the table.
    if results == Results() or config.getoption("results"):
        return
    results.heading = hardware()
    add_floors(results, trajkern.ops.backend.cpu_target() or "")
    terminalreporter.write("\n" + results.markdown())
    results.save(None, config.getoption("table"))
    if path := config.getoption("plot"):
        import plot

        plot.draw(results.seconds, OURS, path)
