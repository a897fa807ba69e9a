"""Loads and checks the models of a study, and makes the key under which each one's activations are cached."""

import re
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from trajkern.core.activations import Activations
from trajkern.core.errors import CheckpointWarning, describe
from trajkern.data.float_steps import luma
from trajkern.data.preprocessing import Preprocess, sample_images
from trajkern.data.whole_images import keeps_whole_image, uncropped
from trajkern.io.atomic import replacing
from trajkern.models import Recorder, fingerprint, load_model
from trajkern.models.checkpoints import NormalisationWarning, load_weights
from trajkern.models.legacy import RULES
from trajkern.models.loading import PREPROCESSING_ARGUMENTS, is_published
from trajkern.study.config.code_keys import model_code_key
from trajkern.study.config.digests import digest
from trajkern.study.config.spec import ModelSpec, PreprocessSpec, Study
from trajkern.study.config.user_code import named_code, noting_imports

_SAME_OUTPUTS = 2e-5
_CACHE_VERSION = 2
"""Raise this number when the files of the cache get another format."""


@dataclass(frozen=True, eq=False)
class StudyModel:
    """Describes one checked model. It keeps only a way to load the weights, as a study may have dozens of models."""

    spec: ModelSpec
    load: Callable[[], tuple[nn.Module, Preprocess]]
    key: str
    """This is a hash of everything that decides the model's activations."""
    layers: list[str]
    std: tuple[float, ...] | None
    """These are the numbers that its preprocessing divides each channel by."""
    sample: Activations
    """These are its activations for one image, from which a dry run sizes the cache."""
    lacks_weights: bool = False
    """This says that no pair (W, b) gives its logits."""
    description: str = ""
    """This is the part of `key` that leaves out all code: the weights, the module tree, the layers and so on."""

    @property
    def name(self) -> str:
        return self.spec.title


def would_download(spec: ModelSpec, folder: Path) -> bool:
    """Returns whether the model's source is a valid name of published weights."""
    return spec.source is not None and is_published(_located(spec.source, folder))


def check_model(spec: ModelSpec, study: Study, folder: Path, outputs_folder: Path, *, dry: bool) -> StudyModel:
    """Loads a model and runs it on one image. The cache keeps each model's output for it in `outputs_folder`."""
    factory = _factory(spec.factory, folder) if spec.factory else None
    load = partial(_load, spec, factory, study, folder)
    model, preprocess = load()
    images = sample_images()
    inputs = [preprocess(image) for image in images]
    if not all(isinstance(each, Tensor) and each.ndim == 3 for each in inputs):
        raise TypeError("its preprocessing must turn a PIL image into a (channels, height, width) tensor")
    if not all(torch.equal(first, preprocess(image)) for first, image in zip(inputs, images, strict=True)):
        raise ValueError("its preprocessing is random: use the one for evaluation")
    recorder, weights = Recorder(model, spec.layers), fingerprint(model)
    sample = recorder(inputs[0][None]).to("cpu")
    # Preprocessing is told by what it does, since a function has no description to trust.
    behaviour = [each.double().mul(1000).round().long().numpy() for each in inputs]
    structure = re.sub(r"0x[0-9a-f]+", "", repr((model, spec.arguments)))
    described = digest(_CACHE_VERSION, weights, structure, behaviour, recorder.layers, study.precision)
    with noting_imports():
        code = model_code_key(factory, preprocess, *{type(module) for module in model.modules()})
    key = digest(described, code, RULES, _variant_key(sample, outputs_folder / described, dry))
    reload, layers = partial(_reload, load, weights), recorder.layers or []
    return StudyModel(spec, reload, key, layers, _std(preprocess), sample, recorder.head is None, described)


def _variant_key(sample: Activations, folder: Path, dry: bool) -> str:
    """Returns a key that tells apart models that differ only in their outputs, as after an upgrade of a library.

    Outputs vary a little with the hardware, so they are compared with the saved ones instead of being hashed afresh.
    """
    parts = [part for part in (sample.features, sample.logits, *(sample.states or ())) if part is not None]
    outputs, ends = torch.cat(parts, 1)[0].nan_to_num().numpy(), np.cumsum([part.shape[1] for part in parts[:-1]])
    for path in sorted(folder.glob("*.npy")):
        if (saved := np.load(path)).shape == outputs.shape:
            pairs = zip(np.split(saved, ends), np.split(outputs, ends), strict=True)
            if all(np.linalg.norm(old - new) <= _SAME_OUTPUTS * np.linalg.norm(new) for old, new in pairs):
                return path.stem
    if not dry:
        folder.mkdir(parents=True, exist_ok=True)
        with replacing(folder / f"{digest(outputs)}.npy") as draft:
            np.save(draft, outputs)
    return digest(outputs)


def _reload(load: Callable[[], tuple[nn.Module, Preprocess]], weights: str) -> tuple[nn.Module, Preprocess]:
    """Loads a model again, perhaps days after it was checked, and raises if its weights have changed."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", CheckpointWarning)  # given when the model was checked
            model, preprocess = load()
    except OSError as error:
        raise ValueError(f"it could not be loaded again: {describe(error)}") from error
    if fingerprint(model) != weights:
        raise ValueError("its weights have changed since the study began")
    return model, preprocess


def _load(
    spec: ModelSpec, factory: Callable[..., Any] | None, study: Study, folder: Path
) -> tuple[nn.Module, Preprocess]:
    model, preprocess = _load_as_given(spec, factory, study, folder)
    return model, uncropped(preprocess) if study.keeps_whole_images and not keeps_whole_image(
        preprocess
    ) else preprocess


def _load_as_given(
    spec: ModelSpec, factory: Callable[..., Any] | None, study: Study, folder: Path
) -> tuple[nn.Module, Preprocess]:
    # A file of weights does not say what it was trained with, so the study's preprocessing beats its architecture's.
    takes_studys = spec.architecture and not spec.arguments.keys() & PREPROCESSING_ARGUMENTS
    given = spec.preprocess or (study.preprocess if takes_studys else None)
    if factory is not None:
        with torch.random.fork_rng(devices=[]), noting_imports():
            torch.default_generator.manual_seed(0)  # so that weights left at random are the same on every load
            made = factory(**spec.arguments)
        model, own = made if isinstance(made, tuple) and len(made) == 2 else (made, None)
        if not isinstance(model, nn.Module):
            raise TypeError(f"its factory must return a module, or one and its preprocessing, not {made!r}")
        model = load_weights(spec.weights, model, spec.ema) if spec.weights else model
    else:
        source = str(spec.weights or _located(spec.source or "", folder))
        with warnings.catch_warnings():
            if given:
                warnings.simplefilter("ignore", NormalisationWarning)
            loaded = load_model(source, spec.architecture, ema=spec.ema, arguments=spec.arguments)
        model, own = loaded.model, loaded.preprocess
    chosen = given or own or study.preprocess
    if chosen is None:
        raise ValueError("it has no preprocessing: give it preprocess = { resize = ..., mean = ..., std = ... }")
    if not isinstance(chosen, PreprocessSpec):
        return model, chosen
    is_grey = factory is None and len(loaded.preprocess(Image.new("RGB", (256, 256)))) == 1
    return model, _Preprocess(chosen, is_grey)


def _located(source: str, folder: Path) -> str:
    """Returns the absolute path of `source` if it exists in `folder`, and otherwise `source` as it is."""
    return str((folder / source).absolute()) if (folder / source).exists() else source


def _factory(given: str | Callable[..., Any], folder: Path) -> Callable[..., Any]:
    if not isinstance(given, str):
        return given
    with named_code(given, folder) as factory:
        return factory


@dataclass(frozen=True)
class _Preprocess:
    """Resizes the shorter side, crops the centre, scales to [0, 1] and normalises, as OpenOOD does."""

    spec: PreprocessSpec
    is_grey: bool
    """It then gives one channel, normalised by the averages of the three means and deviations, as in timm."""

    def __call__(self, image: Image.Image) -> Tensor:
        return self._normalised(np.atleast_3d(self._cropped(image.convert("L") if self.is_grey else image)))

    def on_floats(self, planes: Iterable[np.ndarray]) -> Tensor:
        """Does the same to the unrounded levels of an image of over 8 bits."""
        planes = [luma(list(planes))] if self.is_grey else planes
        return self._normalised(np.dstack([self._cropped(Image.fromarray(plane)) for plane in planes]).clip(0, 255))

    def _cropped(self, image: Image.Image) -> np.ndarray:
        width, height = (side * self.spec.resize // min(image.size) for side in image.size)
        crop = self.spec.crop or self.spec.resize
        left, top = round((width - crop) / 2), round((height - crop) / 2)
        resized = image.resize((width, height), Image.Resampling[self.spec.interpolation.upper()])
        return np.array(resized.crop((left, top, left + crop, top + crop)))

    def _normalised(self, pixels: np.ndarray) -> Tensor:
        mean, std = (torch.tensor(fmean(each) if self.is_grey else each) for each in (self.spec.mean, self.spec.std))
        return ((torch.from_numpy(pixels) / 255 - mean) / std).permute(2, 0, 1)


def _std(preprocess: Preprocess) -> tuple[float, ...] | None:
    """Measures what the preprocessing divides each channel by, from a white and a black image."""
    white, black = (preprocess(Image.new("RGB", (256, 256), colour)).float() for colour in ("white", "black"))
    spans = (white - black).amax((1, 2))
    return tuple(round(1 / span, 5) for span in spans.tolist()) if (spans > 0).all() else None
