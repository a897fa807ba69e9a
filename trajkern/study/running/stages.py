"""Takes a plan through its stages. Each piece of work is saved as it ends, and is skipped if it is there."""

import json
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from tqdm.auto import tqdm

from trajkern.core.errors import describe
from trajkern.detectors import Detector
from trajkern.detectors.framework.detector_base import readings_of
from trajkern.io.atomic import replacing
from trajkern.models.readings import Perturbation, Reading
from trajkern.study.config.detectors import StudyDetector
from trajkern.study.config.models import StudyModel
from trajkern.study.config.splits import Split
from trajkern.study.running.cache import Field, Shard, shards_of
from trajkern.study.running.environment import environment
from trajkern.study.running.evaluation import tested, tuned
from trajkern.study.running.model_runner import ModelRunner
from trajkern.study.running.plan import Plan
from trajkern.study.running.processes import ProcessGroup
from trajkern.study.running.summaries import summary_of

Failures = dict[tuple[str, str | None], str]
"""Reasons, by model and detector. None stands for the model itself."""

_IN_A_LOG = {"mininterval": 30, "position": 0}
"""Seldom, and without the cursor movements that stack bars."""


class Stages:
    def __init__(
        self, plan: Plan, processes: ProcessGroup, device: torch.device, batch_size: int, progress: bool
    ) -> None:
        self._plan, self._processes, self._device, self._batch_size = plan, processes, device, batch_size
        self._progress = progress and processes.rank == 0
        self._failures: Failures = {}
        self._runner: ModelRunner | None = None
        self._pending = {subject.name: plan.pending(subject) for subject in plan.subjects}
        self._wave: list[StudyModel] = []
        self._made_with = environment(device, batch_size)

    def run(self) -> Failures:
        """As many models at a time as there are processes. A failure is not saved, so the next run tries again."""
        unfinished = [subject for subject in self._plan.subjects if not self._plan.is_done(subject)]
        with self._bar("Models", len(unfinished), " models") as bar:
            for start in range(0, len(unfinished), self._processes.size):
                self._wave = unfinished[start : start + self._processes.size]
                self._run_wave()
                bar.update(len(self._wave))
        return self._failures

    def _run_wave(self) -> None:
        splits = self._plan.splits
        self._extract("Forward passes", splits.all, lambda subject: self._plan.fields(self._left(subject)), False)
        self._each("Heads and summaries", [(subject, []) for subject in self._alive()], self._summarise)

        def grid(subject: StudyModel) -> list[Field]:
            return _perturbations(reading for entry in self._left(subject) for reading in entry.readings(subject.std))

        self._extract("Gradients, validation", splits.fitted_on[1:], grid, True)
        chosen: defaultdict[str, list[Field]] = defaultdict(list)

        def choose(runner: ModelRunner, entries: list[StudyDetector]) -> None:
            chosen[runner.subject.name] += _perturbations(readings_of(self._tuned(runner, entries).values()))

        self._each("Tuning with gradients", self._families(lambda entry: entry.perturbs), choose)
        everyones = self._processes.gather(chosen)
        self._extract(
            "Gradients, test",
            [splits.test, *splits.ood],
            lambda subject: list(dict.fromkeys(field for each in everyones for field in each[subject.name])),
            True,
        )
        self._each("Detectors", self._families(lambda _: True), self._measure)

    def _extract(
        self, title: str, splits: Sequence[Split], fields_of: Callable[[StudyModel], list[Field]], perturbed: bool
    ) -> None:
        wanted = {subject.name: fields_of(subject) for subject in self._alive()}
        shards = [shard for split in splits for shard in shards_of(split)]
        # Shared out before looking at the cache, which the others are already filling.
        mine = self._processes.share(
            [(subject, shard) for subject in self._alive() for shard in shards if wanted[subject.name]]
        )
        jobs = [
            (subject, shard, fields)
            for subject, shard in mine
            if (fields := self._at(subject).cache(perturbed=perturbed).missing(shard, wanted[subject.name]))
        ]
        with self._bar(title, sum(len(shard.images) for _, shard, _ in jobs), " images") as bar:
            for subject, shard, fields in jobs:
                self._extract_shard(subject, shard, fields, perturbed, bar.update)
        self._meet()

    def _extract_shard(
        self, subject: StudyModel, shard: Shard, fields: list[Field], perturbed: bool, advance: Callable[[int], Any]
    ) -> None:
        """If the fields fail together, each is tried alone, so that only the detectors that read it fail."""
        readers = {
            field: [entry for entry in self._left(subject) if field in entry.readings(subject.std)] for field in fields
        }
        fields = [field for field in fields if subject in self._alive() and (field is None or readers[field])]
        if len(fields) == 1:
            with self._recording(subject, readers[fields[0]]):
                self._at(subject).extract(shard, fields, perturbed, advance)
        elif fields:
            try:
                self._at(subject).extract(shard, fields, perturbed, advance)
            except OSError:
                raise
            except Exception:
                for field in fields:
                    self._extract_shard(subject, shard, [field], perturbed, lambda _: None)

    def _each(
        self,
        title: str,
        jobs: list[tuple[StudyModel, list[StudyDetector]]],
        work: Callable[[ModelRunner, list[StudyDetector]], None],
    ) -> None:
        mine = self._processes.share(jobs)
        with self._bar(title, len(mine), " steps") as bar:
            for subject, entries in mine:
                with self._recording(subject, entries):
                    work(self._at(subject), entries)
                # One detector can break its whole family's fit, so each is then tried alone.
                failed = [entry for entry in entries if (subject.name, entry.label) in self._failures]
                for entry in failed if len(entries) > 1 else ():
                    del self._failures[subject.name, entry.label]
                    with self._recording(subject, [entry]):
                        work(self._at(subject), [entry])
                bar.update()
        self._meet()

    def _summarise(self, runner: ModelRunner, _: list[StudyDetector]) -> None:
        if not (path := self._plan.result_path(runner.subject, None)).is_file():
            _save(path, summary_of(runner))
        runner.cache(perturbed=True)  # the head must be on disk before several processes want it

    def _tuned(self, runner: ModelRunner, entries: list[StudyDetector]) -> dict[StudyDetector, Detector]:
        detectors = {}
        for entry, result in tuned(runner, entries).items():
            if isinstance(result, Exception):
                self._failures[runner.subject.name, entry.label] = describe(result)
            else:
                detectors[entry] = result
        return detectors

    def _measure(self, runner: ModelRunner, entries: list[StudyDetector]) -> None:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            detectors = self._tuned(runner, entries)
            results = tested(runner, list(detectors.values())) if detectors else []
        notes = sorted({str(each.message) for each in caught if issubclass(each.category, UserWarning)})
        for entry, result in zip(detectors, results, strict=True):
            _save(
                self._plan.result_path(runner.subject, entry),
                result | {"warnings": notes, "made_with": self._made_with},
            )

    def _families(self, wanted: Callable[[StudyDetector], bool]) -> list[tuple[StudyModel, list[StudyDetector]]]:
        jobs = []
        for subject in self._alive():
            families = defaultdict(list)
            for entry in filter(wanted, self._left(subject)):
                families[entry.family].append(entry)
            jobs += [(subject, entries) for entries in families.values()]
        return jobs

    def _alive(self) -> list[StudyModel]:
        return [subject for subject in self._wave if (subject.name, None) not in self._failures]

    def _left(self, subject: StudyModel) -> list[StudyDetector]:
        return [entry for entry in self._pending[subject.name] if (subject.name, entry.label) not in self._failures]

    def _at(self, subject: StudyModel) -> ModelRunner:
        """One model is in memory at a time."""
        if self._runner is None or self._runner.subject is not subject:
            self._runner = ModelRunner(self._plan, subject, self._device, self._batch_size)
        return self._runner

    @contextmanager
    def _recording(self, subject: StudyModel, entries: list[StudyDetector]) -> Iterator[None]:
        """An error fails `entries`, or without any, the model. A full disk or a lost file stops the study instead."""
        try:
            yield
        except OSError:
            raise
        except Exception as error:
            labels: list[str | None] = [entry.label for entry in entries]
            self._failures |= {(subject.name, label): describe(error) for label in labels or [None]}

    def _meet(self) -> None:
        self._failures = {
            key: reason for each in self._processes.gather(self._failures) for key, reason in each.items()
        }

    def _bar(self, title: str, total: int, unit: str) -> tqdm:
        """A study runs for long, so a log gets the time left too."""
        style: dict[str, Any] = {"leave": False} if sys.stderr.isatty() else _IN_A_LOG
        return tqdm(desc=title, total=total, unit=unit, disable=not (self._progress and total), smoothing=0.02, **style)


def _perturbations(readings: Iterable[Reading]) -> list[Field]:
    return [reading for reading in dict.fromkeys(readings) if isinstance(reading, Perturbation)]


def _save(path: Path, result: dict[str, Any]) -> None:
    with replacing(path) as draft:
        draft.write_text(json.dumps(result))
