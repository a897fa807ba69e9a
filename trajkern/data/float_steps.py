"""Runs a described preprocessing on floating-point levels, where its own steps would round them to 8 bits."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from trajkern.data.preprocessing import Preprocess, Preprocessing, build_step, describe_preprocessing

FloatPreprocess = Callable[[Iterable[np.ndarray]], Tensor]
"""A function of this type takes one or three (H, W) planes of float32 levels from 0 to 255."""

_LUMA = (0.299, 0.587, 0.114)
_TO_TENSOR = ("ToTensor", "MaybeToTensor")
_TO_BYTES = ("PILToTensor", "MaybePILToTensor", "ToImage")
_NOTHING = ("RGB", "Identity", "ToPureTensor")
_TRIED_SHAPE = (3, 90, 130)
_TOLERANCE = 1.5
"""On average, the two forms of a preprocessing may differ by this many 8-bit levels."""


def float_form(preprocess: Preprocess) -> FloatPreprocess | None:
    """Returns what does to floats as `preprocess` does to 8 bits, once it has been seen to, or else None."""
    if (own := getattr(preprocess, "on_floats", None)) is not None:
        return own
    # A user's transform may have no description, and a library's step may refuse floats with any error.
    with suppress(Exception):
        described = describe_preprocessing(preprocess)
        if _agree(described, steps := _FloatSteps(described)):
            return steps
    return None


def luma(planes: Sequence[Any]) -> Any:
    """Returns the grey of three planes, by the weights of Pillow."""
    return planes[0] if len(planes) == 1 else sum(weight * plane for weight, plane in zip(_LUMA, planes, strict=True))


def _agree(preprocess: Preprocess, steps: FloatPreprocess) -> bool:
    """Tells whether both give one tensor for an 8-bit image, and `steps` another for a quarter of a level more."""
    coarse = Image.fromarray(np.random.default_rng(0).integers(20, 236, (9, 13, 3), dtype=np.uint8))
    image = coarse.resize(_TRIED_SHAPE[:0:-1], Image.Resampling.BILINEAR)
    planes = np.asarray(image, np.float32).transpose(2, 0, 1)
    expected, found = preprocess(image), steps(planes)
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return False
    level = (steps(planes + 8).float() - found.float()).abs().mean() / 8
    step = (steps(planes + 0.25).float() - found.float()).abs().mean() / level
    return bool((expected.float() - found.float()).abs().mean() < _TOLERANCE * level and 0.2 < step < 0.3)


class _FloatSteps:
    """Until a step makes a tensor, each plane is a floating-point image of Pillow's, so the filters are the same."""

    def __init__(self, described: Preprocessing) -> None:
        self._steps = [
            (name.rpartition(".")[2], settings, _for_each_plane(name, settings))
            for name, settings in _plain_steps(described)
        ]

    def __call__(self, planes: Iterable[np.ndarray]) -> Tensor:
        images: list[Any] = [Image.fromarray(np.ascontiguousarray(plane)) for plane in planes]
        channels, tensor, holds_bytes = 3, None, True
        for kind, settings, transforms in self._steps:
            if kind in _NOTHING and tensor is None:
                channels = 3 if kind == "RGB" else channels
            elif tensor is None and kind == "Grayscale":
                images = [Image.fromarray(luma([np.asarray(image) for image in images]))]
                channels = settings["num_output_channels"]
            elif tensor is None and kind not in (*_TO_TENSOR, *_TO_BYTES) and "ImageProcessor" not in kind:
                images = images * len(transforms) if len(images) == 1 and channels == 3 else images
                images = [transforms[number % len(transforms)](image) for number, image in enumerate(images)]
            else:
                if tensor is None:  # a bicubic filter overshoots
                    stacked = torch.from_numpy(np.stack([np.asarray(image) for image in images]))
                    tensor = stacked.clamp(0, 255).expand(channels, -1, -1).contiguous()
                divides = kind in (*_TO_TENSOR, "ConvertImageDtype") or (kind == "ToDtype" and settings["scale"])
                if settings.get("dtype") == "torch.uint8":
                    continue
                if divides and holds_bytes:
                    tensor, holds_bytes = tensor / 255, False
                tensor = tensor if kind in (*_TO_TENSOR, *_TO_BYTES) else transforms[0](tensor)
        assert tensor is not None
        return tensor


def _plain_steps(described: Preprocessing) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields the steps, with torchvision's preset taken apart and Hugging Face's processors in their form for torch."""
    for step in described.steps:
        name, settings = step["class"], step["settings"]
        if name.endswith(".ImageClassification"):
            resize = {key: settings[key] for key in ("interpolation", "antialias")}
            yield "torchvision.transforms.Resize", {"size": settings["resize_size"], **resize}
            yield "torchvision.transforms.CenterCrop", {"size": settings["crop_size"]}
            yield "torchvision.transforms.ToTensor", {}
            yield "torchvision.transforms.Normalize", {key: settings[key] for key in ("mean", "std")}
        else:
            yield name.removesuffix("Pil"), settings


def _for_each_plane(name: str, settings: dict[str, Any]) -> list[Callable[[Any], Any]]:
    """Returns a step, or one for each plane if it pads with a colour."""
    if name.endswith((*_TO_TENSOR, *_TO_BYTES)):
        return []
    if isinstance(fill := settings.get("fill"), list):
        return [build_step(name, settings | {"fill": each}) for each in fill]
    return [build_step(name, settings)]
