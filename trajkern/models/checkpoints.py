"""Loads a file of weights into an architecture, without running anything from the file."""

import argparse
import pickle  # noqa: TID251 (only for its error)
import re
from collections.abc import Callable, Mapping
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

# Where timm's and torchvision's training scripts, and torch's tutorial, put the weights in a checkpoint.
_CHECKPOINT_KEYS = ("state_dict", "model", "model_state_dict", "net")
_WRAPPER_PREFIX = re.compile(r"^(module\.|_orig_mod\.)+")  # from data parallelism and torch.compile
_OUTER_PREFIXES = ("model.", "net.", "network.")  # what Lightning modules and the like call the model inside them
_UNUSUAL_CLASS_COUNT = 1009  # a prime, so no other layer's width


def load_checkpoint(path: Path, build: Callable[..., nn.Module]) -> nn.Module:
    """Returns `build(num_classes=...)` holding the weights in `path`, with as many classes as they have."""
    model = build()
    weights = _read_weights_for(model, path)
    if _differing(model.state_dict(), weights):
        # The head is whatever changes with the number of classes; by default, a backbone such as DINOv2 has none.
        resized = build(num_classes=_UNUSUAL_CLASS_COUNT).state_dict()
        head = [name for name, tensor in resized.items() if tensor.shape[:1] == (_UNUSUAL_CLASS_COUNT,)]
        model = build(num_classes=next((len(weights[name]) for name in head if name in weights), 0))
    return _filled(model, weights, path)


def load_weights(path: Path, model: nn.Module) -> nn.Module:
    """Loads the weights in `path` into `model`, and returns it."""
    return _filled(model, _read_weights_for(model, path), path)


def _read_weights_for(model: nn.Module, path: Path) -> dict[str, Tensor]:
    weights = {_WRAPPER_PREFIX.sub("", name): tensor for name, tensor in _read_state_dict(path).items()}
    if weights.keys() & model.state_dict().keys():
        return weights
    # What lies outside the prefix, such as a loss's weights or an attacker's copy, is not the model's.
    outer = next((prefix for prefix in _OUTER_PREFIXES if any(name.startswith(prefix) for name in weights)), "")
    inner = {name.removeprefix(outer): tensor for name, tensor in weights.items() if name.startswith(outer)}
    return {_WRAPPER_PREFIX.sub("", name): tensor for name, tensor in inner.items()}


def _filled(model: nn.Module, weights: dict[str, Tensor], path: Path) -> nn.Module:
    if differing := _differing(model.state_dict(), weights):
        raise ValueError(
            f"the weights in {path} do not fit the architecture: {len(differing)} tensors are missing, "
            f"extra or of another shape, starting with {differing[0]!r}"
        )
    model.load_state_dict(weights)
    return model


def _differing(expected: Mapping[str, Tensor], found: Mapping[str, Tensor]) -> list[str]:
    """Returns the names of the tensors that are missing, extra or of another shape."""
    unmatched = {(name, tensor.shape) for name, tensor in expected.items()}
    unmatched ^= {(name, tensor.shape) for name, tensor in found.items()}
    # Old checkpoints lack this counter, and torch fills it in.
    return sorted({name for name, _ in unmatched if not name.endswith("num_batches_tracked")})


def _read_state_dict(path: Path) -> dict[str, Tensor]:
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        with torch.serialization.safe_globals([argparse.Namespace]):  # training scripts keep their options in one
            loaded = torch.load(path, map_location="cpu", weights_only=True)
    except (safetensors.SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError, LookupError) as error:
        raise ValueError(
            f"{path} is damaged or holds more than weights; a pickled model can run code, so save model.state_dict()"
        ) from error
    if isinstance(loaded, Mapping):
        loaded = next((loaded[key] for key in _CHECKPOINT_KEYS if key in loaded), loaded)
    if not isinstance(loaded, Mapping) or not all(isinstance(value, Tensor) for value in loaded.values()):
        raise ValueError(f"{path} is not a state dict; save model.state_dict() alone")
    return dict(loaded)
