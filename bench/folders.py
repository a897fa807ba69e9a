"""Time and peak memory of `trajkern fit` and `trajkern score` as a folder grows. Linux only.

    python bench/folders.py DATA

DATA has a subfolder of images for each class. Random crops of them fill a temporary folder of each size. Every folder
is scored by the smallest one's scorer, so that only the folder changes.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from trajkern.data import ImageFiles, find_images, read_image


def fill(folder: Path, sources: ImageFiles, count: int) -> None:
    random = np.random.default_rng(count)
    for number, row in enumerate(np.resize(random.permutation(len(sources.paths)), count)):
        image = read_image(sources.paths[row])
        margins = random.uniform(0, 0.15, (2, 2)) * image.size
        (parent := folder / sources.folders[row]).mkdir(parents=True, exist_ok=True)
        image.resize(image.size, box=(*margins[0], *(image.size - margins[1]))).save(parent / f"{number}.jpg")


def measure(*arguments: object) -> str:
    start = time.perf_counter()
    command = subprocess.Popen([sys.executable, "-m", "trajkern", *map(str, arguments)], stdout=sys.stderr)
    _, status, usage = os.wait4(command.pid, 0)
    if status:
        sys.exit(f"trajkern {arguments[0]} failed")
    return f"{time.perf_counter() - start:.1f} s | {usage.ru_maxrss * 1024 / 1e9:.2f} GB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="resnet18.a1_in1k")
    parser.add_argument("--images", nargs="+", type=int, default=[1000, 4000, 10_000])
    options = parser.parse_args()
    print("| Images | `fit` | Peak memory | `score` | Peak memory |\n|---|---|---|---|---|")
    with TemporaryDirectory() as scratch:
        for count in sorted(options.images):
            fill(folder := Path(scratch, str(count)), find_images(options.data), count)
            fit = measure("fit", folder, "--model", options.model, "--out", f"{folder}.safetensors")
            scorer = Path(scratch, f"{min(options.images)}.safetensors")
            print(f"| {count:,} | {fit} | {measure('score', scorer, folder, '--out', f'{folder}.csv')} |", flush=True)


if __name__ == "__main__":
    main()
