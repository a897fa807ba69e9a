"""Takes a plan through its stages. Each piece of work is saved as it ends, and is skipped if it is already saved."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, product

import torch
from tqdm.auto import tqdm

from trajkern.core.errors import MissingInputError, describe
from trajkern.core.progress import stage_bar
from trajkern.detectors import Detector
from trajkern.detectors.framework.detector_base import readings_of
from trajkern.models.readings import FurtherPass, Reading
from trajkern.study.config.detectors import StudyDetector
from trajkern.study.config.models import StudyModel
from trajkern.study.config.splits import Split
from trajkern.study.config.user_code import describe_with_line
from trajkern.study.running.cache import Field, Shard, shards_of
from trajkern.study.running.environment import environment
from trajkern.study.running.evaluation import evaluate_detectors, tune_detectors
from trajkern.study.running.model_runner import Advance, ModelRunner
from trajkern.study.running.plan import Plan
from trajkern.study.running.processes import ProcessGroup
from trajkern.study.running.summaries import summary_of

Failures = dict[tuple[str, str | None], str]
"""Maps a model's name and a detector's label to the reason why it failed. A label of None means the model itself."""


class Lack(str):
    """This is the reason for a failure that came from something which the model or the data does not have."""


Job = tuple[StudyModel, list[StudyDetector]]


class Stages:
    """Does the work that a plan has left. Every process runs the same stages, each on its own share of the jobs."""

    def __init__(self, plan: Plan, group: ProcessGroup, device: torch.device, batch_size: int, progress: bool) -> None:
        self._plan, self._group, self._device, self._batch_size = plan, group, device, batch_size
        self._progress = progress and group.rank == 0
        self._failures: Failures = {}
        self._runner: ModelRunner | None = None
        self._pending = {model: plan.pending(model) for model in plan.models}
        self._current_models: list[StudyModel] = []
        self._made_with = environment(device, batch_size)

    def run(self) -> Failures:
        """Runs the unfinished models, as many at a time as there are processes, and returns what failed.

        A failure is not saved, so the next run tries again.
        """
        unfinished = [model for model in self._plan.models if not self._plan.is_done(model)]
        with self._bar("Models", len(unfinished), " models") as bar:
            for start in range(0, len(unfinished), self._group.size):
                self._current_models = unfinished[start : start + self._group.size]
                self._run_current_models()
                bar.update(len(self._current_models))
        return self._failures

    def _run_current_models(self) -> None:
        splits = self._plan.splits
        self._extract("Forward passes", splits.extracted, lambda model: self._plan.fields(self._remaining(model)))
        self._run_jobs("Heads and summaries", [(model, []) for model in self._working_models()], self._summarise)
        # Passes with gradients are costly, so the test sets get only those of the settings that tuning chooses.
        self._extract("Gradients, validation", splits.fitted_on[1:], self._grid_passes)
        chosen: defaultdict[str, list[Reading]] = defaultdict(list)

        def choose(runner: ModelRunner, detectors: list[StudyDetector]) -> None:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", UserWarning)  # `_evaluate` fits these again, and keeps their warnings
                chosen[runner.model.name] += readings_of(self._tune(runner, detectors).values())

        self._run_jobs("Tuning with gradients", self._detector_jobs(lambda detector: detector.perturbs), choose)
        gathered = self._group.gather(chosen)
        tests = [splits.test, *splits.ood]
        self._extract("Gradients, test", tests, lambda model: _further_passes(each[model.name] for each in gathered))
        self._run_jobs("Detectors", self._detector_jobs(lambda _: True), self._evaluate)

    def _extract(self, title: str, splits: Sequence[Split], fields_of: Callable[[StudyModel], list[Field]]) -> None:
        """Runs each model on the shards of `splits` for which the cache lacks one of `fields_of(model)`."""
        wanted = {model: fields for model in self._working_models() if (fields := fields_of(model))}
        shards = [shard for split in splits for shard in shards_of(split)]
        # The shards are shared out before looking at the cache, which the other processes are already filling.
        jobs = [
            (model, shard, fields)
            for model, shard in self._group.share(list(product(wanted, shards)))
            if (fields := self._runner_for(model).cache(wanted[model]).missing(shard, wanted[model]))
        ]
        with self._bar(title, sum(len(shard.images) for _, shard, _ in jobs), " images") as bar:
            for model, shard, fields in jobs:
                self._extract_shard(model, shard, fields, bar.update)
        self._exchange_failures()

    def _extract_shard(self, model: StudyModel, shard: Shard, fields: list[Field], advance: Advance) -> None:
        """Caches `fields`. If they fail together, each is tried alone, so that only the detectors that read it fail."""
        remaining = self._remaining(model)
        readers = {field: [each for each in remaining if field in each.readings(model.std)] for field in fields}
        fields = [field for field in fields if model in self._working_models() and (field is None or readers[field])]
        if len(fields) == 1:
            with self._recording_failure(model, readers[fields[0]]):
                self._runner_for(model).extract(shard, fields, advance)
        elif fields:
            try:
                self._runner_for(model).extract(shard, fields, advance)
            except OSError:
                raise
            except Exception:
                for field in fields:
                    self._extract_shard(model, shard, [field], lambda _: None)

    def _run_jobs(self, title: str, jobs: list[Job], work: Callable[[ModelRunner, list[StudyDetector]], None]) -> None:
        """Calls `work` on this process's share of `jobs`, and waits for the other processes."""
        own_jobs = self._group.share(jobs)
        with self._bar(title, len(own_jobs), " steps") as bar:
            for model, detectors in own_jobs:
                with self._recording_failure(model, detectors):
                    work(self._runner_for(model), detectors)
                # One detector can break the fit of its whole job, so each is then tried alone.
                for detector in detectors if len(detectors) > 1 else ():
                    if self._failures.pop((model.name, detector.label), None) is not None:
                        with self._recording_failure(model, [detector]):
                            work(self._runner_for(model), [detector])
                bar.update()
        self._exchange_failures()

    def _summarise(self, runner: ModelRunner, _: list[StudyDetector]) -> None:
        runner.head  # noqa: B018 - this saves it, which must happen before several processes want it
        if not self._plan.result_path(runner.model, None).is_file():
            self._plan.save_result(runner.model, None, summary_of(runner))

    def _tune(self, runner: ModelRunner, detectors: list[StudyDetector]) -> dict[StudyDetector, Detector]:
        """Returns the best fitted detector for each of `detectors`, and records those that cannot be fitted."""
        results = tune_detectors(runner, detectors)
        errors = {each: error for each, error in results.items() if isinstance(error, Exception)}
        self._failures |= {(runner.model.name, each.label): _reason(error) for each, error in errors.items()}
        return {each: fitted for each, fitted in results.items() if isinstance(fitted, Detector)}

    def _evaluate(self, runner: ModelRunner, detectors: list[StudyDetector]) -> None:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            fitted = self._tune(runner, detectors)
            results = evaluate_detectors(runner, list(fitted.values())) if fitted else []
        notes = sorted({str(each.message) for each in caught if issubclass(each.category, UserWarning)})
        for detector, result in zip(fitted, results, strict=True):
            self._plan.save_result(runner.model, detector, result | {"warnings": notes, "made_with": self._made_with})

    def _detector_jobs(self, wanted: Callable[[StudyDetector], bool]) -> list[Job]:
        """Returns a job for each model and each group of its remaining detectors that read the same tensors.

        A user's detector has a job of its own, so that nothing it does to its rows can change another's result.
        """
        groups = defaultdict(list)
        for model in self._working_models():
            for detector in filter(wanted, self._remaining(model)):
                groups[model, detector if detector.has_users_code else detector.tensors_read].append(detector)
        return [(model, detectors) for (model, _), detectors in groups.items()]

    def _grid_passes(self, model: StudyModel) -> list[Field]:
        return _further_passes(detector.readings(model.std) for detector in self._remaining(model))

    def _working_models(self) -> list[StudyModel]:
        """Returns the current models that have not failed."""
        return [model for model in self._current_models if (model.name, None) not in self._failures]

    def _remaining(self, model: StudyModel) -> list[StudyDetector]:
        """Returns the detectors that had no result on `model` when the run began, and have not failed since."""
        return [detector for detector in self._pending[model] if (model.name, detector.label) not in self._failures]

    def _runner_for(self, model: StudyModel) -> ModelRunner:
        """Returns the model's runner. Only the last one is kept, so that one model is in memory at a time."""
        if self._runner is None or self._runner.model is not model:
            self._runner = ModelRunner(self._plan, model, self._device, self._batch_size)
        return self._runner

    @contextmanager
    def _recording_failure(self, model: StudyModel, detectors: list[StudyDetector]) -> Iterator[None]:
        """Records an error as the failure of `detectors`, or of the model if there are none.

        An `OSError`, such as a full disk or a lost file, stops the study instead.
        """
        try:
            yield
        except OSError:
            raise
        except Exception as error:
            labels: list[str | None] = [detector.label for detector in detectors]
            self._failures |= {(model.name, label): _reason(error) for label in labels or [None]}

    def _exchange_failures(self) -> None:
        """Waits for every process, and adds their failures to this one's."""
        self._failures = {key: reason for each in self._group.gather(self._failures) for key, reason in each.items()}

    def _bar(self, title: str, total: int, unit: str) -> tqdm:
        return stage_bar(title, total, unit, self._progress)


def _reason(error: Exception) -> str:
    return Lack(describe(error)) if isinstance(error, MissingInputError) else describe_with_line(error)


def _further_passes(readings: Iterable[Iterable[Reading]]) -> list[Field]:
    """Returns the distinct further passes in several lists of readings, in order, but none that awaits a fit."""
    further = (each for each in chain(*readings) if isinstance(each, FurtherPass) and not each.awaits_fit)
    return list({reading.key: reading for reading in further}.values())
