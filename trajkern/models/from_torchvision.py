"""Builds the torchvision classifier that a state dict was saved from, with its preprocessing."""

import math
import re
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from trajkern.core.optional import import_optional
from trajkern.data.preprocessing import Preprocess
from trajkern.models.checkpoint_files import Weights
from trajkern.models.checkpoints import fill, how_to_pass, warn, weights_for, with_classes_of

TORCHVISION_PREPROCESSING = ("mean", "std", "resize_size", "crop_size")
# The last layer of each auxiliary head. Just these architectures have `transform_input` too.
_AUXILIARY_HEADS = {"googlenet": ("aux1.fc2", "aux2.fc2"), "inception_v3": ("AuxLogits.fc",)}
_OLD_DENSE_LAYER = re.compile(r"(denselayer\d+\.(?:norm|relu|conv))\.([12]\.)")
_OLD_MNASNET_STEM = 32


def has_transform_input(name: str) -> bool:
    """Tells whether a name, as `load_model` takes it, is of an architecture with the option `transform_input`."""
    architecture = name.partition(".")[0]
    return architecture == "googlenet" or architecture in {f"torchvision/{each}" for each in _AUXILIARY_HEADS}


def from_torchvision(
    architecture: str, release: Any, is_named: bool, weights: Weights, arguments: dict[str, Any]
) -> tuple[nn.Module, Preprocess, dict[str, Any]]:
    """Returns the model, its preprocessing, and the arguments with whatever had to be guessed.

    `release` is the published weights whose preprocessing to take, and `is_named` whether the user named them.
    """
    options = {name: value for name, value in arguments.items() if name not in TORCHVISION_PREPROCESSING}
    if architecture in _AUXILIARY_HEADS:
        options = {"init_weights": False} | options  # slow, and its default warns
    build = partial(import_optional("torchvision").models.get_model, architecture, **options)
    model = build()
    weights = _in_current_layout(model, weights_for(model, weights))
    if (size := _image_size(model, weights)) and size != model.image_size:
        build = partial(build, image_size=size)
        model = build()
    model = with_classes_of(weights, model, build)

    if architecture in _AUXILIARY_HEADS:
        is_fine_tuned = _match_auxiliary_heads(model, _AUXILIARY_HEADS[architecture], weights) or is_named
    fill(model, weights)
    if architecture in _AUXILIARY_HEADS and "transform_input" not in arguments:
        vars(model)["transform_input"] = is_fine_tuned
        arguments = arguments | {"transform_input": is_fine_tuned}
        warn(
            f"{weights.path} cannot tell whether its {architecture} has transform_input, which is on in a model "
            "fine-tuned from torchvision's weights and off in one trained from scratch. It was taken to be "
            f"{'on' if is_fine_tuned else 'off'}. To choose, {how_to_pass('transform_input', 'true (or false)')}"
        )
    size = size or min(options.get("input_size", [0]))
    return model, _preprocess(release, is_named, size, arguments), arguments


def _in_current_layout(model: nn.Module, weights: Weights) -> Weights:
    models = import_optional("torchvision").models
    if isinstance(model, models.DenseNet):
        return weights.renamed(partial(_OLD_DENSE_LAYER.sub, r"\1\2"))
    if isinstance(model, models.MNASNet):
        # It insists on a version, which a safetensors file lacks. Only the first had one stem for every width.
        stem = len(weights.tensors.get("layers.0.weight", ()))
        is_old = stem == _OLD_MNASNET_STEM != model.layers[0].out_channels
        return replace(weights, versions=weights.versions | {"": 1 if is_old else 2})
    return weights


def _image_size(model: nn.Module, weights: Weights) -> int | None:
    """Returns the size of image that a vision transformer's position embedding was made for."""
    embedding, patch = weights.tensors.get("encoder.pos_embedding"), getattr(model, "patch_size", None)
    if embedding is None or patch is None or embedding.ndim != 3 or embedding.shape[1] < 2:
        return None
    return math.isqrt(embedding.shape[1] - 1) * patch


def _match_auxiliary_heads(model: nn.Module, layers: tuple[str, ...], weights: Weights) -> bool:
    """Removes or resizes the auxiliary heads as in the file. Returns whether any differs from a new model's."""
    changed = False
    for layer in layers:
        head, _, name = layer.partition(".")
        saved = weights.tensors.get(f"{layer}.weight")
        if getattr(model, head) is None:
            continue
        if saved is None:
            setattr(model, head, None)
            vars(model)["aux_logits"], changed = False, True
        elif len(saved) != (built := getattr(getattr(model, head), name)).out_features:
            setattr(getattr(model, head), name, nn.Linear(built.in_features, len(saved)))
            changed = True
    return changed


def _preprocess(release: Any, is_named: bool, size: int, arguments: dict[str, Any]) -> Preprocess:
    """Returns the release's preprocessing, for images of `size` if the model takes only those."""
    settings: dict[str, Any] = {}
    if size and release.transforms().crop_size != [size]:
        fitting = [each for each in type(release) if each.transforms().crop_size == [size]]
        if fitting and not is_named:
            release = fitting[0]
        else:
            usual = release.transforms()
            settings = {"crop_size": size, "resize_size": round(size * usual.resize_size[0] / usual.crop_size[0])}
    settings |= {key: arguments[key] for key in TORCHVISION_PREPROCESSING if key in arguments}
    # It takes a list for each moment, where timm also takes one number.
    settings |= {key: 3 * [settings[key]] for key in ("mean", "std") if isinstance(settings.get(key), int | float)}
    return release.transforms(**settings)
