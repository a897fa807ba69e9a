"""Pastes small squares at known places, and prints how far from them the heat maps of `patches` lie.

    python bench/heat_map_offset.py FOLDER resnet18.a1_in1k --size 224

FOLDER has MVTec AD's layout. A map's place is the centroid of the upper half of the heat that the square adds.
"""

import argparse
from pathlib import Path

import numpy as np
import torch

import trajkern
from trajkern.data import find_images, read_image, uncropped
from trajkern.detectors.methods.patches import _interpolation
from trajkern.models import load_model

SIDE, MARGIN, IMAGES, REPEATS = 8, 24, 12, 4


def print_offsets(name, added, corners):
    weights = (added - added.amax((1, 2), keepdim=True) / 2).clamp_min(0).numpy()
    centroids = np.stack([weights.sum(axis) @ np.arange(weights.shape[1]) for axis in (2, 1)], 1)
    offsets = centroids / weights.sum((1, 2))[:, None] - corners - (SIDE - 1) / 2
    (down, right), distance = offsets.mean(0), np.hypot(*offsets.T).mean()
    print(f"{name}: {down:+.1f} pixels down, {right:+.1f} right, and {distance:.1f} away on average")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("model")
    parser.add_argument("--size", type=int, default=224)
    options = parser.parse_args()
    loaded, size = load_model(options.model), options.size
    preprocess = uncropped(loaded.preprocess, (size, size))
    train, good = (
        torch.stack([preprocess(read_image(path)) for path in find_images(options.folder / part).paths[chosen]])
        for part, chosen in (("train", slice(None, None, 4)), ("test/good", slice(IMAGES)))
    )
    random, spotted = np.random.default_rng(0), good.repeat(REPEATS, 1, 1, 1)
    corners = random.integers(MARGIN, size - MARGIN - SIDE, (len(spotted), 2))
    for image, (top, left) in zip(spotted, corners, strict=True):
        image[:, top : top + SIDE, left : left + SIDE] = torch.from_numpy(random.choice([-2.0, 2.0], (3, 1, 1)))

    detector = trajkern.Scorer(loaded.model, "patches").fit(train.split(10), progress=False).detector
    after, before = (
        trajkern.extract(loaded.model, images.split(10), readings=detector.readings, progress=False)
        for images in (spotted, good)
    )
    for name in ("patches", "with the image divided evenly"):
        print_offsets(name, detector.heat_map(after) - detector.heat_map(before).repeat(REPEATS, 1, 1), corners)
        detector.down = detector.across = _interpolation(torch.zeros(detector.down.shape[1]), size)


if __name__ == "__main__":
    main()
