"""Fits, saves, loads and scores with an installed trajkern, which needs no extra for it."""

import sys
from importlib.metadata import files
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

import trajkern

sys.path.append(str(Path(__file__).parent / "scorer"))
from tiny_net import TinyNet, batches, images, outliers

if __name__ == "__main__":  # a test runs the rest on a checkout
    installed = {file.name for file in files("trajkern")}
    assert {"py.typed", "_cpu.pyi", "_cuda.pyi", "LICENSE", "report.html", "demo.toml"} <= installed
assert trajkern.ops.backend.cpu_target(), "the CPU kernels are missing"

scorer, known = trajkern.Scorer(TinyNet()).fit(batches(600)), images(300, seed=1)[0]
with TemporaryDirectory() as folder:
    scorer.save(path := Path(folder, "scorer.safetensors"))
    loaded = trajkern.Scorer.load(path, TinyNet())
assert torch.equal(loaded(known).score, scorer(known).score)
assert loaded(known).is_ood.float().mean() < 0.15
assert loaded(outliers(50)).is_ood.all()
print(f"{trajkern.__file__} works with torch {torch.__version__}: {trajkern.ops.describe_backends()}")
