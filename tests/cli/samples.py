"""A tiny model with random weights, and images for it."""

import numpy as np
import timm
import torch
from PIL import Image

COLOURS = {"=red": (200, 40, 40), "grün, hell": (40, 200, 40), "blue": (40, 40, 200)}


def write_images(folder, count, seed):
    random = np.random.default_rng(seed)
    for name, colour in COLOURS.items():
        (folder / name).mkdir(parents=True)
        for number in range(count):
            pixels = random.normal(colour, 12, (32, 32, 3)) + random.normal(0, 8, 3)
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / name / f"{number}.png")


def write_model(folder, seed, **arguments):
    torch.manual_seed(seed)
    small = {"input_size": (3, 32, 32)}
    options = {"num_classes": 7, "pretrained_cfg_overlay": small, "zero_init_last": False}
    model = timm.create_model("test_resnet", **options, **arguments)
    timm.models._hub.save_for_hf(model, folder, model_args=arguments or None, safe_serialization=True)
