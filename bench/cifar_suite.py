"""The small CIFAR suite: each CIFAR as ID, the other as near OOD, and three far OOD sets, on frozen backbones.

    python bench/cifar_suite.py DATA --cache CACHE --models resnet18 --bf16

DATA holds cifar10_train.npz, cifar10_test.npz, cifar100_train.npz, cifar100_test.npz, mnist_test.npz,
fashion_mnist_test.npz and textures32_test.npz, each with `images` (uint8, N×H×W×3 or N×H×W) and `labels`.
"""

import argparse
import csv
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

import trajkern
from trajkern.models import Recorder
from trajkern.scorer.linear import fit_linear

MODELS = ("resnet18", "resnet50", "dinov2")
NEAR = {"cifar10": "cifar100_test", "cifar100": "cifar10_test"}
FAR = ("mnist_test", "fashion_mnist_test", "textures32_test")
SETS = ("cifar10_train", "cifar10_test", "cifar100_test", *FAR, "cifar100_train")
BASES = ("mdspp", "rmdspp", "xmds", "knn")
DETECTORS = ("msp", "mds", "rmds", *BASES, "trajectory", *(f"{base}+trajectory" for base in BASES), "default")

# All three models take ImageNet's normalisation.
MEAN, STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[:, :, None, None]


def load_model(name: str) -> nn.Module:
    if name == "dinov2":
        from transformers import AutoModel

        return AutoModel.from_pretrained("facebook/dinov2-small")
    import timm

    return timm.create_model(f"{name}.a1_in1k", pretrained=True).to(memory_format=torch.channels_last)


def batches(path: Path, size: int = 16) -> Iterator[tuple[Tensor, np.ndarray]]:
    with np.load(path) as data:
        images, labels = data["images"], data["labels"]
    for start in range(0, len(images), size):
        resized = [
            Image.fromarray(image).convert("RGB").resize((224, 224), Image.Resampling.BICUBIC)
            for image in images[start : start + size]
        ]
        pixels = torch.from_numpy(np.stack(resized)).permute(0, 3, 1, 2)
        yield (pixels / 255 - MEAN) / STD, labels[start : start + size]


def cached_activations(model: nn.Module, source: Path, cache: Path) -> trajkern.Activations:
    if not cache.exists():
        acts = trajkern.extract(model, batches(source), progress=cache.stem)
        states = {f"state.{block:03}": state for block, state in enumerate(acts.states)}
        draft = cache.with_suffix(".part")
        save_file({"features": acts.features, "labels": acts.labels, **states}, draft)
        draft.replace(cache)
    return load_activations(cache)


def load_activations(path: Path) -> trajkern.Activations:
    tensors = load_file(path)
    features, labels = tensors.pop("features"), tensors.pop("labels")
    return trajkern.Activations(features, states=[tensors[name] for name in sorted(tensors)], labels=labels)


def with_logits(acts: dict[str, trajkern.Activations], train: trajkern.Activations) -> dict[str, trajkern.Activations]:
    """Every set, with the logits of the linear head that `Scorer` fits for a frozen backbone."""
    weight, bias = fit_linear(train.features, train.labels, int(train.labels.max()) + 1, progress=True)
    return {
        key: trajkern.Activations(part.features, part.features @ weight.T + bias, part.states, part.labels)
        for key, part in acts.items()
    }


def run(name: str, options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    model = load_model(name).to(options.device)
    prefix = f"{name}-{'bf16' if options.bf16 else 'float32'}"
    with torch.autocast(torch.device(options.device).type, torch.bfloat16, enabled=options.bf16):
        acts = {
            key: cached_activations(model, options.data / f"{key}.npz", options.cache / f"{prefix}-{key}.safetensors")
            for key in SETS
        }
    recorder = Recorder(model)
    recorder(torch.zeros(1, 3, 224, 224))
    for inside, near in NEAR.items():
        acts = with_logits(acts, acts[f"{inside}_train"])
        for seed in options.seeds:
            detectors = [trajkern.create_detector(detector) for detector in DETECTORS]
            start = time.perf_counter()
            trajkern.fit_together(detectors, acts[f"{inside}_train"], final_norm=recorder.final_norm, seed=seed)
            print(f"{name}, {inside}, seed {seed}: fitted in {time.perf_counter() - start:.0f} s", flush=True)
            id_scores = trajkern.score_together(detectors, acts[f"{inside}_test"])
            for outside in (near, *FAR):
                ood_scores = trajkern.score_together(detectors, acts[outside])
                for detector, *scores in zip(DETECTORS, id_scores, ood_scores, strict=True):
                    result = trajkern.metrics.evaluate(*scores)
                    case = {"model": name, "seed": seed, "id": inside, "ood": outside, "detector": detector}
                    category = "near" if outside == near else "far"
                    yield case | {"category": category, "auroc": 100 * result.auroc, "fpr95": 100 * result.fpr95}


def print_table(title: str, rows: list[dict[str, Any]]) -> None:
    def mean(detector: str, metric: str, *categories: str) -> str:
        return f"{fmean(r[metric] for r in rows if r['detector'] == detector and r['category'] in categories):.1f}"

    print(f"\n{title}\n\n| Detector | Near AUROC | Near FPR95 | Far AUROC | Far FPR95 | All, FPR95 |\n{'|---' * 6}|")
    for detector in DETECTORS:
        cells = [mean(detector, metric, category) for category in ("near", "far") for metric in ("auroc", "fpr95")]
        print(f"| `{detector}` | {' | '.join(cells)} | {mean(detector, 'fpr95', 'near', 'far')} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--cache", type=Path, required=True, help="a folder for the activations and cases.csv")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--device", default="cpu", help="where the model runs")
    parser.add_argument("--bf16", action="store_true", help="run the model under bfloat16 autocast")
    options = parser.parse_args()
    options.cache.mkdir(parents=True, exist_ok=True)

    rows = []
    for name in options.models:
        cases = list(run(name, options))
        print_table(name, cases)
        rows += cases
    if len(options.models) > 1:
        print_table("All models", rows)
    with (options.cache / "cases.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)


if __name__ == "__main__":
    main()
