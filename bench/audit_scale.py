"""The time of `trajkern.audit` beside cleanlab's Datalab, and its peak memory. Linux only.

    python bench/audit_scale.py time --rows 100000
    python bench/audit_scale.py memory --rows 1000000 [--searched 2048]

The rows are 100 overlapping Gaussian classes with a decaying spectrum, with 1% of copies and 5% of changed labels.
Datalab looks for the same three kinds of fault. With --searched, the self-join searches the whole bank for only that
many rows. The others get their distances and made-up neighbours, so that every later step has its full size.
"""

import argparse
import resource
import time

import numpy as np
import torch
from audit_quality import by_datalab, by_trajkern

from trajkern.ops import KnnBank

_CLASSES = 100


def make_rows(count: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    random = np.random.default_rng(0)
    spectrum = np.arange(1, width + 1) ** -0.5
    mixing = (spectrum[:, None] * np.linalg.qr(random.normal(size=(width, width)))[0]).astype(np.float32)
    centres, labels = random.standard_normal((_CLASSES, width), np.float32), random.integers(_CLASSES, size=count)
    rows = np.empty((count, width), np.float32)
    for start in range(0, count, 10_000):
        own = labels[start : start + 10_000]
        rows[start : start + 10_000] = (
            0.7 * centres[own] + random.standard_normal((len(own), width), np.float32)
        ) @ mixing
    copies, originals = random.permutation(count)[: count // 100 * 2].reshape(2, -1)
    rows[copies], labels[copies] = rows[originals] + random.normal(0, 0.005, (len(copies), width)), labels[originals]
    labels[random.permutation(count)[: count // 20]] = random.integers(_CLASSES, size=count // 20)
    return rows, labels


def shorten_self_join(searched: int) -> None:
    """Makes `neighbours` repeat the results of its first rows. Every other search stays real."""
    neighbours, topk = KnnBank.neighbours, KnnBank.topk

    def shortened(bank: KnnBank, k: int) -> tuple[torch.Tensor, torch.Tensor]:
        first, start = [], 0

        def repeated(queries: torch.Tensor, count: int, at_most: None) -> tuple[torch.Tensor, torch.Tensor]:
            nonlocal start
            first[:] = first or topk(bank, queries[:searched], count)
            rows = torch.arange(start, start := start + len(queries))
            like = rows % len(first[0])
            return first[0][like], (first[1][like] + (rows - like)[:, None]) % len(bank)

        bank.topk = repeated
        try:
            return neighbours(bank, k)
        finally:
            del bank.topk

    KnnBank.neighbours = shortened


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=["time", "memory"])
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--width", type=int, default=384)
    parser.add_argument("--searched", type=int, metavar="ROWS")
    options = parser.parse_args()
    rows, labels = make_rows(options.rows, options.width)
    if options.measure == "memory":
        if options.searched:
            shorten_self_join(options.searched)
        by_trajkern(rows, labels)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        print(f"Peak: {peak / 1e9:.2f} GB, with the input's {rows.nbytes / 1e9:.2f} GB")
        return
    import cleanlab  # noqa: F401  (so that importing it is not timed)

    seconds = []
    for name, tool in {"trajkern": by_trajkern, "Datalab": by_datalab}.items():
        start, used = time.perf_counter(), time.process_time()
        reports = [int(flags.sum()) for flags in tool(rows, labels)]
        seconds.append(time.perf_counter() - start)
        taken = f"{seconds[-1]:.1f} s, and {time.process_time() - used:.1f} s of CPU time"
        print(f"{name}: {taken}; outliers, duplicates and wrong labels: {reports}", flush=True)
    print(f"{seconds[1] / seconds[0]:.1f} times as fast, on {torch.get_num_threads()} threads")


if __name__ == "__main__":
    main()
