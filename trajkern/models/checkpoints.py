"""Load a file of weights into an architecture, without running anything from the file."""

import argparse
import pickle
import re
from collections.abc import Callable, Mapping
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

# Where timm's and torchvision's training scripts, and torch's tutorial, put the weights in a checkpoint.
_CHECKPOINT_KEYS = ("state_dict", "model", "model_state_dict")
_WRAPPER_PREFIX = re.compile(r"^(module\.|_orig_mod\.)+")  # from data parallelism and torch.compile


def load_checkpoint(path: Path, build: Callable[..., nn.Module]) -> nn.Module:
    """Return `build(num_classes=...)` holding the weights in `path`, with as many classes as they have."""
    weights = _read_state_dict(path)
    model = build()
    matrices = [(name, tensor) for name, tensor in model.state_dict().items() if tensor.ndim == 2]
    for name, head in matrices[-1:]:
        classes = len(weights[name]) if name in weights else 0
        if classes != len(head):
            model = build(num_classes=classes)

    expected = {name: tensor.shape for name, tensor in model.state_dict().items()}
    found = {name: tensor.shape for name, tensor in weights.items()}
    # Old checkpoints lack this counter, and torch fills it in.
    differing = sorted(
        name
        for name in expected.keys() | found.keys()
        if expected.get(name) != found.get(name) and not name.endswith("num_batches_tracked")
    )
    if differing:
        raise ValueError(
            f"the weights in {path} do not fit the architecture: {len(differing)} tensors are missing, "
            f"extra or of another shape, starting with {differing[0]!r}"
        )
    model.load_state_dict(weights)
    return model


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
    return {_WRAPPER_PREFIX.sub("", name): tensor for name, tensor in loaded.items()}
