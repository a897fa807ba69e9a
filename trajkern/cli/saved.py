"""Saves and loads scorer files that name their model, so that one path is enough to use them."""

import argparse
import json
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from trajkern.cli.images import choose_memory_format
from trajkern.cli.options import model_choices
from trajkern.core.errors import ModelMismatchError
from trajkern.data import uncropped
from trajkern.data.preprocessing import describe_preprocessing
from trajkern.io import storage
from trajkern.models import LoadedModel, load_model
from trajkern.models.checkpoint_files import read_weights
from trajkern.models.checkpoints import NormalisationWarning, warn
from trajkern.models.from_torchvision import has_transform_input
from trajkern.models.patches import PatchLayout
from trajkern.pipeline.promise import Promise
from trajkern.scorer import Scorer


def save_scorer(scorer: Scorer, loaded: LoadedModel, path: Path) -> None:
    metadata = {"model": loaded.source, "architecture": loaded.architecture or ""}
    if loaded.architecture:
        metadata |= {"ema": json.dumps(loaded.ema), "model_arguments": json.dumps(loaded.arguments)}
    preprocess = None
    with suppress(ValueError):  # what has no description is loaded with the model again
        preprocess = describe_preprocessing(loaded.preprocess)
    scorer.save(path, metadata, preprocess=preprocess)


def promise_of(scorer: Scorer) -> str:
    """Returns a phrase such as "a false-alarm rate of 5% with 90% confidence"."""
    return Promise(scorer.confidence, scorer.per_class).describe(scorer.false_alarm_rate)


def open_for_vectors(options: argparse.Namespace) -> Scorer:
    """Loads FILE, which must have been fitted without a model."""
    try:
        return Scorer.load(options.scorer, verify=options.verify).to(options.device)
    except ModelMismatchError as error:
        raise ModelMismatchError(
            f"{options.scorer} was fitted with a model, so it takes images, and {options.data} is read as vectors"
        ) from error


def open_for_images(options: argparse.Namespace) -> tuple[Scorer, LoadedModel]:
    """Loads FILE with its model, as the options of `add_saved_model_options` say."""
    scorer, loaded = open_scorer(
        options.scorer, options.device, options.model, options.architecture, options.verify, **model_choices(options)
    )
    asked, fitted = getattr(options, "precision", None), scorer.precision or "float32"
    if asked not in (None, fitted):
        raise ValueError(
            f"{options.scorer} was fitted in {fitted}, and its false-alarm rate would not hold in {asked}: "
            f"leave out --precision, or fit again with --precision {asked}"
        )
    choose_memory_format(loaded, scorer.precision)
    return scorer, loaded


def open_scorer(
    path: Path,
    device: torch.device,
    source: str | None = None,
    architecture: str | None = None,
    verify: bool = False,
    *,
    ema: bool | None = None,
    arguments: Mapping[str, Any] | None = None,
) -> tuple[Scorer, LoadedModel]:
    """Loads a scorer with the model that it names, or with `source` in its place."""
    metadata = storage.read_metadata(path)
    source = source or metadata.get("model")
    if "model" not in metadata and _is_for_vectors(path):
        raise ModelMismatchError(f"{path} was fitted on vectors, so it takes an .npy, .npz or Parquet file, not images")
    if not source:
        raise ValueError(f"{path} was not saved by `trajkern fit`, so it does not name its model: pass --model")
    if architecture is None and Path(source).expanduser().is_file():
        architecture = metadata.get("architecture") or None
    recorded = _recorded_arguments(metadata) if architecture else {}
    if changed := [key for key, value in (arguments or {}).items() if recorded.get(key, value) != value]:
        warn(f"{path} was fitted with {changed[0]}={recorded[changed[0]]}, so its false-alarm rate no longer holds")

    def opened(ema: bool | None) -> tuple[Scorer, LoadedModel]:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", NormalisationWarning)  # the file has its own, or the guess is named below
            loaded = load_model(source, architecture, ema=ema, arguments=recorded | dict(arguments or {}))
        return Scorer.load(path, loaded.model.to(device), verify=verify), loaded

    try:
        *others, last = [ema] if ema is not None or not architecture else _ema_choices(Path(source), metadata)
        for choice in others:
            with suppress(ValueError):
                scorer, loaded = opened(choice)
                break
        else:
            scorer, loaded = opened(last)
    except FileNotFoundError as error:
        raise FileNotFoundError(f"{error}; say where the model is now with --model") from error
    except ModelMismatchError as error:
        raise ModelMismatchError(
            f"{path} was fitted on other weights than {source} has: pass the right ones with --model, or fit again"
        ) from error

    if scorer.preprocess is not None:
        return scorer, replace(loaded, preprocess=scorer.preprocess)
    if scorer.detector.makes_heat_maps:
        (widths,) = scorer.detector.layout.values()
        loaded = replace(loaded, preprocess=uncropped(loaded.preprocess, PatchLayout.of(widths).image))
    if scorer.image_scale is not None:
        loaded = replace(loaded, preprocess=scorer.image_scale.applied_to(loaded.preprocess))
    if metadata.get("architecture") != (architecture or ""):  # else `fit` used this very preprocessing
        warn(
            f"{path} does not say how its images were preprocessed, so the preprocessing of {architecture or source} "
            "is a guess, and the scores are wrong if the fit had another. In Python, save the scorer with "
            "scorer.save(path, preprocess=transform)"
        )
    return scorer, loaded


def _is_for_vectors(path: Path) -> bool:
    with storage.read(path) as (description, _):
        return bool(description.get("vectors"))


def _recorded_arguments(metadata: Mapping[str, str]) -> dict[str, Any]:
    """Returns the arguments that `fit` built the model with."""
    if "model_arguments" in metadata:
        return dict(json.loads(metadata["model_arguments"]))
    # Earlier releases recorded none, and always left this one off.
    return {"transform_input": False} if has_transform_input(metadata.get("architecture", "")) else {}


def _ema_choices(checkpoint: Path, metadata: Mapping[str, str]) -> Sequence[bool | None]:
    """Returns the values of `ema` to try. The scorer's fingerprint of the weights tells which is right."""
    checkpoint = checkpoint.expanduser()
    if not checkpoint.is_file() or checkpoint.suffix.lower() in (".npz", ".safetensors"):
        return [None]
    return sorted((each.is_ema for each in read_weights(checkpoint)), reverse=metadata.get("ema") == "true")
