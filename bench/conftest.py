"""Times every contender on the same inputs, checks its answer, and prints ratios to the fastest peer."""

import platform
import time
from collections import defaultdict
from pathlib import Path

import pytest
import torch

import trajkern

OURS = "trajkern"
seconds = defaultdict(dict)
notes = []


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
def race(benchmark):
    """Times `run` over each of `calls` in turn, and records the median time of one call."""

    def time_calls(work, contender, run, calls, expected=None, tolerance=1e-3, budget=1.5):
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

    return time_calls


def duration(time):
    return f"{time * 1e6:.3g} µs" if time < 0.9995e-3 else f"{time * 1e3:.3g} ms" if time < 0.9995 else f"{time:.3g} s"


def hardware():
    from cpuinfo import get_cpu_info  # comes with pytest-benchmark

    lines = {"CPU": f"{get_cpu_info().get('brand_raw', platform.machine())}, {torch.get_num_threads()} threads"}
    lines |= trajkern.ops.describe_backends() | {"torch": torch.__version__}
    return [f"- {name}: {value}" for name, value in lines.items()]


def table():
    lines = ["| Work | trajkern | Fastest peer | Ratio | Others |", "|---|---|---|---|---|"]
    for work, times in seconds.items():
        peers = sorted((time, name) for name, time in times.items() if not name.startswith(OURS))
        if OURS not in times or not peers:
            lines.append(f"| {work} | | | | {'; '.join(f'{name} {duration(time)}' for name, time in times.items())} |")
            continue
        best = peers[0][0]
        others = [f"{name} {duration(time)} ({time / times[OURS]:.1f}×)" for time, name in peers[1:]]
        variants = {name: time for name, time in times.items() if name.startswith(f"{OURS} ")}
        others += [f"{name} {duration(time)} (ratio {best / time:.2f}×)" for name, time in variants.items()]
        cells = work, duration(times[OURS]), f"{peers[0][1]} {duration(best)}", f"{best / times[OURS]:.2f}×"
        lines.append(f"| {' | '.join(cells)} | {'; '.join(others)} |")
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
