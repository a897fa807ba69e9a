"""Draws tiles in FOLDER, runs the two commands of docs/guides/find-defects.md there, and makes its picture.

python bench/heat_map_picture.py FOLDER docs/pictures/heat-maps.jpg
"""

import os
import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from trajkern.cli import main
from trajkern.cli.tiles import draw_tile, save_tile

COMMANDS = (
    "fit good --model facebook/dinov2-small --detector patches --out tiles.safetensors",
    "score tiles.safetensors new --out scores.csv --heat-maps maps --report report.html",
)
DEFECTS = {
    "1-good": lambda draw: None,
    "2-scratch": lambda draw: draw.line([(70, 60), (95, 72), (112, 95), (140, 104)], (205, 215, 215), 2),
    "3-chip": lambda draw: draw.polygon([(196, 0), (226, 0), (220, 26), (208, 31), (199, 18)], (172, 150, 125)),
    "4-spot": lambda draw: draw.ellipse((58, 122, 67, 130), (35, 60, 70)),
}


if __name__ == "__main__":
    folder, picture = (Path(argument).absolute() for argument in sys.argv[1:])
    folder.mkdir(exist_ok=True)
    os.chdir(folder)
    random = np.random.default_rng(0)
    for number in range(50):
        save_tile(draw_tile(random), Path(f"good/{number}.png"), random)
    for name, damage in DEFECTS.items():
        damage(ImageDraw.Draw(image := draw_tile(random)))
        save_tile(image, Path(f"new/{name}.png"), random)
    for command in COMMANDS:
        if status := main(command.split()):
            sys.exit(status)
    rows = [np.hstack([Image.open(f"{top}/{name}.png") for name in DEFECTS]) for top in ("new", "maps")]
    Image.fromarray(np.vstack(rows)).save(picture, quality=88)
