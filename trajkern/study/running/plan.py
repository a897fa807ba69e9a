"""Checks a study before it runs, and works out from the cache what is left to do."""

import json
import warnings
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from trajkern.io.atomic import replacing
from trajkern.study.config.detectors import StudyDetector, study_detectors
from trajkern.study.config.digests import digest
from trajkern.study.config.installed_code import installed_key, shared_key
from trajkern.study.config.leaks import check_splits
from trajkern.study.config.models import StudyModel, check_model, would_download
from trajkern.study.config.problems import Problems
from trajkern.study.config.spec import Study, read_study
from trajkern.study.config.splits import Split, Splits, hashed_splits, open_images_of
from trajkern.study.config.support import Support, check_support
from trajkern.study.config.untrained import untrained_models
from trajkern.study.running.cache import Field, ModelCache
from trajkern.study.running.plan_text import PlanText

Source = str | Path | Mapping[str, Any]


@dataclass(frozen=True)
class Plan:
    """Holds a checked study at one seed, and finds its results in the cache. Printing it lists the work left."""

    study: Study
    cache: Path
    splits: Splits
    doubts: list[str]
    """These are the warnings about the splits, such as a few images that two of them share."""
    detectors: list[StudyDetector]
    models: list[StudyModel]
    unopened: list[str]
    """In a dry run, these are the published models that the cache has never seen. Only their names were checked."""
    support: dict[StudyModel, Support] = field(default_factory=dict)
    other_seeds: Sequence["Plan"] = ()
    _run: object = field(default_factory=object, repr=False, compare=False)

    @property
    def for_each_seed(self) -> list["Plan"]:
        return [self, *self.other_seeds]

    def detectors_on(self, model: StudyModel) -> list[StudyDetector]:
        """Returns the detectors, less the members of a group that do not suit `model`."""
        support = self.support.get(model, Support())
        return [each for each in self.detectors if each.label not in support.unsupported | support.left_out]

    def omitted(self, kind: str) -> list[dict[str, str]]:
        """Returns the model, detector and reason of each pair that is "unsupported", or "left_out"."""
        return [
            {"model": model.name, "detector": label, "reason": reason}
            for model, support in self.support.items()
            for label, reason in getattr(support, kind).items()
        ]

    def pending(self, model: StudyModel) -> list[StudyDetector]:
        """Returns the detectors that have no saved result on `model`."""
        return [each for each in self.detectors_on(model) if not self.result_path(model, each).is_file()]

    def is_done(self, model: StudyModel) -> bool:
        """Returns whether all of the model's results are saved, in which case its activations are not needed."""
        return not self.pending(model) and self.result_path(model, None).is_file()

    def fields(self, detectors: Sequence[StudyDetector]) -> list[Field]:
        """Returns the fields that the one forward pass must record for `detectors`."""
        return [None, *dict.fromkeys(reading for detector in detectors for reading in detector.map_readings)]

    def model_cache(self, model: StudyModel, head_key: str = "") -> ModelCache:
        return ModelCache(self.cache / "activations" / model.key, head_key, self._run)

    def head_path(self, model: StudyModel) -> Path:
        data = self.splits.train.hash, (self.splits.train.whole or self.splits.train).decoder
        return (
            self.cache
            / "results"
            / f"head-{digest(self._code(model), model.spec.fit_head, data, self.study.seed)}.safetensors"
        )

    def result_path(self, model: StudyModel, detector: StudyDetector | None) -> Path:
        """Returns the file of a detector's results on a model, or for no detector, of the model's summary.

        The first half of its name says what was asked for, and the second what code answered.
        """
        data = [self.splits.id_hash, *(split.hash for split in self.splits.ood)]
        settings = model.spec.fit_head, self.study.seed, self.study.bootstrap
        asked = digest(model.description, data, settings, detector and detector.key)
        code = digest(self._code(model), [each.decoder for each in self.splits.extracted], detector and detector.code)
        return self.cache / "results" / f"{asked}-{code}.json"

    def _code(self, model: StudyModel) -> list[str]:
        return [model.key, shared_key(), installed_key("torch", True), installed_key("numpy", True)]

    def load_result(self, model: StudyModel, detector: StudyDetector | None) -> dict[str, Any]:
        """Returns what is saved at `result_path`, or an empty dict if nothing is."""
        path = self.result_path(model, detector)
        return json.loads(path.read_bytes()) if path.is_file() else {}

    def load_scores(self, model: StudyModel, detector: StudyDetector) -> dict[str, np.ndarray]:
        """Returns the arrays that a result had under "scores"."""
        path = self.result_path(model, detector).with_suffix(".npz")
        try:
            with np.load(path) as file:
                return dict(file)
        except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
            raise OSError(f"{path} is lost or damaged: delete the .json of that name, and run again") from error

    def save_result(self, model: StudyModel, detector: StudyDetector | None, result: dict[str, Any]) -> None:
        """Saves a result. Its scores, if it has any, go in a file of their own, and it keeps their hash."""
        with replacing(self.result_path(model, detector)) as draft:
            if "scores" in result:
                np.savez(draft.with_suffix(".npz"), **result["scores"])
                result = result | {"scores": digest(result["scores"])}
            draft.write_text(json.dumps(result), "utf-8")

    def results(self) -> Iterator[tuple[StudyModel, StudyDetector, dict[str, Any]]]:
        """Yields each saved result of this seed, with its model and detector."""
        for model in self.models:
            for detector in self.detectors_on(model):
                if result := self.load_result(model, detector):
                    yield model, detector, result

    def __str__(self) -> str:
        specs = [spec for spec in self.study.model if spec.title in self.unopened]
        untrained = untrained_models(specs, self.study, self.detectors, self.splits, self.cache)
        models, support = [*self.models, *untrained], self.support | untrained
        return str(PlanText([replace(each, models=models, support=support) for each in self.for_each_seed]))


def checked_plan(source: Source, cache: Path, *, dry: bool, progress: bool) -> Plan:
    """Checks a study and returns its plan. A dry run downloads no model, and records none in the cache.

    The quickest checks come first: the file, then names and paths, then the models, and last the images' contents.
    """
    whole, folder = read_study(source)
    study, *other_seeds = whole.for_each_seed()
    problems, published = Problems(), set()
    detectors, opened = study_detectors(study, problems, folder), open_images_of(study, folder, problems)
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
    hashed: dict[str, Split] = {}
    splits = [hashed_splits(study, opened, cache, progress, hashed)]
    for each in other_seeds:
        splits.append(hashed_splits(each, open_images_of(each, folder, problems, opened), cache, progress, hashed))
    problems.check()
    for doubt in (doubts := list(dict.fromkeys(doubt for each in splits for doubt in check_splits(each)))):
        warnings.warn(doubt, stacklevel=3)
    support = {model: check_support(model, detectors, splits[0]) for model in models}
    plan = Plan(study, cache, splits[0], doubts, detectors, models, unopened, support)
    others = [replace(plan, study=seeded, splits=its) for seeded, its in zip(other_seeds, splits[1:], strict=True)]
    return replace(plan, other_seeds=others)
