"""Runs a study, and writes what it found."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from trajkern.core.checks import check_count
from trajkern.core.errors import StudyError
from trajkern.io.atomic import FilePath, replacing
from trajkern.io.tables import write_csv
from trajkern.study.config.digests import digest
from trajkern.study.config.models import StudyModel
from trajkern.study.report.page import write_report
from trajkern.study.report.results import COLUMNS, RECORD, file_digest, write_results
from trajkern.study.running.environment import versions
from trajkern.study.running.plan import Plan, Source, checked_plan
from trajkern.study.running.processes import open_process_group
from trajkern.study.running.stages import Failures, Stages


@dataclass(frozen=True)
class Outcome:
    results: pd.DataFrame
    """As in results.csv."""
    record: dict[str, Any]
    """As in study.json."""
    is_writer: bool
    """Under torchrun, every process gets the outcome and one writes it."""

    @property
    def failures(self) -> list[dict[str, str]]:
        return self.record["failures"]


def dry_run(
    study: Source, out: FilePath | None = None, *, cache: FilePath | None = None, progress: bool = True
) -> Plan:
    """Check a study as `run` would. Print the result to see the work that is left."""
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
    """Run or resume a study, from a TOML file or a dict of the same keys, and write its files in the folder `out`.

    `cache` is `out`/cache by default; studies can share one. `device` is a GPU by default, if there is one.
    """
    check_count("batch_size", batch_size)
    out, cache = Path(out), Path(cache or Path(out, "cache"))
    for folder in (out, cache / "results"):
        folder.mkdir(parents=True, exist_ok=True)
    with open_process_group() as processes:
        processes.check_shared(cache)
        with processes.leader_first():  # so that one process downloads and hashes
            plan = checked_plan(study, cache, dry=False, progress=progress and processes.rank == 0)
        keys = [plan.result_path(subject, entry).name for subject in plan.subjects for entry in plan.entries]
        if len(set(processes.gather(digest(keys)))) > 1:
            raise StudyError(
                ["the processes see different models, data or versions, so their results cannot be merged"]
            )
        failures = Stages(plan, processes, processes.own_device(device), batch_size, progress).run()
    outcome = Outcome(_results(plan), _record(plan, failures), processes.rank == 0)
    if outcome.is_writer:
        _write(outcome, out)
    return outcome


def _saved(path: Path) -> dict[str, Any] | None:
    return json.loads(path.read_bytes()) if path.is_file() else None


def _results(plan: Plan) -> pd.DataFrame:
    rows, baseline = [], plan.study.baseline or plan.subjects[0].name
    for subject in plan.subjects:
        summary = _saved(plan.result_path(subject, None)) or {}
        model = {"model": subject.name, "training": subject.spec.category, "baseline": subject.name == baseline}
        model |= {name: summary.get(name) for name in ("accuracy", "ece")}
        for entry in plan.entries:
            if result := _saved(plan.result_path(subject, entry)):
                detector = {
                    "detector": entry.label,
                    "settings": json.dumps(result["settings"]),
                    "seed": plan.study.seed,
                }
                for split, values in zip(plan.splits.ood, result["metrics"], strict=True):
                    hashes = {"id_split": f"id-{plan.splits.id_hash}", "ood_split": f"ood-{split.hash}"}
                    rows.append(
                        model | detector | values | hashes | {"dataset": split.name, "category": split.category}
                    )
    return pd.DataFrame(rows, columns=list(COLUMNS))


def _record(plan: Plan, failures: Failures) -> dict[str, Any]:
    summaries = {subject: _saved(plan.result_path(subject, None)) for subject in plan.subjects}
    models = {subject.name: _model_record(plan, subject) | summary for subject, summary in summaries.items() if summary}
    return {
        "name": plan.study.name,
        "versions": versions(),
        "study": plan.study.model_dump(exclude_none=True, warnings=False),
        "tuned": plan.splits.ood_val is not None,
        "splits": [
            {"name": split.name, "category": split.category, "images": len(split.images), "hash": split.hash}
            for split in plan.splits.all
        ],
        "doubts": plan.doubts,
        "unreadable": sorted({name for model in models.values() for name in model.pop("unreadable")}),
        "models": models,
        "failures": [
            {"model": subject.name, "detector": entry.label, "reason": reason}
            for subject in plan.subjects
            for entry in plan.pending(subject)
            if (reason := failures.get((subject.name, entry.label), failures.get((subject.name, None)))) is not None
        ],
    }


def _model_record(plan: Plan, subject: StudyModel) -> dict[str, Any]:
    """A resumed study may have been made with several environments."""
    results = [result for entry in plan.entries if (result := _saved(plan.result_path(subject, entry)))]
    return {
        "key": subject.key,
        "layers": subject.layers,
        "warnings": sorted({note for result in results for note in result["warnings"]}),
        "made_with": list({str(result["made_with"]): result["made_with"] for result in results}.values()),
    }


def _write(outcome: Outcome, out: Path) -> None:
    write_results(out / "results.csv", outcome.results)
    write_csv(out / "failures.csv", ("model", "detector", "reason"), (list(each.values()) for each in outcome.failures))
    with replacing(out / RECORD) as draft:
        record = outcome.record | {"results_sha256": file_digest(out / "results.csv")}
        # JSON has no NaN, which Python would write.
        plain = json.loads(json.dumps(record, default=_described), parse_constant=lambda _: None)
        draft.write_text(json.dumps(plain, indent=1))
    write_report(outcome.results, out / "report.html", plain)


def _described(value: object) -> str:
    return str(value) if isinstance(value, Path) else getattr(value, "__qualname__", type(value).__qualname__)
