"""Describes the usual preprocessing of timm, torchvision and Hugging Face as plain data, and rebuilds it.

A description is a list of steps. Each names one of the classes listed here and gives its settings, so a file can
choose among these classes and cannot name any other code.
"""

import json
import re
from collections.abc import Callable, Iterator
from enum import Enum
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from trajkern.core.optional import import_optional

Preprocess = Callable[[Image.Image], Tensor]

_V1, _V2, _TIMM = "torchvision.transforms", "torchvision.transforms.v2", "timm.data.transforms"
_IN_V1_AND_V2 = {
    "Resize": ("size", "interpolation", "max_size", "antialias"),
    "CenterCrop": ("size",),
    "Pad": ("padding", "fill", "padding_mode"),
    "Grayscale": ("num_output_channels",),
    "ToTensor": (),
    "PILToTensor": (),
    "ConvertImageDtype": ("dtype",),
    "Normalize": ("mean", "std"),
}
_TRANSFORMS = {
    **{f"{module}.{name}": settings for module in (_V1, _V2) for name, settings in _IN_V1_AND_V2.items()},
    **{f"{_V2}.{name}": () for name in ("ToImage", "ToPureTensor", "RGB", "Identity")},
    f"{_V2}.ToDtype": ("dtype", "scale"),
    f"{_V1}._presets.ImageClassification": ("crop_size", "resize_size", "mean", "std", "interpolation", "antialias"),
    f"{_TIMM}.MaybeToTensor": (),
    f"{_TIMM}.MaybePILToTensor": (),
    f"{_TIMM}.ToTensor": ("dtype",),
    f"{_TIMM}.ResizeKeepRatio": ("size", "longest", "interpolation"),
    f"{_TIMM}.CenterCropOrPad": ("size", "fill", "padding_mode"),
    f"{_TIMM}.TrimBorder": ("border_size",),
}
"""These are the settings of each class: the arguments of its constructor, which it keeps under the same names."""

# Those that only resize, crop, pad and scale. Some others download files or start programs.
_PROCESSOR = re.compile(
    r"transformers\.(Beit|Bit|Blip|ChineseCLIP|CLIP|ConvNext|DeiT|DINOv3ViT|EfficientNet|Levit|MobileNetV[12]|MobileViT"
    r"|PoolFormer|Pvt|Segformer|Siglip|ViT)ImageProcessor(Fast|Pil)?"
)
_PROCESSOR_SETTINGS = (
    *("do_convert_rgb", "do_resize", "size", "default_to_square", "resample", "do_center_crop", "crop_size"),
    *("crop_pct", "do_pad", "pad_size", "do_rescale", "rescale_factor", "rescale_offset", "do_normalize"),
    *("image_mean", "image_std", "include_top", "do_flip_channel_order"),
)
_DTYPES = {str(each): each for each in (torch.uint8, torch.float16, torch.bfloat16, torch.float32, torch.float64)}
_MAX_STEPS = 32
_MAX_NUMBER = 8192
_MIN_CROP_SHARE = 0.1
_SAMPLE_SIZES = ((301, 457), (640, 427), (32, 32))


class ProcessorCall:
    """Calls a Hugging Face image processor on one image, and returns the image's tensor."""

    def __init__(self, processor: Any) -> None:
        self.processor = processor

    def __call__(self, image: Image.Image) -> Tensor:
        return self.processor(images=image, return_tensors="pt")["pixel_values"][0]


class Preprocessing:
    """Turns an RGB image into a model's input, by the steps of a description. It imports their library on first use."""

    def __init__(self, steps: Any) -> None:
        if not isinstance(steps, list) or not 0 < len(steps) <= _MAX_STEPS:
            raise ValueError(f"a preprocessing must be a list of 1 to {_MAX_STEPS} steps")
        for step in steps:
            _check_step(step["class"], step["settings"])
        self.steps: list[dict[str, Any]] = steps

    def __call__(self, image: Image.Image) -> Tensor:
        result: Any = image
        for transform in self._transforms:
            result = transform(result)
        return result

    def __repr__(self) -> str:
        return f"Preprocessing({', '.join(step['class'].rpartition('.')[2] for step in self.steps)})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Preprocessing, (self.steps,)

    @cached_property
    def _transforms(self) -> list[Callable[[Any], Any]]:
        return [build_step(step["class"], step["settings"]) for step in self.steps]


def describe_preprocessing(preprocess: Any) -> Preprocessing:
    """Returns `preprocess` rebuilt from its description, once both have given the same tensors for a few images."""
    if isinstance(preprocess, Preprocessing):
        return preprocess
    if type(preprocess).__module__.startswith("transformers."):
        preprocess = ProcessorCall(getattr(preprocess, "image_processor", preprocess))
    steps = [_describe(step) for step in _steps_of(preprocess)]
    # By way of JSON, so that what is verified is what a file will give back.
    described = Preprocessing(json.loads(json.dumps(steps, default=_plain)))
    for image in sample_images():
        expected, rebuilt = preprocess(image), described(image)
        if not isinstance(expected, Tensor):
            raise ValueError(f"preprocess must turn a PIL image into a tensor, not into a {type(expected).__name__}")
        if expected.dtype != rebuilt.dtype or not torch.equal(expected, rebuilt):
            raise ValueError(
                "preprocess cannot be saved: rebuilt from its settings, it gives other values. "
                "Pass one that is not random and has not been altered, or save without it"
            )
    return described


def in_grey(preprocess: Preprocess) -> Preprocess:
    """Returns a preprocessing that first turns the image into one grey channel."""
    transforms = import_optional(_V1, "torchvision")
    return transforms.Compose([transforms.Grayscale(), preprocess])


def sample_images() -> list[Image.Image]:
    """Returns a few fixed images of noise, on which models and their preprocessing are tried."""
    random = np.random.default_rng(0)
    return [Image.fromarray(random.integers(256, size=(*size, 3), dtype=np.uint8)) for size in _SAMPLE_SIZES]


def _steps_of(preprocess: Any) -> Iterator[Any]:
    if type(preprocess) is nn.Sequential or _name_of(preprocess) in (f"{_V1}.Compose", f"{_V2}.Compose"):
        for step in getattr(preprocess, "transforms", preprocess):
            yield from _steps_of(step)
    else:
        yield preprocess


def _name_of(step: Any) -> str:
    """Returns the public name of a step's class."""
    module = type(step).__module__
    public = _V2 if module.startswith(f"{_V2}.") else _V1 if module == f"{_V1}.transforms" else module
    return f"{'transformers' if module.startswith('transformers.') else public}.{type(step).__name__}"


def _describe(step: Any) -> dict[str, Any]:
    if isinstance(step, ProcessorCall) and _PROCESSOR.fullmatch(name := _name_of(step.processor)):
        saved = json.loads(step.processor.to_json_string())
        return {"class": name, "settings": {key: saved[key] for key in _PROCESSOR_SETTINGS if key in saved}}
    if (name := _name_of(step)) not in _TRANSFORMS:
        step = getattr(step, "processor", step)
        raise ValueError(
            f"preprocess cannot be saved, because a file holds no code and has no description of its step "
            f"{getattr(step, '__name__', type(step).__name__)}. Pass a Hugging Face classifier's image processor "
            "itself, or timm's or torchvision's transforms that resize, crop the centre, pad, convert and normalise"
        )
    settings = {key: getattr(step, key) for key in _TRANSFORMS[name]}
    if any(isinstance(value, dict) for value in settings.values()):
        raise ValueError(f"preprocess cannot be saved: give its {type(step).__name__} plain settings, and no dict")
    if name.endswith(".ImageClassification"):  # it wraps each size in a list
        settings |= {key: settings[key][0] for key in ("crop_size", "resize_size")}
    return {"class": name, "settings": settings}


def _plain(value: Any) -> Any:
    if isinstance(value, Tensor | np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, torch.dtype):
        return str(value)
    if isinstance(value, Enum):
        return value.value
    raise ValueError(f"preprocess cannot be saved, because a file has no description of its setting {value!r}")


def _check_step(name: str, settings: dict[str, Any]) -> None:
    known = _PROCESSOR_SETTINGS if _PROCESSOR.fullmatch(name) else _TRANSFORMS.get(name)
    if known is None or not settings.keys() <= set(known):
        raise ValueError(f"this trajkern does not know the preprocessing step {name!r} with {sorted(settings)}")
    if settings.get("dtype", "torch.uint8") not in _DTYPES:
        raise ValueError(f"a preprocessing's dtype must be one of {', '.join(_DTYPES)}")
    if not _is_bounded(settings) or (settings.get("crop_pct") or 1) < _MIN_CROP_SHARE:
        raise ValueError(f"{name} is over the limit of {_MAX_NUMBER:,} for a setting, or crops nearly everything")


def _is_bounded(value: Any) -> bool:
    if isinstance(value, dict | list):
        return all(map(_is_bounded, value.values() if isinstance(value, dict) else value))
    return not isinstance(value, int | float) or abs(value) <= _MAX_NUMBER


def build_step(name: str, settings: dict[str, Any]) -> Callable[[Any], Any]:
    module, _, kind = name.rpartition(".")
    make = getattr(import_optional(module, module.partition(".")[0]), kind)
    if module == "transformers":
        return ProcessorCall(make(**settings))
    settings = dict(settings)
    if "dtype" in settings:
        settings["dtype"] = _DTYPES[settings["dtype"]]
    if isinstance(settings.get("interpolation"), str) and module != _TIMM:
        settings["interpolation"] = import_optional(_V1, "torchvision").InterpolationMode(settings["interpolation"])
    return make(**settings)
