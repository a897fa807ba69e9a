"""Saves and loads scorer files that name their model, so that one path is enough to use them."""

from pathlib import Path

import torch

from trajkern.core.errors import ModelMismatchError
from trajkern.io import storage
from trajkern.models import LoadedModel, load_model
from trajkern.scorer import Scorer


def save_scorer(scorer: Scorer, loaded: LoadedModel, path: Path) -> None:
    scorer.save(path, {"model": loaded.source, "architecture": loaded.architecture or ""})


def open_scorer(
    path: Path, device: torch.device, source: str | None = None, architecture: str | None = None, verify: bool = False
) -> tuple[Scorer, LoadedModel]:
    """Loads a scorer with the model that it names, or with `source` in its place."""
    metadata = storage.read_metadata(path)
    source = source or metadata.get("model")
    if not source:
        raise ValueError(f"{path} was not saved by `trajkern fit`, so it does not name its model: pass --model")
    if architecture is None and Path(source).expanduser().is_file():
        architecture = metadata.get("architecture") or None
    try:
        loaded = load_model(source, architecture)
    except FileNotFoundError as error:
        raise FileNotFoundError(f"{error}; say where the model is now with --model") from error
    try:
        return Scorer.load(path, loaded.model.to(device), verify=verify), loaded
    except ModelMismatchError as error:
        raise ModelMismatchError(
            f"{path} was fitted on other weights than {source} has: pass the right ones with --model, or fit again"
        ) from error
