"""Prints the peak memory that a fit of `patches` adds, and the size of its file, on Linux.

    python bench/heat_map_memory.py IMAGES

The model is a cheap one with the layout that DINOv2 gives at 224 pixels: 256 patches, and four blocks of 192 columns.
"""

import resource
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import nn

import trajkern

BATCH = 20


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


if __name__ == "__main__":
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 192, 2, 2), *(nn.Conv2d(192, 192, 1, groups=8) for _ in range(3))]
    model = nn.Sequential(*(nn.Sequential(layer, nn.ReLU()) for layer in layers), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    scorer, before = trajkern.Scorer(model, "patches"), peak_megabytes()
    scorer.fit(torch.randn(BATCH, 3, 32, 32) for _ in range(int(sys.argv[1]) // BATCH))
    print(f"The fit added {peak_megabytes() - before:.0f} MB")
    with TemporaryDirectory() as folder:
        for updatable in (True, False):
            scorer.save(file := Path(folder, "scorer"), updatable=updatable)
            print(f"With {updatable=}, the file has {file.stat().st_size / 1e6:.0f} MB")
