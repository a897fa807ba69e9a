"""Time and peak private memory at ImageNet's size and at a tenth of it. Linux only.

    python bench/scale.py FOLDER

FOLDER needs 24 GB free. Each step runs in a new process. The time to make the synthetic data is left out.
"""

import argparse
import multiprocessing
import re
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor, wait
from os import getpid
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import workloads

import trajkern
from trajkern.ops import KnnBank

IMAGENET_ROWS, WIDTH, CHUNK = 1_281_167, 2048, 4096

Times = dict[str, float]


class Clock:
    def __init__(self) -> None:
        self.times: Times = {}
        self._excluded = 0.0

    def time(self, name: str, run: Callable[[], Any]) -> Any:
        self._excluded, start = 0.0, time.perf_counter()
        result = run()
        self.times[name] = time.perf_counter() - start - self._excluded
        return result

    def excluding(self, stream: Iterable[Any]) -> Iterator[Any]:
        start = time.perf_counter()
        for item in stream:
            self._excluded += time.perf_counter() - start
            yield item
            start = time.perf_counter()


def build(count: int, folder: Path) -> Times:
    clock, features = Clock(), workloads.Features(WIDTH)
    chunks = (features.rows(min(CHUNK, count - first)) for first in range(0, count, CHUNK))
    bank = clock.time("Build from a stream", lambda: KnnBank.from_chunks(clock.excluding(chunks), directory=folder))
    clock.time("Save", lambda: bank.save(folder / "bank.safetensors"))
    return clock.times


def query(count: int, folder: Path) -> Times:
    clock, queries = Clock(), workloads.Features(WIDTH).queries(256)
    bank = clock.time("Open", lambda: KnnBank.load(folder / "bank.safetensors"))
    distances = clock.time("256 queries, k = 50", lambda: bank.kth_distance(queries, 50))
    clock.time("256 queries, k = 1,000", lambda: bank.kth_distance(queries, 1000))
    clock.time("16 single queries, k = 50", lambda: [bank.kth_distance(row, 50) for row in queries[:16].split(1)])
    exact = torch.empty(4, count, dtype=torch.float64)
    for part, rows in zip(exact.split(1024, 1), bank.rows.split(1024), strict=True):
        part.copy_(torch.cdist(queries[:4].double(), rows.double()).square())
    torch.testing.assert_close(distances[:4].double(), exact.kthvalue(50).values, rtol=2e-5, atol=0)
    return clock.times


def fit(count: int, folder: Path) -> Times:
    clock, detector = Clock(), trajkern.create_detector("trajectory")
    clock.time("Fit `trajectory`", lambda: detector.fit(clock.excluding(workloads.resnet50_like(count))))
    return clock.times


def private_bytes(process: int) -> int:
    (kilobytes,) = re.findall(r"RssAnon:\s*(\d+)", Path(f"/proc/{process}/status").read_text())
    return 1024 * int(kilobytes)


def measure(step: Callable[[int, Path], Times], count: int, folder: Path) -> dict[str, str]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        process, peak = pool.submit(getpid).result(), 0
        result = pool.submit(step, count, folder)
        while wait([result], 0.02).not_done:
            peak = max(peak, private_bytes(process))
    times = {name: f"{seconds:.3g} s" for name, seconds in result.result().items()}
    return times | {f"Peak private memory to {step.__name__}": f"{peak / 1e9:.2f} GB"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", nargs="+", type=int, default=[IMAGENET_ROWS // 10, IMAGENET_ROWS])
    parser.add_argument("--parts", nargs="+", choices=["bank", "fit"], default=["bank", "fit"])
    options = parser.parse_args()
    steps = [step for part in options.parts for step in {"bank": (build, query), "fit": (fit,)}[part]]
    columns = []
    for count in options.rows:
        with TemporaryDirectory(dir=options.folder) as folder:
            columns.append({name: cell for step in steps for name, cell in measure(step, count, Path(folder)).items()})
    print(f"| Rows | {' | '.join(f'{count:,}' for count in options.rows)} |\n{'|---' * (len(columns) + 1)}|")
    for name in columns[0]:
        print(f"| {name} | {' | '.join(column[name] for column in columns)} |")


if __name__ == "__main__":
    main()
