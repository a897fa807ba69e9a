"""Builds the timm model that a checkpoint was saved from, with its preprocessing."""

import json
import math
import zipfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor, nn

from trajkern.core.optional import import_optional
from trajkern.data.preprocessing import Preprocess, in_grey
from trajkern.models.checkpoint_files import Weights
from trajkern.models.checkpoints import (
    MisfitError,
    NormalisationWarning,
    fill,
    how_to_pass,
    warn,
    weights_for,
    with_classes_of,
)
from trajkern.models.weights import fingerprint

Build = Callable[..., nn.Module]

TIMM_PREPROCESSING = ("mean", "std", "crop_pct", "crop_mode", "interpolation")
# The options of timm's training script that change a network and leave no mark on its weights, with their arguments.
_UNMARKED_OPTIONS = {"gp": "global_pool", "bn_eps": "bn_eps"}
_HEAD_NAMES = ("head", "fc", "classif", "proj", "linear")


def from_timm(name: str, weights: Weights, arguments: dict[str, Any]) -> tuple[nn.Module, Preprocess, dict[str, Any]]:
    """Returns the model, its preprocessing, and the arguments."""
    build = _builder(name, arguments)
    model = build()
    weights = weights_for(model, weights)
    if marked := {key: value for key, value in _input_of(model, weights).items() if key not in arguments}:
        build = partial(build, **marked)
        model = build()
    model = with_classes_of(weights, model, build)
    try:
        fill(model, weights)
    except MisfitError:
        if (converted := _converted(build, weights, getattr(model, "num_classes", 0))) is None:
            raise
        model = converted
    config = data_config(model, marked | arguments)
    if config["input_size"][0] == 1 and not {"mean", "std"} <= arguments.keys():
        warn(
            f"{weights.path} takes grey images, and cannot tell how they were normalised. Mean {config['mean'][0]:.3f} "
            f"and std {config['std'][0]:.3f} were taken. To choose, {how_to_pass('mean', '0.5')}, and std likewise",
            NormalisationWarning,
        )
    _compare_with_training(weights, model, config, arguments)
    return model, preprocess_for(config), arguments


def from_jax(name: str, path: Path, arguments: dict[str, Any]) -> tuple[nn.Module, Preprocess, dict[str, Any]]:
    """Loads an .npz of the original JAX release of a ViT or a BiT, as timm does."""
    try:
        with np.load(path, allow_pickle=False) as arrays:
            biases = [arrays[key] for key in arrays if key.endswith(("head/bias", "head/conv2d/bias"))]
        model: Any = _builder(name, arguments)(num_classes=biases[0].size if biases else 0)
        for parameter in model.parameters():
            nn.init.constant_(parameter, math.nan)  # timm passes over some tensors that the file lacks
        model.load_pretrained(str(path))
    except (AttributeError, LookupError, RuntimeError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise ValueError(f"{path} is damaged, or is not a JAX checkpoint of {name}: {error}") from error
    if unset := [key for key, parameter in model.named_parameters() if parameter.isnan().any()]:
        raise MisfitError(f"the weights in {path} do not fit the architecture: they lack {unset[0]!r}")
    return model, preprocess_for(data_config(model, arguments)), arguments


def data_config(model: nn.Module, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Returns timm's settings of the model's preprocessing, for the channels and size that it was built with."""
    config = import_optional("timm").data.resolve_model_data_config(model)
    channels, *size = config["input_size"]
    channels = arguments.get("in_chans", getattr(model, "in_chans", channels))
    size = arguments.get("img_size", size)
    config |= {key: arguments[key] for key in TIMM_PREPROCESSING if key in arguments}
    for key in ("mean", "std"):
        values = np.atleast_1d(config[key]).tolist()
        # timm's loader averages them too.
        config[key] = tuple(values) if len(values) == channels else channels * (fmean(values),)
    return config | {"input_size": (channels, *(2 * [size] if isinstance(size, int) else size))}


def preprocess_for(config: dict[str, Any]) -> Preprocess:
    channels = config["input_size"][0]
    if channels not in (1, 3):
        return partial(_refuse_image, channels)
    transform = import_optional("timm").data.create_transform(**config)
    return in_grey(transform) if channels == 1 else transform


def _refuse_image(channels: int, image: Image) -> Tensor:
    raise ValueError(f"the model takes {channels} channels, which no image file gives: pass it tensors from Python")


def _builder(name: str, arguments: Mapping[str, Any]) -> Build:
    timm = import_optional("timm")
    options = {key: value for key, value in arguments.items() if key not in TIMM_PREPROCESSING}
    if not getattr(timm.models.get_pretrained_cfg(name), "fixed_input_size", False):
        options.pop("img_size", None)  # the others take any size, and most do not know the argument
    return partial(timm.create_model, name, **options)


def _input_of(model: Any, weights: Weights) -> dict[str, int]:
    """Returns the `in_chans` and `img_size` that the weights show, where they are not the model's."""
    expected, found = model.state_dict(), {}

    def widths(name: str) -> tuple[int, int]:
        """Returns the length of a tensor's second axis in the file and in the model, or zeros."""
        comparable = name in expected and getattr(weights.tensors.get(name), "ndim", 0) == expected[name].ndim > 1
        return (weights.tensors[name].shape[1], expected[name].shape[1]) if comparable else (0, 0)

    stem = model.pretrained_cfg.get("first_conv") or ""
    saved, built = widths(f"{stem if isinstance(stem, str) else stem[0]}.weight")
    if saved != built and 3 * saved % built == 0:
        found["in_chans"] = 3 * saved // built

    saved, built = widths("pos_embed")
    patches: Any = getattr(model, "patch_embed", None)
    if saved != built and expected["pos_embed"].ndim == 3 and getattr(patches, "grid_size", None):
        count = saved - built + math.prod(patches.grid_size)
        if count > 0 and (side := math.isqrt(count)) ** 2 == count:
            found["img_size"] = side * (patches.img_size[0] // patches.grid_size[0])
    return found


def _converted(build: Build, weights: Weights, classes: int) -> nn.Module | None:
    """Loads weights of another layout, such as their authors' own, through the architecture's filter in timm."""

    def load(count: int) -> nn.Module:
        # Equal numbers of classes keep timm from replacing the head with a random one.
        source = {"state_dict": dict(weights.tensors), "num_classes": count, "label_offset": 0}
        model: Any = build(pretrained=True, pretrained_cfg_overlay=source, num_classes=count)
        del model.pretrained_cfg["state_dict"]
        return model

    tensors = {name: tensor for name, tensor in weights.tensors.items() if isinstance(tensor, Tensor) and tensor.ndim}
    if not tensors:  # timm would download the published weights
        return None
    # The head's name is not known before the filter has run. It lies near the top of the module tree.
    heads = [name for name in reversed(tensors) if any(word in name.lower() for word in _HEAD_NAMES)]
    heads = sorted(heads, key=lambda name: name.count("."))[:2]
    sizes = [size for name in [*heads, next(reversed(tensors))] for size in tensors[name].shape[:2]]
    for count in dict.fromkeys([classes, *sizes, 0] if classes else [*sizes, 0]):
        with suppress(RuntimeError, LookupError, AssertionError, ValueError, AttributeError, TypeError):
            model = load(count)
            # timm loads a few architectures without a check, and leaves what is missing at random.
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.seed()
                if fingerprint(load(count)) != fingerprint(model):
                    continue
            break
    else:
        return None
    state = model.state_dict()
    if resized := [name for name, tensor in tensors.items() if state.get(name, tensor).numel() != tensor.numel()]:
        warn(
            f"timm resized {resized[0]!r} of {weights.path} to fit the architecture, so this is not the network that "
            f"was saved. Check the architecture's name, or for another image size, {how_to_pass('img_size', 'N')}"
        )
    return model


def _compare_with_training(weights: Weights, model: Any, config: dict[str, Any], arguments: dict[str, Any]) -> None:
    """Warns of the options that timm's training script saved, where they mean another network or preprocessing."""
    options = weights.training_options
    if "gp" not in options:  # another script's options mean other things
        return
    trained = {argument: options.get(option) for option, argument in _UNMARKED_OPTIONS.items()}
    trained |= options["model_kwargs"] if isinstance(options.get("model_kwargs"), dict) else {}
    trained |= {key: options.get(key) for key in (*TIMM_PREPROCESSING, "img_size")}
    if isinstance(size := options.get("input_size"), list | tuple):
        trained["img_size"] = size[1:]
    pooling = getattr(getattr(model, "head", None), "global_pool", getattr(model, "global_pool", None))
    used = config | {
        "img_size": config["input_size"][1:],
        "in_chans": config["input_size"][0],
        "global_pool": getattr(pooling, "pool_type", pooling),
    }
    unused = {
        key: value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), default=str)
        for key, value in trained.items()
        if value not in (None, "") and key not in arguments and not _is_same(value, used.get(key))
    }
    if unused:
        flags = " ".join(f"--model-argument {key}={value}" for key, value in unused.items())
        warn(
            f"{weights.path} was trained with options that are not its architecture's, and were not applied. "
            f"To apply them, pass {flags}; in Python or a study, set them in arguments"
        )


def _is_same(first: Any, second: Any) -> bool:
    """Compares two settings, of which a single number stands for the same on every axis or channel."""
    first, second = (list(each) if isinstance(each, list | tuple) else [each] for each in (first, second))
    return first * len(second) == second * len(first)
