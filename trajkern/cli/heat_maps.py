"""Writes each image's heat map over the original, as a PNG."""

import os
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from PIL import Image
from PIL.PngImagePlugin import PngInfo
from torch import Tensor

from trajkern.cli.outputs import check_output
from trajkern.core.checks import warn_unsuitable
from trajkern.core.overlays import overlay
from trajkern.data.preprocessing import Preprocess
from trajkern.data.scale import ImageScale, read_picture
from trajkern.data.whole_images import keeps_whole_image
from trajkern.io.atomic import replacing
from trajkern.scorer import Scorer

_MARK = ("Software", "trajkern heat map")
"""A later run replaces only files with this text, since an overlay has the name that an original image may have."""
_GOOD = {"good", "ok", "normal"}


def warn_of_defective_images(data: Path, paths: Sequence[Path]) -> None:
    """Warns if only some of a fit's images are in a folder of good ones, as in the whole of an MVTec AD product."""
    inside = [path for path in paths if path.is_relative_to(data)] if data.is_dir() else []
    others = [path for path in inside if _GOOD.isdisjoint(map(str.lower, path.relative_to(data).parts[:-1]))]
    if 0 < len(others) < len(inside):
        warn_unsuitable(
            f"patches learns every image in {data} as good, but {len(others)} lie outside its folders of good ones, "
            f"such as {others[0]}. Defects like theirs will be missed: fit on a folder of good images alone"
        )


def check_can_overlay(scorer: Scorer, preprocess: Preprocess) -> None:
    """Refuses to draw a detector's heat maps where they would not lie over the parts that they are of."""
    if scorer.detector.makes_heat_maps and not keeps_whole_image(preprocess):
        raise ValueError(
            "this scorer's preprocessing crops or pads, so its heat maps do not cover the original images: fit it "
            "with `trajkern fit`, or in Python with trajkern.data.uncropped(preprocess)"
        )


class Overlays:
    """This names an overlay for each image, and checks before the long work that none would replace another file.

    The overlays lie in `folder` as the images do in `data`, or in the folder that has them all.
    """

    def __init__(self, folder: Path, data: Path, paths: Sequence[Path]) -> None:
        if data.is_dir() and folder.resolve().is_relative_to(data.resolve()):
            raise ValueError(f"--heat-maps must be outside {data}, or the next run would score the overlays too")
        absolute = {path: Path(os.path.abspath(path)) for path in paths}
        root = os.path.abspath(data) if data.is_dir() else os.path.commonpath([x.parent for x in absolute.values()])
        places = {path: folder / whole.relative_to(root) for path, whole in absolute.items()}
        stems = Counter(str(place.with_suffix("")).casefold() for place in places.values())
        self._targets = {
            path: place.with_suffix(place.suffix * (stems[str(place.with_suffix("")).casefold()] > 1) + ".png")
            for path, place in places.items()
        }
        for target in self._targets.values():
            if target.exists() and not _is_overlay(target):
                raise ValueError(f"cannot write {target}: it exists, and is no overlay. Give --heat-maps a new folder")
        folder.mkdir(parents=True, exist_ok=True)
        check_output(folder / "overlay.png", (), "--heat-maps")

    def write(self, paths: Sequence[Path], heat_maps: Tensor, threshold: float, scale: ImageScale | None) -> None:
        info = PngInfo()
        info.add_text(*_MARK)
        for path, heat_map in zip(paths, heat_maps.cpu(), strict=True):
            self._targets[path].parent.mkdir(parents=True, exist_ok=True)
            with replacing(self._targets[path]) as draft:
                overlay(read_picture(path, scale), heat_map, threshold).save(
                    draft, "PNG", pnginfo=info, compress_level=1
                )


def _is_overlay(path: Path) -> bool:
    if path.is_file():
        with suppress(OSError), Image.open(path, formats=["PNG"]) as image:
            return image.info.get(_MARK[0]) == _MARK[1]
    return False
