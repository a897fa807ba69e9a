"""Times every contender on the same inputs, checks its answer, and prints ratios to the fastest peer."""

import os
import platform
import subprocess
import time
from collections import defaultdict
from pathlib import Path

import pytest
import torch

import trajkern

OURS = "trajkern"
seconds = defaultdict(dict)
notes = []
shares = defaultdict(dict)


def pytest_addoption(parser):
    parser.addoption("--table", type=Path, help="also write the table to this Markdown file")
    parser.addoption("--plot", type=Path, help="draw the ratios in this image file")
    parser.addoption(
        "--activations", type=Path, help="the cache of cifar_suite.py --bf16, for the rows on real features"
    )
    parser.addoption("--data", type=Path, help="the images of cifar_suite.py, for the time of a fit")


@pytest.fixture
def note():
    return notes.append


@pytest.fixture
def record():
    """Seconds by work and contender, for a benchmark that does its own timing."""
    return seconds


@pytest.fixture(scope="session")
def limits(tmp_path_factory):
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
    notes.append(
        "Limits, in 10⁹ operations or bytes a second: " + ", ".join(f"{k} {v / 1e9:.0f}" for k, v in rates.items())
    )
    return rates


@pytest.fixture
def race(benchmark, request):
    """Times `run` over each of `calls` in turn, and records the median time of one call.

    `cost` is what one of our calls would use of each limit, if it pruned nothing.
    """

    def time_calls(work, contender, run, calls, expected=None, tolerance=1e-3, budget=1.5, cost=None):
        wait = torch.cuda.synchronize if torch.is_tensor(calls[0][0]) and calls[0][0].is_cuda else lambda: None

        def one_round():
            for arguments in calls:
                run(*arguments)
            wait()

        time.sleep(0.2)  # the last contender's threads spin for a while
        with torch.no_grad():
            if expected is not None:
                torch.testing.assert_close(torch.as_tensor(run(*calls[0])), expected, rtol=tolerance, atol=0)
            start = time.perf_counter()
            one_round()
            rounds = min(2000, max(3, int(budget / (time.perf_counter() - start))))
            benchmark.group = work
            benchmark.pedantic(one_round, rounds=rounds)
        seconds[work][contender] = benchmark.stats.stats.median / len(calls)
        if cost and contender.startswith(OURS) and cost.keys() <= (rates := request.getfixturevalue("limits")).keys():
            least = sum(amount / rates[name] for name, amount in cost.items())
            shares[work][contender] = f"{least / seconds[work][contender]:.0%} of {' + '.join(cost)}"

    return time_calls


def duration(time):
    return f"{time * 1e6:.3g} µs" if time < 0.9995e-3 else f"{time * 1e3:.3g} ms" if time < 0.9995 else f"{time:.3g} s"


def hardware():
    from cpuinfo import get_cpu_info  # comes with pytest-benchmark

    lines = {"CPU": f"{get_cpu_info().get('brand_raw', platform.machine())}, {torch.get_num_threads()} threads"}
    lines |= trajkern.ops.describe_backends() | {"torch": torch.__version__}
    return [f"- {name}: {value}" for name, value in lines.items()]


def table():
    lines = ["| Work | trajkern | Fastest peer | Ratio | Share of the limit | Other peers |", "|---" * 6 + "|"]
    for work, times in seconds.items():
        peers = sorted((time, name) for name, time in times.items() if not name.startswith(OURS))
        listed = [f"{name} {duration(time)}" for time, name in peers] or [""]
        for name in (name for name in times if name.startswith(OURS)):
            ratio = f"{peers[0][0] / times[name]:.2f}×" if peers else ""
            label, others = (
                (work, "; ".join(listed[1:])) if name == OURS else (f"the same,{name.removeprefix(OURS)}", "")
            )
            cells = label, duration(times[name]), listed[0], ratio, shares[work].get(name, ""), others
            lines.append(f"| {' | '.join(cells)} |")
    return lines


def pytest_terminal_summary(terminalreporter, config):
    if seconds or notes:
        text = "\n".join([*hardware(), "", *table(), "", *(f"- {line}" for line in notes), ""])
        terminalreporter.write("\n" + text)
        if path := config.getoption("table"):
            path.write_text(text, encoding="utf-8")
        if path := config.getoption("plot"):
            import plot

            plot.draw(seconds, OURS, path)
