"""Checks a study before it runs, and works out from the cache what is left to do."""

import json
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trajkern.core.activations import Activations
from trajkern.core.version import __version__
from trajkern.io.atomic import replacing
from trajkern.models.patches import PatchPaths
from trajkern.models.readings import MapReading
from trajkern.study.config.detectors import StudyDetector, study_detectors
from trajkern.study.config.digests import digest
from trajkern.study.config.leaks import check_splits
from trajkern.study.config.models import StudyModel, check_model, would_download
from trajkern.study.config.problems import Problems
from trajkern.study.config.spec import Study, read_study
from trajkern.study.config.splits import Splits, hashed_splits, open_images_of
from trajkern.study.running.cache import Field, ModelCache, shards_of

Source = str | Path | Mapping[str, Any]

_USUAL_PATCHES = 256
"""The size of the cache is estimated for images of 224 pixels."""


@dataclass(frozen=True)
class Plan:
    """Holds a checked study, and finds its results in the cache. Printing it lists the work that is left."""

    study: Study
    cache: Path
    splits: Splits
    doubts: list[str]
    """These are the warnings about the splits, such as a few images that two of them share."""
    detectors: list[StudyDetector]
    models: list[StudyModel]
    unopened: list[str]
    """In a dry run, these are the published models that the cache has never seen. Only their names were checked."""

    def pending(self, model: StudyModel) -> list[StudyDetector]:
        """Returns the detectors that have no saved result on `model`."""
        return [detector for detector in self.detectors if not self.result_path(model, detector).is_file()]

    def is_done(self, model: StudyModel) -> bool:
        """Returns whether all of the model's results are saved, in which case its activations are not needed."""
        return not self.pending(model) and self.result_path(model, None).is_file()

    def fields(self, detectors: Sequence[StudyDetector]) -> list[Field]:
        """Returns the fields that the one forward pass must record for `detectors`."""
        return [None, *dict.fromkeys(reading for detector in detectors for reading in detector.map_readings)]

    def model_cache(self, model: StudyModel, head_key: str = "") -> ModelCache:
        return ModelCache(self.cache / "activations" / model.key, head_key)

    def head_path(self, model: StudyModel) -> Path:
        key = digest(model.key, model.spec.fit_head, self.splits.train.hash, self.study.seed, __version__)
        return self.cache / "results" / f"head-{key}.safetensors"

    def result_path(self, model: StudyModel, detector: StudyDetector | None) -> Path:
        """Returns the file of a detector's results on a model, or for no detector, of the model's summary."""
        tested_on = [self.splits.id_hash, *(split.hash for split in self.splits.ood)]
        key = digest(self.head_path(model).name, tested_on, detector and detector.key, self.study.bootstrap)
        return self.cache / "results" / f"{key}.json"

    def load_result(self, model: StudyModel, detector: StudyDetector | None) -> dict[str, Any]:
        """Returns what is saved at `result_path`, or an empty dict if nothing is."""
        path = self.result_path(model, detector)
        return json.loads(path.read_bytes()) if path.is_file() else {}

    def save_result(self, model: StudyModel, detector: StudyDetector | None, result: dict[str, Any]) -> None:
        with replacing(self.result_path(model, detector)) as draft:
            draft.write_text(json.dumps(result))

    def __str__(self) -> str:
        total = sum(len(split.images) for split in self.splits.all)
        lines = ["Data"]
        for split in self.splits.all:
            lines.append(f"  {split.name}: {len(split.images):,} images" + bool(split.category) * f", {split.category}")
        tuning = "tuned on the validation sets" if self.splits.ood_val else "not tuned"
        lines += [f"Detectors, {tuning}", f"  {', '.join(detector.label for detector in self.detectors)}", "Work"]
        for model in self.models:
            cache, pending = self.model_cache(model), self.pending(model)
            fields = [] if self.is_done(model) else self.fields(pending)
            sizes = {field: _bytes_per_image(model.sample, field) for field in fields}
            missing = [(len(s.images), cache.missing(s, fields)) for split in self.splits.all for s in shards_of(split)]
            size = sum(count * sizes[field] for count, lacking in missing for field in lacking)
            images = sum(count for count, lacking in missing if lacking)
            lines.append(self._work_line(model.name, images, total, pending) + f"; {size / 1e9:,.2f} GB more cache")
        lines += [self._work_line(name, total, total, self.detectors) + "; not yet loaded" for name in self.unopened]
        return "\n".join(lines)

    def _work_line(self, name: str, images: int, total: int, pending: list[StudyDetector]) -> str:
        gradients = ", ".join(detector.label for detector in pending if detector.perturbs)
        text = (
            f"  {name}: extract {images:,} of {total:,} images, run {len(pending)} of {len(self.detectors)} detectors"
        )
        return text + bool(gradients) * f", with gradients for {gradients}"


def _bytes_per_image(sample: Activations, field: Field) -> int:
    states = sample.states or []
    if isinstance(field, PatchPaths):
        return 4 * _USUAL_PATCHES * field.blocks * field.width
    if isinstance(field, MapReading):
        return sum(field.reduce(state[:, :, None]).nbytes for state in states)
    return sum(part.nbytes for part in (sample.features, sample.logits, *states) if part is not None)


def checked_plan(source: Source, cache: Path, *, dry: bool, progress: bool) -> Plan:
    """Checks a study and returns its plan. A dry run downloads no model, and records none in the cache.

    The quickest checks come first: the file, then names and paths, then the models, and last the images' contents.
    """
    study, folder = read_study(source)
    problems, published = Problems(), set()
    detectors, opened = study_detectors(study, problems), open_images_of(study, folder, problems)
    for spec in study.model:
        with problems.at(f"model {spec.title}"):
            if would_download(spec, folder):
                published.add(spec.title)
            if spec.weights and not spec.weights.is_file():
                raise FileNotFoundError(f"{spec.weights} does not exist")
            if spec.fit_head and "id train" in opened and opened["id train"].labels is None:
                raise ValueError("fit_head = true needs labels, but id train has none")
    problems.check()

    models, unopened = [], []
    for spec in study.model:
        marker = cache / "models" / digest(spec.source)
        if dry and spec.title in published and not marker.exists():
            unopened.append(spec.title)
            continue
        with problems.at(f"model {spec.title}"):
            models.append(check_model(spec, study, folder, cache / "models", dry=dry))
            if not dry and spec.title in published:
                marker.mkdir(parents=True, exist_ok=True)
    problems.check()
    splits = hashed_splits(study, opened, cache, progress)
    for doubt in (doubts := check_splits(splits)):
        warnings.warn(doubt, stacklevel=3)
    return Plan(study, cache, splits, doubts, detectors, models, unopened)
