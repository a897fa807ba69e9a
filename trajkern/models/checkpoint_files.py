"""Reads the state dicts in a file of weights, without running anything from the file."""

import argparse
import pickle  # noqa: TID251 (only for its error)
import re
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

# Where timm's and torchvision's training scripts, and torch's tutorial, put the weights. Both orders are timm's.
_EMA_KEYS = ("state_dict_ema", "model_ema")
_RAW_KEYS = ("state_dict", "model", "model_state_dict", "net", "model_state")
_WRAPPER_PREFIX = re.compile(r"^((module|_orig_mod)(\.|$))+")  # from data parallelism and torch.compile
# What training scripts keep beside the weights. None of it is needed, so none of it is built.
_PASSED_OVER = (
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
    *("numpy.dtype", "numpy.ndarray", "torch.torch_version.TorchVersion"),
    *(f"{module}.{name}" for module in ("pathlib", "pathlib._local") for name in ("Path", "PosixPath", "WindowsPath")),
    *(f"datetime.{name}" for name in ("date", "datetime", "timedelta", "timezone")),
)


class _Placeholder:
    """Takes the place of an object in a checkpoint, and drops what the file says of it."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


@dataclass(frozen=True)
class Weights:
    """Holds one state dict of a file.

    Attributes:
        path: The file.
        key: The entry of the checkpoint that holds the state dict, or "" if the file is the state dict.
        tensors: The tensors by name.
        versions: The version of each module that was saved, by which some modules read older layouts.
        training_options: The command-line options that a training script saved beside the weights.
    """

    path: Path
    key: str
    tensors: dict[str, Any]
    versions: dict[str, Any]
    training_options: dict[str, Any]

    @property
    def is_ema(self) -> bool:
        return self.key in _EMA_KEYS

    def renamed(self, rename: Callable[[str], str]) -> "Weights":
        tensors = {rename(name): tensor for name, tensor in self.tensors.items()}
        # A wrapper comes before the module inside it, so the inner version stays.
        versions = {rename(name): version for name, version in self.versions.items()}
        return Weights(self.path, self.key, tensors, versions, self.training_options)

    def inside(self, prefix: str) -> "Weights":
        """Returns the weights of the submodule whose names start with `prefix`."""
        tensors = {name.removeprefix(prefix): each for name, each in self.tensors.items() if name.startswith(prefix)}
        versions = {name[len(prefix) :]: each for name, each in self.versions.items() if f"{name}.".startswith(prefix)}
        return Weights(self.path, self.key, tensors, versions, self.training_options).renamed(_unwrapped)

    def state_dict(self) -> OrderedDict[str, Any]:
        """Returns a new state dict, with the `_metadata` that `load_state_dict` reads."""
        state = OrderedDict(self.tensors)
        vars(state)["_metadata"] = {name: {"version": version} for name, version in self.versions.items()}
        return state


def read_weights(path: Path) -> list[Weights]:
    """Returns the file's moving average of the weights (EMA) and its raw weights, or the one of them that it has."""
    content = _read(path)
    entries: dict[str, Any] = {}
    if isinstance(content, Mapping):
        for keys in (_EMA_KEYS, _RAW_KEYS):
            entries |= next(({key: content[key]} for key in keys if _has_tensors(content.get(key))), {})
    if not entries and not _has_tensors(content):
        raise ValueError(f"{path} is not a state dict; save model.state_dict() alone")
    options = content.get("args")
    options = vars(options) if isinstance(options, argparse.Namespace) else {}
    return [_weights(path, key, state, options) for key, state in (entries or {"": content}).items()]


def _has_tensors(entry: object) -> bool:
    return isinstance(entry, Mapping) and any(isinstance(value, Tensor) for value in entry.values())


def _weights(path: Path, key: str, state: Mapping[Any, Any], options: dict[str, Any]) -> Weights:
    tensors = {
        name: value
        for name, value in state.items()
        # torch's AveragedModel counts its updates in `n_averaged`.
        if isinstance(name, str) and name != "n_averaged" and (isinstance(value, Tensor) or "_extra_state" in name)
    }
    metadata = getattr(state, "_metadata", None)
    modules = metadata.items() if isinstance(metadata, Mapping) else ()
    versions = {str(name): each["version"] for name, each in modules if isinstance(each, dict) and "version" in each}
    return Weights(path, key, tensors, versions, options).renamed(_unwrapped)


def _unwrapped(name: str) -> str:
    return _WRAPPER_PREFIX.sub("", name)


def _read(path: Path) -> Any:
    allowed: list[Any] = [argparse.Namespace, *((_Placeholder, name) for name in _PASSED_OVER)]
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        with torch.serialization.safe_globals(allowed):
            return torch.load(path, map_location="cpu", weights_only=True)
    except (safetensors.SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError, LookupError) as error:
        found = re.search(r"GLOBAL (\S+)", str(error))
        problem = f"holds a {found[1]}" if found else "is damaged or holds more than weights"
        raise ValueError(f"{path} {problem}; a pickled model can run code, so save model.state_dict()") from error
