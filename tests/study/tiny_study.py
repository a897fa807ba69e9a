"""A study of two tiny networks on arrays of coloured noise. This file is also their factory."""

import os
import signal
from pathlib import Path

import numpy as np
import torch
from tiny_net import TinyNet

SEEN = "TINY_STUDY_SEEN"
"""Names a file that gets the size of each batch, and whether gradients were on."""
KILL_AT = "TINY_STUDY_KILL_AT"

FILE = f"""
detectors = ["msp", "ebo", "knn", "mds", {{ name = "default", hidden = 8, epochs = 1, label = "default" }}]
bootstrap = 20
preprocess = {{ resize = 8, mean = [0.5, 0.5, 0.5], std = [0.25, 0.25, 0.25] }}
ood_val = "ood_val.npz"
ood = [
  {{ name = "grey", category = "near", path = "grey.npz" }},
  {{ name = "yellow", category = "near", path = "yellow.npz" }},
  {{ name = "noise", category = "synthetic", synthetic = ["uni", "blobs"], count = 10 }},
]
model = [
  {{ name = "first", category = "a", factory = '{__file__}:build' }},
  {{ name = "second", category = "b", factory = '{__file__}:build', arguments = {{ seed = 1, outputs = 0 }} }},
]
[id]
train = "train.npz"
test = "test.npz"
"""
IMAGES = 300 + 60 + 3 * 30 + 20


class Watched(TinyNet):
    def forward(self, x):
        if log := os.environ.get(SEEN):
            with open(log, "a") as file:
                print(len(x), torch.is_grad_enabled(), file=file)
            batches = sum(int(line.split()[0]) > 3 for line in Path(log).read_text().splitlines())  # but no probes
            if batches == int(os.environ.get(KILL_AT, -1)):
                os.kill(os.getpid(), signal.SIGKILL)
        return super().forward(x)


def build(seed=0, outputs=5):
    return Watched(outputs, seed)


def coloured(colours, count, seed):
    labels = np.arange(count) % len(colours)
    random = np.random.default_rng(seed)
    pixels = np.array(colours)[labels, None, None] + random.normal(0, 25, (count, 1, 1, 3))
    return {"images": random.normal(pixels, 30, (count, 8, 8, 3)).clip(0, 255).astype(np.uint8), "labels": labels}


def write(folder, *changes):
    """The data and study.toml, with each (old, new) of `changes` made to its text."""
    known = 100 + 60 * np.eye(3)
    sets = {"train": (known, 300), "test": (known, 60), "ood_val": ([[90, 170, 170]], 30)}
    sets |= {"grey": ([[120, 120, 120]], 30), "yellow": ([[200, 200, 40]], 30)}
    for seed, (name, (colours, count)) in enumerate(sets.items()):
        np.savez(folder / f"{name}.npz", **coloured(colours, count, seed))
    text = FILE
    for old, new in changes:
        assert old in text
        text = text.replace(old, new)
    (folder / "study.toml").write_text(text, "utf-8")
    return folder / "study.toml"
