"""Writes the demo's images, which are the handwritten digits and the two photographs that scikit-learn ships."""

from pathlib import Path

import numpy as np
from PIL import Image

from trajkern.core.optional import import_optional
from trajkern.io.atomic import replacing

TRAIN, HELD_OUT, OTHER_DIGITS, PHOTOGRAPHS = "train", "held-out", "other-digits", "photographs"
OOD_VAL = "ood-val"
NEW_DIGITS = "new-digits.txt"

KNOWN_DIGITS = range(5)
_TRAIN_PER_DIGIT = 70
_TEST_PER_DIGIT = 20
_OOD_VAL_PER_DIGIT = 8
_CROPS_PER_PHOTOGRAPH = 25
_CROP_SIZE = 128
_DIGIT_WHITE = 16


def write_images(folder: Path) -> None:
    """Fills a subfolder of `folder` for each of the five sets, always with the same images, and lists new digits."""
    datasets = import_optional("sklearn.datasets", "scikit-learn")
    random = np.random.default_rng(0)

    digits = datasets.load_digits()
    pixels = np.rint(digits.images * (255 / _DIGIT_WHITE)).astype(np.uint8)
    for digit in range(10):
        images = pixels[random.permutation(np.flatnonzero(digits.target == digit))]
        test, train = images[:_TEST_PER_DIGIT], images[_TEST_PER_DIGIT:][:_TRAIN_PER_DIGIT]
        _save(test, folder / (HELD_OUT if digit in KNOWN_DIGITS else OTHER_DIGITS) / str(digit))
        if digit in KNOWN_DIGITS:
            _save(train, folder / TRAIN / str(digit))
        else:
            _save(train[:_OOD_VAL_PER_DIGIT], folder / OOD_VAL / str(digit))
    new = sorted(path for name in (HELD_OUT, OTHER_DIGITS) for path in (folder / name).glob("*/*.png"))
    with replacing(folder / NEW_DIGITS) as draft:
        draft.write_text("".join(f"{path.relative_to(folder).as_posix()}\n" for path in new), "utf-8")

    samples = datasets.load_sample_images()
    for name, photograph in zip(samples.filenames, samples.images, strict=True):
        corners = random.integers(np.subtract(photograph.shape[:2], _CROP_SIZE), size=(_CROPS_PER_PHOTOGRAPH, 2))
        crops = [photograph[top : top + _CROP_SIZE, left : left + _CROP_SIZE] for top, left in corners]
        _save(np.stack(crops), folder / PHOTOGRAPHS / Path(name).stem)


def _save(images: np.ndarray, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for number, image in enumerate(images):
        with replacing(folder / f"{number:03}.png") as draft:
            Image.fromarray(image).save(draft)
