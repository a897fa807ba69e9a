"""A study that has been checked, and what is left of its work."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trajkern.core.activations import Activations
from trajkern.core.version import __version__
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


@dataclass(frozen=True)
class Plan:
    """`str` lists the work."""

    study: Study
    cache: Path
    splits: Splits
    doubts: list[str]
    entries: list[StudyDetector]
    subjects: list[StudyModel]
    unopened: list[str]
    """In a dry run, the published models that this cache has never seen. Only their names were checked."""

    def pending(self, subject: StudyModel) -> list[StudyDetector]:
        return [entry for entry in self.entries if not self.result_path(subject, entry).is_file()]

    def is_done(self, subject: StudyModel) -> bool:
        """If so, its activations are not needed."""
        return not self.pending(subject) and self.result_path(subject, None).is_file()

    def fields(self, entries: Sequence[StudyDetector]) -> list[Field]:
        """What the one forward pass records for these entries."""
        return [None, *dict.fromkeys(reading for entry in entries for reading in entry.maps)]

    def model_cache(self, subject: StudyModel, head_key: str = "") -> ModelCache:
        return ModelCache(self.cache / "activations" / subject.key, head_key)

    def head_path(self, subject: StudyModel) -> Path:
        key = digest(subject.key, subject.spec.fit_head, self.splits.train.hash, self.study.seed, __version__)
        return self.cache / "results" / f"head-{key}.safetensors"

    def result_path(self, subject: StudyModel, entry: StudyDetector | None) -> Path:
        """Of a detector's results on a model, or without one, of the model's own."""
        tested_on = [self.splits.id_hash, *(split.hash for split in self.splits.ood)]
        key = digest(self.head_path(subject).name, tested_on, entry and entry.key, self.study.bootstrap)
        return self.cache / "results" / f"{key}.json"

    def __str__(self) -> str:
        total = sum(len(split.images) for split in self.splits.all)
        lines = ["Data"]
        for split in self.splits.all:
            lines.append(f"  {split.name}: {len(split.images):,} images" + bool(split.category) * f", {split.category}")
        tuning = "tuned on the validation sets" if self.splits.ood_val else "not tuned"
        lines += [f"Detectors, {tuning}", f"  {', '.join(entry.label for entry in self.entries)}", "Work"]
        for subject in self.subjects:
            cache, pending = self.model_cache(subject), self.pending(subject)
            fields = [] if self.is_done(subject) else self.fields(pending)
            sizes = {field: _bytes_per_image(subject.sample, field) for field in fields}
            missing = [(len(s.images), cache.missing(s, fields)) for split in self.splits.all for s in shards_of(split)]
            size = sum(count * sizes[field] for count, lacking in missing for field in lacking)
            images = sum(count for count, lacking in missing if lacking)
            lines.append(self._work(subject.name, images, total, pending) + f"; {size / 1e9:,.2f} GB more cache")
        lines += [self._work(name, total, total, self.entries) + "; not yet loaded" for name in self.unopened]
        return "\n".join(lines)

    def _work(self, model: str, images: int, total: int, pending: list[StudyDetector]) -> str:
        gradients = ", ".join(entry.label for entry in pending if entry.perturbs)
        text = f"  {model}: extract {images:,} of {total:,} images, run {len(pending)} of {len(self.entries)} detectors"
        return text + bool(gradients) * f", with gradients for {gradients}"


def _bytes_per_image(sample: Activations, field: Field) -> int:
    states = sample.states or []
    if isinstance(field, MapReading):
        return sum(field.reduce(state[:, :, None]).nbytes for state in states)
    return sum(part.nbytes for part in (sample.features, sample.logits, *states) if part is not None)


def checked_plan(source: Source, cache: Path, *, dry: bool, progress: bool) -> Plan:
    """What is quick to check comes first: the file, then names and paths, the models, and the images' contents."""
    study, folder = read_study(source)
    problems, published = Problems(), set()
    entries, opened = study_detectors(study, problems), open_images_of(study, folder, problems)
    for spec in study.model:
        with problems.at(f"model {spec.title}"):
            if would_download(spec, folder):
                published.add(spec.title)
            if spec.weights and not spec.weights.is_file():
                raise FileNotFoundError(f"{spec.weights} does not exist")
            if spec.fit_head and "id train" in opened and opened["id train"].labels is None:
                raise ValueError("fit_head = true needs labels, but id train has none")
    problems.check()

    subjects, unopened = [], []
    for spec in study.model:
        seen = cache / "models" / digest(spec.source)
        if dry and spec.title in published and not seen.exists():
            unopened.append(spec.title)
            continue
        with problems.at(f"model {spec.title}"):
            subjects.append(check_model(spec, study, folder, cache / "models", dry=dry))
            if not dry and spec.title in published:
                seen.mkdir(parents=True, exist_ok=True)
    problems.check()
    splits = hashed_splits(study, opened, cache, progress)
    for doubt in (doubts := check_splits(splits)):
        warnings.warn(doubt, stacklevel=3)
    return Plan(study, cache, splits, doubts, entries, subjects, unopened)
