"""Finds and reads the masks that mark an image's defects, as MVTec AD lays them out."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from trajkern.data.files import find_images
from trajkern.data.images import read_image
from trajkern.data.levels import levels_of


def mask_paths(images: Sequence[Path], folder: Path) -> list[Path]:
    """Returns the mask of each image: for `000.png`, the file `000_mask` or `000` in `folder`, with any suffix."""
    files = find_images(folder).paths
    masks = {path.stem.removesuffix("_mask"): path for path in files}
    if len(masks) < len(files) or len({image.stem for image in images}) < len(images):
        raise ValueError(f"images are paired with the masks in {folder} by name, but two of either have the same name")
    if missing := [image for image in images if image.stem not in masks]:
        raise ValueError(f"{missing[0]} has no mask: {folder} has no image {missing[0].stem}_mask or {missing[0].stem}")
    return [masks[image.stem] for image in images]


def read_mask(path: Path, size: Sequence[int]) -> np.ndarray:
    """Returns a (height, width) mask, which is True where the file is over half as bright as its brightest pixel."""
    image = read_image(path)
    if (levels := levels_of(image)) is not None:  # a 16-bit mask may mark its defects with a 1
        image = levels.picture(0, max(float(np.nanmax(levels.values)), 1e-30))
    mask = image.convert("L")
    resized = np.asarray(mask.resize((size[1], size[0]), Image.Resampling.NEAREST))
    return resized > np.asarray(mask).max() / 2
