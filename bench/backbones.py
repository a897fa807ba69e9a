"""Frozen backbones, and a cache of their activations on the sets of `image_sets`."""

import argparse
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

import image_sets
import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

import trajkern
from trajkern.models import Recorder

SOURCES = {
    "resnet18": "resnet18.a1_in1k",
    "resnet50": "resnet50.a1_in1k",
    "dinov2": "facebook/dinov2-small",
    "vit": "google/vit-base-patch16-224",
}
SUITE_MODELS = ("resnet18", "resnet50", "dinov2")

IMAGENET_MOMENTS = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[:, :, None, None]


def parser_for(description: str | None, models: Sequence[str] = SUITE_MODELS) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, epilog=image_sets.__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--cache", type=Path, required=True, help="a folder for the activations and each case's result")
    parser.add_argument("--models", nargs="+", choices=SOURCES, default=models)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--device", default="cpu", help="where the model runs")
    parser.add_argument("--bf16", action="store_true", help="run the model under bfloat16 autocast")
    return parser


def batches(
    data: Path, name: str, moments: Tensor = IMAGENET_MOMENTS, size: int = 16
) -> Iterator[tuple[Tensor, np.ndarray]]:
    images, labels = image_sets.read_set(data, name)
    for start in range(0, len(images), size):
        pixels = torch.from_numpy(np.stack([image_sets.enlarged(image) for image in images[start : start + size]]))
        yield (pixels.permute(0, 3, 1, 2) / 255 - moments[0]) / moments[1], labels[start : start + size]


def load_activations(path: Path) -> trajkern.Activations:
    tensors = load_file(path)
    features, labels = tensors.pop("features"), tensors.pop("labels")
    return trajkern.Activations(features, states=[tensors[name] for name in sorted(tensors)], labels=labels)


class Backbone:
    """`backbone[name]` gives a set's features, states and labels. The model runs only for a set that is not cached."""

    def __init__(self, name: str, options: argparse.Namespace) -> None:
        self.name, self._options = name, options

    def __getitem__(self, name: str) -> trajkern.Activations:
        precision = "bf16" if self._options.bf16 else "float32"
        path = self._options.cache / f"{self.name}-{precision}-{name.replace('/', '_')}.safetensors"
        if not path.exists():
            self._extract(name, path)
        return load_activations(path)

    @cached_property
    def model(self) -> nn.Module:
        model = trajkern.models.load_model(SOURCES[self.name]).model.to(self._options.device)
        return model.to(memory_format=torch.channels_last) if self.name.startswith("resnet") else model

    @cached_property
    def final_norm(self) -> nn.LayerNorm | None:
        recorder = Recorder(self.model)
        recorder(torch.zeros(1, 3, image_sets.SIDE, image_sets.SIDE))
        return recorder.final_norm

    def _extract(self, name: str, path: Path) -> None:
        model, options = self.model, self._options
        moments = torch.full_like(IMAGENET_MOMENTS, 0.5) if self.name == "vit" else IMAGENET_MOMENTS
        with torch.autocast(torch.device(options.device).type, torch.bfloat16, enabled=options.bf16):
            acts = trajkern.extract(model, batches(options.data, name, moments), progress=path.stem)
        states = {f"state.{block:03}": state for block, state in enumerate(acts.states)}
        path.parent.mkdir(parents=True, exist_ok=True)
        trajkern.storage.write_tensors(path, {"features": acts.features, "labels": acts.labels, **states})
