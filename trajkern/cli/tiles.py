"""Draws the demo's glazed tiles, some with a defect."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from trajkern.io.atomic import replacing

TRAIN, VAL, NEW = "train", "val", "new"
GOOD = "good"

_SIZE = (240, 180)
_GOOD_COUNTS = {TRAIN: 30, VAL: 60, f"{NEW}/{GOOD}": 40}
_COUNT_PER_DEFECT = 6


def write_tiles(folder: Path) -> None:
    """Fills `folder` with good tiles to fit and calibrate on, and with new ones of each kind. They never change."""
    random = np.random.default_rng(0)
    for name, count in _GOOD_COUNTS.items():
        for number in range(count):
            save_tile(draw_tile(random), folder / name / f"{number:03}.png", random)
    for name, damage in DEFECTS.items():
        for number in range(_COUNT_PER_DEFECT):
            image = draw_tile(random)
            damage(ImageDraw.Draw(image), random.uniform(40, np.subtract(_SIZE, 40)), random)
            save_tile(image, folder / NEW / name / f"{number:03}.png", random)


def draw_tile(random: np.random.Generator) -> Image.Image:
    """Returns a glazed, mottled tile inside its grout."""
    clouds = Image.fromarray(random.normal(0, 7, (9, 12)).astype(np.float32)).resize(_SIZE, Image.Resampling.BICUBIC)
    glaze = np.array([80, 135, 145]) + np.asarray(clouds)[..., None] + random.normal(0, 4)
    image, (left, top) = Image.new("RGB", _SIZE, (200, 196, 186)), random.integers(7, 12, 2)
    inside = Image.new("L", _SIZE)
    ImageDraw.Draw(inside).rounded_rectangle((left, top, left + _SIZE[0] - 19, top + _SIZE[1] - 19), 8, 255)
    image.paste(Image.fromarray(glaze.astype(np.uint8)), mask=inside)
    return image


def save_tile(image: Image.Image, path: Path, random: np.random.Generator) -> None:
    """Writes a tile with a camera's noise."""
    path.parent.mkdir(parents=True, exist_ok=True)
    noisy = np.asarray(image) + random.normal(0, 3, (*_SIZE[::-1], 1))
    with replacing(path) as draft:
        Image.fromarray(noisy.clip(0, 255).astype(np.uint8)).save(draft, compress_level=1)


def _scratch(draw: ImageDraw.ImageDraw, centre: np.ndarray, random: np.random.Generator) -> None:
    angle = random.uniform(0, np.pi)
    points = centre + np.outer([-28, -9, 9, 28], [np.cos(angle), np.sin(angle)]) + random.normal(0, 2, (4, 2))
    draw.line(points.ravel().tolist(), (205, 215, 215), 2)


def _chip(draw: ImageDraw.ImageDraw, centre: np.ndarray, random: np.random.Generator) -> None:
    angles = np.linspace(0, 2 * np.pi, 7, endpoint=False)
    corners = centre + random.uniform(5, 13, (7, 1)) * np.stack([np.cos(angles), np.sin(angles)], 1)
    draw.polygon(corners.ravel().tolist(), (172, 150, 125))


def _spot(draw: ImageDraw.ImageDraw, centre: np.ndarray, random: np.random.Generator) -> None:
    radii = random.uniform(3, 5, 2)
    draw.ellipse([*(centre - radii), *(centre + radii)], (35, 60, 70))


DEFECTS = {"scratch": _scratch, "chip": _chip, "spot": _spot}
