"""The CPU time of `partial_fit` on banks of several sizes, and of scoring after many small calls.

python bench/update_speed.py --rows 20000 200000
"""

import argparse
from collections.abc import Callable
from time import process_time

import torch
from tables import print_table
from torch import Tensor, nn

import trajkern


def seconds(call: Callable[[], object], repeats: int = 1) -> float:
    start = process_time()
    for _ in range(repeats):
        call()
    return (process_time() - start) / repeats


def measure(rows: int, width: int, calls: int) -> list[str]:
    generator = torch.Generator().manual_seed(0)
    centres, mixing = torch.randn(50, width, generator=generator), torch.randn(32, width, generator=generator) / 6

    def batch(count: int) -> tuple[Tensor, Tensor]:
        labels, noise = torch.randint(50, (count,), generator=generator), torch.randn(count, 32, generator=generator)
        return centres[labels] + noise @ mixing + 0.1 * torch.randn(count, width, generator=generator), labels

    scorer, one, many = trajkern.Scorer(nn.Identity(), layers=[]), batch(1), batch(256)
    times = [seconds(lambda: scorer.fit(batch(1000) for _ in range(rows // 1000)))]
    before = seconds(lambda: scorer(one), 200), seconds(lambda: scorer(many), 10)
    times.append(seconds(lambda: scorer.partial_fit([batch(100)]), calls))
    after = seconds(lambda: scorer(one), 200), seconds(lambda: scorer(many), 10)
    scoring = (f"{1e3 * old:.2f}, {1e3 * new:.2f} ms" for old, new in zip(before, after, strict=True))
    return [f"{rows:,}", *(f"{time:.2f} s" for time in times), *scoring]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", type=int, default=[20_000, 200_000])
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--calls", type=int, default=20, help="the number of updates, of 100 rows each")
    options = parser.parse_args()
    columns = ["Rows", "Fit", "Each update", "Scoring 1, before and after", "Scoring 256"]
    print_table("Updating", columns, (measure(rows, options.width, options.calls) for rows in options.rows))


if __name__ == "__main__":
    main()
