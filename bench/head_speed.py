"""The time, peak memory and held-out accuracy of one fitted head, on Gaussian classes of unit variance.

    python bench/head_speed.py --classes 10000 --rows 20000 --width 128

The peak is the whole process's. The held-out rows are 1,000 more from the same classes.
"""

import argparse
import resource
import time

import torch
from tables import print_table
from torch.nn.functional import linear

from trajkern.probes.logistic import fit_linear

HELD_OUT_ROWS = 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--classes", type=int, default=10_000)
    parser.add_argument("--rows", type=int, default=20_000)
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--gap", type=float, default=0.7, help="the deviation of the class means in each column")
    options = parser.parse_args()

    torch.manual_seed(0)
    rows, columns = options.rows, torch.arange(options.rows + HELD_OUT_ROWS) % options.classes
    means = options.gap * torch.randn(options.classes, options.width)
    features = means[columns] + torch.randn(len(columns), options.width)
    start, cpu_start = time.perf_counter(), time.process_time()
    head = fit_linear(features[:rows], columns[:rows], options.classes, progress=True)
    times = [time.perf_counter() - start, time.process_time() - cpu_start]
    peak = round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6)
    accuracy = 100 * float((linear(features[rows:], *head).argmax(1) == columns[rows:]).double().mean())
    print_table(
        f"On {torch.get_num_threads()} threads",
        ["Classes", "Rows", "Time, s", "CPU time, s", "Peak, MB", "Accuracy"],
        [[options.classes, rows, *times, peak, accuracy]],
    )


if __name__ == "__main__":
    main()
