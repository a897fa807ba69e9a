"""The trained suite: a ResNet-20 with its own head and CIFAR-10 as ID, against the small CIFAR suite's OOD sets.

    python bench/trained_suite.py DATA --seeds 0 1 2

DATA also holds cifar10_resnet20.safetensors, Yerlan Idelbayev's weights. Every detector has its default settings.
"""

import argparse
import sys
from pathlib import Path

import image_sets
import numpy as np
import torch
from backbones import IMAGENET_MOMENTS
from cifar_suite import FAR
from leads import print_leads, results
from safetensors.torch import load_file

import trajkern
from trajkern.detectors.framework.detector_base import readings_of

sys.path.append(str(Path(__file__).parents[1] / "tests/scorer"))
from resnet20 import ResNet20

RECIPES = ("default", "gated-shortfall")
SINGLES = [name for name in trajkern.list_detectors() if name not in (*RECIPES, "gated-surprise", "random")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog=image_sets.__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    options = parser.parse_args()
    model = ResNet20()
    model.load_state_dict(load_file(options.data / "cifar10_resnet20.safetensors"))
    readings = readings_of(map(trajkern.create_detector, SINGLES))

    def extract(name: str) -> trajkern.Activations:
        images, labels = image_sets.read_set(options.data, name)
        pixels = np.stack([image.convert("RGB").resize((32, 32)) for image in images])
        inputs = (torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255 - IMAGENET_MOMENTS[0]) / IMAGENET_MOMENTS[1]
        return trajkern.extract(model, inputs.split(50), progress=name, readings=readings).replace(labels=labels)

    train, test = extract("cifar10_train"), extract("cifar10_test")
    outside = {"near": [extract("cifar100_test")], "far": [extract(name) for name in FAR]}
    names, head = [*RECIPES, *SINGLES], (model.linear.weight, model.linear.bias)
    rows = [row for seed in options.seeds for row in results(names, train, test, outside, head=head, seed=seed)]
    print_leads("The trained suite", rows, SINGLES)


if __name__ == "__main__":
    main()
