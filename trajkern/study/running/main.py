"""Runs a study from its file to its results, and writes them."""

import json
import logging
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from trajkern.core.checks import check_count
from trajkern.core.errors import StudyError, plain_text
from trajkern.data.scale import EIGHT_BITS, ImageScale
from trajkern.io.atomic import FilePath, replacing
from trajkern.io.tables import write_csv
from trajkern.study.config.detectors import StudyDetector
from trajkern.study.config.digests import digest
from trajkern.study.config.models import StudyModel
from trajkern.study.report.page import write_report
from trajkern.study.report.results import COLUMNS, PIXEL_METRICS, RECORD, file_digest, write_results
from trajkern.study.running.costs import COST_COLUMNS
from trajkern.study.running.environment import versions
from trajkern.study.running.plan import Plan, Source, checked_plan
from trajkern.study.running.plan_text import PlanText, grouped_lines, omission_lines
from trajkern.study.running.processes import open_process_group
from trajkern.study.running.scores import scores_name, write_scores
from trajkern.study.running.stages import Failures, Lack, Stages

_log = logging.getLogger("trajkern")
_MOST_WARNINGS = 5


@dataclass(frozen=True)
class Outcome:
    """Holds the results and the record of a study, as `run` returns them.

    Args:
        results: The table in results.csv, with a row for each model, detector, OOD set and seed that worked.
        record: The content of study.json: versions, splits, warnings, failures, costs and each model's summary.
        is_writer: Whether this process wrote the files. Under torchrun, every process gets the outcome and one writes.
    """

    results: pd.DataFrame
    record: dict[str, Any]
    is_writer: bool

    @property
    def failures(self) -> list[dict[str, str]]:
        """Returns a dict with the keys model, detector and reason for each pair that failed."""
        return self.record["failures"]


def dry_run(
    study: Source, out: FilePath | None = None, *, cache: FilePath | None = None, progress: bool = True
) -> Plan:
    """Checks a study as `run` would, without running it.

    Args:
        study: The path of a TOML file, or a dict with the same keys.
        out: The folder that `run` would write to; by default "study". It only serves to find the cache.
        cache: The folder of the cache; by default `out`/cache.
        progress: Whether to show progress bars.

    Returns:
        The plan of the study. Print it to see the data, what each detector costs, and the work that is left.

    Raises:
        StudyError: The study has mistakes. The error lists all that were found.
    """
    return checked_plan(study, Path(cache or Path(out or "study", "cache")), dry=True, progress=progress)


def run(
    study: Source,
    out: FilePath,
    *,
    cache: FilePath | None = None,
    device: torch.device | str | None = None,
    batch_size: int = 32,
    progress: bool = True,
) -> Outcome:
    """Runs or resumes a study, and writes its results, costs, failures, scores and report.

    A model or detector that fails does not stop the others: it is logged at the end, and is listed in
    `Outcome.failures`. A cached result is used only if the code behind it has not changed.

    Args:
        study: The path of a TOML file, or a dict with the same keys. docs/reference/study.md lists them.
        out: The folder for results.csv and the other files. It is made if it does not exist.
        cache: The folder for activations and finished results; by default `out`/cache. Studies can share one.
        device: Where the models and detectors run; by default a GPU, if there is one.
        batch_size: The number of images in each forward pass.
        progress: Whether to show the work that is left, and progress bars.

    Returns:
        The table of results and the record of the study, as they were written.

    Raises:
        StudyError: The study has mistakes. The error lists all that were found.
        ValueError: `batch_size` is not positive.
        OSError: A file cannot be written, the cache is damaged, or an image changed during the run.

    Examples:
        >>> import numpy as np
        >>> from torch import nn
        >>> from trajkern import study
        >>> random = np.random.default_rng(0)
        >>> for name, brightest in {"train": 100, "test": 100, "bright": 256}.items():
        ...     np.savez(name, images=random.integers(brightest, size=(40, 8, 8, 3), dtype=np.uint8))
        >>> def network():
        ...     return nn.Sequential(nn.Conv2d(3, 8, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 2))
        >>> spec = {
        ...     "model": {"factory": network, "preprocess": {"resize": 8}},
        ...     "id": {"train": "train.npz", "test": "test.npz"},
        ...     "ood": {"name": "bright", "category": "far", "path": "bright.npz"},
        ...     "detectors": "knn",
        ... }
        >>> study.run(spec, "results", progress=False).results[["model", "detector", "dataset", "auroc"]]
             model detector dataset  auroc
        0  network      knn  bright  100.0
    """
    outcome = run_without_remarks(study, out, cache, device, batch_size, progress)
    for line in closing_remarks(outcome) if outcome.is_writer else ():
        _log.warning("%s", line)
    return outcome


def closing_remarks(outcome: Outcome) -> list[str]:
    """Returns the lines that end a run: any image scale, what was not run, any warnings, and last what failed."""
    omitted = omission_lines(outcome.record["unsupported"], outcome.record["left_out"])
    notes = dict.fromkeys(note for model in outcome.record["models"].values() for note in model["warnings"])
    omitted += [f"warning: {note}" for note in list(notes)[:_MOST_WARNINGS]]
    if len(notes) > _MOST_WARNINGS:
        omitted.append(f"report.html has all {len(notes)} warnings")
    if (kept := outcome.record.get("image_scale")) and (scale := ImageScale(**kept)) != EIGHT_BITS:
        omitted = [f"the images were read as {scale}; image_scale = [BLACK, WHITE] sets this", *omitted]
    return omitted + grouped_lines("failed on", outcome.failures)


def run_without_remarks(
    study: Source,
    out: FilePath,
    cache: FilePath | None,
    device: torch.device | str | None,
    batch_size: int,
    progress: bool = True,
) -> Outcome:
    """Runs a study as `run` does, for a command that prints `closing_remarks` after its own output."""
    check_count("batch_size", batch_size)
    out, cache = Path(out), Path(cache or Path(out, "cache"))
    for folder in (out, cache / "results"):
        folder.mkdir(parents=True, exist_ok=True)
    with open_process_group() as group:
        group.check_shared(cache)
        with group.rank_zero_first():  # so that one process downloads and hashes
            plan = checked_plan(study, cache, dry=False, progress=progress and group.rank == 0)
        plans = plan.for_each_seed
        keys = [each.result_path(m, d).name for each in plans for m in plan.models for d in plan.detectors_on(m)]
        if group.rank == 0:
            _announce(plan, progress)
        if len(set(group.gather(digest(keys)))) > 1:
            raise StudyError(["the processes see different models, data or code: their results cannot be merged"])
        failures = [Stages(each, group, group.own_device(device), batch_size, progress).run() for each in plans]
    outcome = Outcome(_results(plan), _record(plan, failures), group.rank == 0)
    if outcome.is_writer:
        write_scores(plan, out)
        _write(outcome, out)
    return outcome


def _announce(plan: Plan, progress: bool) -> None:
    text = PlanText(plan.for_each_seed)
    for note in text.cache_notes():
        _log.warning("%s", note)
    for line in text.work_lines() if progress else ():
        print(plain_text(line), file=sys.stderr)


def _results(first: Plan) -> pd.DataFrame:
    """Returns the content of results.csv, from the results in the cache."""
    rows, baseline = [], first.study.baseline or first.models[0].name
    for plan in first.for_each_seed:
        summaries = {model: plan.load_result(model, None) for model in plan.models}
        for model, detector, result in plan.results():
            row = {"model": model.name, "training": model.spec.category, "baseline": model.name == baseline}
            row |= {name: summaries[model].get(name) for name in ("accuracy", "ece")} | {"seed": plan.study.seed}
            row |= {"detector": detector.label, "settings": json.dumps(result["settings"])}
            row |= {"scores": scores_name(plan, model, detector, result)}
            for split, metrics in zip(plan.splits.ood, result["metrics"], strict=True):
                hashes = {"id_split": f"id-{plan.splits.id_hash}", "ood_split": f"ood-{split.hash}"}
                rows.append(row | metrics | hashes | {"dataset": split.name, "category": split.category})
    has_masks = any(split.masks for split in first.splits.ood)
    return pd.DataFrame(rows, columns=[*COLUMNS, *(PIXEL_METRICS if has_masks else ())])


def _record(plan: Plan, failures: list[Failures]) -> dict[str, Any]:
    """Returns the content of study.json, given the failures of each seed."""
    summaries = {model: plan.load_result(model, None) for model in plan.models}
    models = {model.name: _model_record(plan, model) | summary for model, summary in summaries.items() if summary}
    for model in models.values():
        del model["skipped_rows"]
    failed, unsupported = _unfinished(plan, failures)
    return {
        "name": plan.study.name,
        "versions": versions(),
        "study": plan.study.model_dump(exclude_none=True, warnings=False),
        "seeds": [each.study.seed for each in plan.for_each_seed],
        "tuned": plan.splits.ood_val is not None,
        "splits": [
            {"name": split.name, "category": split.category, "images": len(split.images), "hash": split.hash}
            for split in plan.splits.all
        ],
        "image_scale": (scale := plan.splits.train.images.scale) and asdict(scale),
        "doubts": plan.doubts,
        "unreadable": sorted({name for model in models.values() for name in model.pop("unreadable")}),
        "models": models,
        "costs": [
            {"model": model.name, "detector": detector.label, "seed": each.study.seed, **result["costs"]}
            for each in plan.for_each_seed
            for model, detector, result in each.results()
        ],
        "failures": failed,
        "unsupported": plan.omitted("unsupported") + unsupported,
        "left_out": plan.omitted("left_out"),
    }


def _unfinished(plan: Plan, failures: list[Failures]) -> tuple[list[dict[str, str]], list[dict[str, str]]]:
    """Returns the pairs that failed, and the members of a group that proved to need what the model or data lacks."""
    seeds: dict[tuple[str, StudyDetector, str], list[str]] = {}
    for seeded, reasons in zip(plan.for_each_seed, failures, strict=True):
        for model in plan.models:
            for detector in seeded.pending(model):
                if (reason := reasons.get((model.name, detector.label), reasons.get((model.name, None)))) is not None:
                    seeds.setdefault((model.name, detector, reason), []).append(str(seeded.study.seed))
    failed: list[dict[str, str]] = []
    unsupported: list[dict[str, str]] = []
    for (name, detector, reason), some in seeds.items():
        always = len(some) == len(failures)
        text = str(reason) if always else f"{reason} (with seed {', '.join(some)})"
        is_unsupported = always and detector.group and isinstance(reason, Lack)
        (unsupported if is_unsupported else failed).append({"model": name, "detector": detector.label, "reason": text})
    return failed, unsupported


def _model_record(plan: Plan, model: StudyModel) -> dict[str, Any]:
    """Returns what study.json says of how a model's results were made. A resumed study has several environments."""
    loaded = (each.load_result(model, detector) for each in plan.for_each_seed for detector in plan.detectors_on(model))
    results = list(filter(None, loaded))
    return {
        "key": model.key,
        "layers": model.layers,
        "warnings": sorted({note for result in results for note in result["warnings"]}),
        "made_with": list({str(result["made_with"]): result["made_with"] for result in results}.values()),
    }


def _write(outcome: Outcome, out: Path) -> None:
    write_results(out / "results.csv", outcome.results)
    write_csv(out / "failures.csv", ("model", "detector", "reason"), (list(each.values()) for each in outcome.failures))
    columns = ("model", "detector", "seed", *COST_COLUMNS)
    write_csv(out / "costs.csv", columns, ([each[name] for name in columns] for each in outcome.record["costs"]))
    with replacing(out / RECORD) as draft:
        record = outcome.record | {"results_sha256": file_digest(out / "results.csv")}
        # JSON has no NaN, which Python would write.
        plain = json.loads(json.dumps(record, default=_json_name), parse_constant=lambda _: None)
        draft.write_text(json.dumps(plain, indent=1), "utf-8")
    write_report(outcome.results, out / "report.html", plain)


def _json_name(value: object) -> str:
    """Returns the text that study.json has for a path, a function or a data set."""
    return str(value) if isinstance(value, Path) else getattr(value, "__qualname__", type(value).__qualname__)
