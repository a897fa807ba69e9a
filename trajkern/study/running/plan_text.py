"""Words what a study has left to do, and what each detector adds to it."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from trajkern.data.scale import EIGHT_BITS
from trajkern.models.readings import Reading
from trajkern.study.config.detectors import StudyDetector
from trajkern.study.config.models import StudyModel
from trajkern.study.config.splits import Splits
from trajkern.study.running.cache import Field, shards_of

_RELEASED_RESULT = re.compile(r"[0-9a-f]{16}\.json")
_NOT_LOADED = "; not yet loaded"
_HEADER = ("detector", "settings tried", "extra passes", "in all", "cache", "size")
_LEGEND = (
    "  Extra passes go forward or back through the model: for one test image, and at most, for the whole study. The\n"
    "  cache is what the detector's readings take. The size is an estimate of what it keeps, and reads to score."
)


class PlanText:
    """Describes a study from the `Plan` of each of its seeds. Its text is that of a dry run."""

    def __init__(self, plans: Sequence[Any]) -> None:
        self._plans, self._plan = plans, plans[0]
        self._unknown = [name for name in self._plan.unopened if name not in [each.name for each in self._plan.models]]

    def cache_notes(self) -> list[str]:
        """Says why results that the cache seems to have will be computed again."""
        names = [path.name for path in (self._plan.cache / "results").glob("*.json")]
        if names and all(map(_RELEASED_RESULT.fullmatch, names)):
            return [
                f"the cache {self._plan.cache} is from an earlier release, which did not record what code made it: "
                "everything is computed again, and its files are not read"
            ]
        asked, notes = {name.partition("-")[0] for name in names}, []
        for model in self._plan.models:
            stale = {
                detector.label: None
                for plan in self._plans
                for detector in plan.pending(model)
                if plan.result_path(model, detector).name.partition("-")[0] in asked
            }
            if stale:
                notes.append(f"the code behind {', '.join(stale)} on {model.name} has changed: computing again")
        return notes

    def work_lines(self) -> list[str]:
        """Returns a line for each model: the images, detectors, passes and cache that all seeds have left."""
        plans = self._plans
        shards = {shard.key: shard for plan in plans for split in plan.splits.extracted for shard in shards_of(split)}
        total, lines = sum(len(shard.images) for shard in shards.values()), []
        for model in self._plan.models:
            pending = list(dict.fromkeys(each for plan in plans for each in plan.pending(model)))
            fields = [] if all(plan.is_done(model) for plan in plans) else self._plan.fields(pending)
            missing = [
                (len(each.images), self._plan.model_cache(model).missing(each, fields)) for each in shards.values()
            ]
            size = sum(count * self._bytes(model, field) for count, lacking in missing for field in lacking)
            further = [pair for each in pending for pair in self._extra_work(each, model)[1] if pair[0].passes]
            size += sum(count * self._bytes(model, reading) for reading, count in further)
            images = sum(count for count, lacking in missing if lacking)
            text = self._work_line(model.name, images, total, pending, model)
            lines.append(f"{text}; {size / 1e9:,.2f} GB more cache" + _NOT_LOADED * (model.name in self._plan.unopened))
        return lines + [
            self._work_line(name, total, total, self._likely_detectors, None) + _NOT_LOADED for name in self._unknown
        ]

    def __str__(self) -> str:
        lines = ["Data"]
        for split in self._plan.splits.all:
            lines.append(f"  {split.name}: {len(split.images):,} images" + bool(split.category) * f", {split.category}")
        if (scale := self._plan.splits.train.images.scale) not in (None, EIGHT_BITS):
            lines.append(f"  Image scale: {scale}")
        if len(self._plans) > 1:
            lines += ["Seeds", f"  {', '.join(str(plan.study.seed) for plan in self._plans)}"]
        tuning = "tuned on the validation sets" if self._plan.splits.ood_val else "not tuned"
        lines += [f"Detectors, {tuning}", f"  {', '.join(detector.label for detector in self._likely_detectors)}"]
        lines += [
            f"  {line}" for line in omission_lines(self._plan.omitted("unsupported"), self._plan.omitted("left_out"))
        ]
        tables = {
            model.name: [self._cost_row(each, model) for each in self._plan.detectors_on(model)]
            for model in self._plan.models
        }
        if self._unknown:
            tables["models that are not yet loaded"] = [self._cost_row(each, None) for each in self._likely_detectors]
        lines += [*cost_lines(tables), "Work", *(f"  {line}" for line in (*self.cache_notes(), *self.work_lines()))]
        return "\n".join(lines)

    @property
    def _likely_detectors(self) -> list[StudyDetector]:
        """Returns the detectors that run on some model, as far as can be told."""
        if not self._unknown:
            running = {each for model in self._plan.models for each in self._plan.detectors_on(model)}
            return [each for each in self._plan.detectors if each in running]
        return [
            each
            for each in self._plan.detectors
            if not (each.group and each.template.missing_settings)
            and not (each.group == "all" and each.template.condition)
        ]

    def _extra_work(self, detector: StudyDetector, model: StudyModel | None) -> tuple[int, list[tuple[Any, int]]]:
        return extra_work(detector, model.std if model else None, [plan.splits for plan in self._plans])

    def _bytes(self, model: StudyModel, field: Field) -> int:
        """Returns what `field` takes in the cache for one image."""
        if field is not None:
            return self._plan.support[model].reading_bytes.get(field, 0)
        parts = model.sample.features, model.sample.logits, *(model.sample.states or ())
        return sum(part.nbytes for part in parts if part is not None)

    def _cost_row(self, detector: StudyDetector, model: StudyModel | None) -> tuple[str, ...]:
        each, readings = self._extra_work(detector, model)
        passes = sum(reading.passes * count for reading, count in readings)
        cache = sum(self._bytes(model, reading) * count for reading, count in readings) if model else None
        size = self._plan.support[model].sizes[detector.label] if model else None
        points = sum(not candidate.is_fallback for candidate in detector.candidates(None))
        counts = (f"{count:,}" if count else "-" for count in (points, each, passes))
        return detector.label, *counts, size_text(cache if readings else 0), size_text(size)

    def _work_line(
        self, name: str, images: int, total: int, pending: list[StudyDetector], model: StudyModel | None
    ) -> str:
        count = len(self._plan.detectors_on(model) if model else pending)
        text = f"{name}: extract {images:,} of {total:,} images, run {len(pending)} of {count} detectors"
        further = [each for each in pending if each.perturbs]
        graded = [each for each in further if any(getattr(r, "needs_gradient", False) for r in each.readings(None))]
        for kind, some in {
            "gradients": graded,
            "more passes": [each for each in further if each not in graded],
        }.items():
            text += bool(some) * f", with {kind} for {', '.join(each.label for each in some)}"
        passes = sum(reading.passes * n for each in further for reading, n in self._extra_work(each, model)[1])
        text += bool(passes) * f" (up to {passes:,} extra passes)"
        return text


def size_text(count: float | None) -> str:
    """Returns a number of bytes in the unit that suits it."""
    if count is None:
        return "?"
    unit, name = next(pair for pair in ((1e9, "GB"), (1e6, "MB"), (1e3, "kB")) if count >= pair[0] or pair[0] == 1e3)
    return f"{count / unit:,.1f} {name}" if count else "-"


def extra_work(
    detector: StudyDetector, std: tuple[float, ...] | None, seeds: Sequence[Splits]
) -> tuple[int, list[tuple[Reading, int]]]:
    """Returns the extra passes for one test image, and each reading with the number of images that it is made for.

    Every point of the grid runs on the validation sets, and one on the test sets. No seed is taken to share them,
    since each may fit another head.
    """
    chosen = detector.candidates(std)[0].detector.readings
    everywhere = {split: len(split.images) for splits in seeds for split in splits.extracted}
    validation = sum(len(split.images) for splits in seeds for split in splits.fitted_on[1:])
    tests = sum(len(split.images) for splits in seeds for split in (splits.test, *splits.ood))
    counts = [
        (reading, validation + tests * (reading in chosen) if reading.passes else sum(everywhere.values()))
        for reading in detector.readings(std)
    ]
    return sum(reading.passes for reading in chosen), counts


def cost_lines(tables: dict[str, list[tuple[str, ...]]]) -> list[str]:
    """Lays out each model's table of costs. Models whose tables are equal share one."""
    names: dict[tuple[tuple[str, ...], ...], list[str]] = {}
    for name, rows in tables.items():
        names.setdefault((_HEADER, *rows), []).append(name)
    lines = []
    for table, models in names.items():
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines.append(f"Costs on {', '.join(models)}")
        for first, *others in table:
            lines.append("  ".join(["", first.ljust(widths[0]), *map(str.rjust, others, widths[1:])]))
    return [*lines, _LEGEND]


def grouped_lines(verb: str, entries: Iterable[dict[str, str]]) -> list[str]:
    """Returns a line for each reason in `entries`, which are dicts of a model, a detector and a reason."""
    models: dict[tuple[str, str], list[str]] = {}
    for each in entries:
        models.setdefault((each["detector"], each["reason"]), []).append(each["model"])
    detectors: dict[tuple[str, str], list[str]] = {}
    for (detector, reason), names in models.items():
        detectors.setdefault((", ".join(names), reason), []).append(detector)
    return [f"{', '.join(labels)} {verb} {names}: {reason}" for (names, reason), labels in detectors.items()]


def omission_lines(unsupported: Iterable[dict[str, str]], left_out: Sequence[dict[str, str]]) -> list[str]:
    """Names the members of a group that a study does not run, each with the reason."""
    lines = grouped_lines("cannot run on", unsupported) + grouped_lines('left out of "all" on', left_out)
    return lines + ['"supported" in place of "all" tries those that are left out'] * bool(left_out)
