"""Copies each image's scores from the cache to a study's folder, where the report and the user find them."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from trajkern.io.atomic import replacing
from trajkern.io.tables import write_csv
from trajkern.study.config.detectors import StudyDetector
from trajkern.study.config.digests import digest
from trajkern.study.config.models import StudyModel
from trajkern.study.running.plan import Plan

FOLDER = "scores"
_LONGEST_NAME = 100


def scores_name(plan: Plan, model: StudyModel, detector: StudyDetector, result: dict[str, Any]) -> str:
    """Returns the file's path in the study's folder. It has the content's hash, so an older table keeps its own."""
    title = re.sub(r"[^A-Za-z0-9.+]+", "-", f"{model.name} {detector.label}").strip("-.+")[:_LONGEST_NAME]
    content = digest(result["scores"], [split.name for split in plan.splits.ood])
    return f"{FOLDER}/{title}-seed{plan.study.seed}-{content[:8]}.npz"


def write_scores(plan: Plan, out: Path) -> None:
    """Writes a file for each model, detector and seed that has a result, and images.csv, which names their rows."""
    (out / FOLDER).mkdir(exist_ok=True)
    names = {f"ood{number}": f"ood/{split.name}" for number, split in enumerate(plan.splits.ood)}
    for seeded in plan.for_each_seed:
        for model, detector, result in seeded.results():
            if not (path := out / scores_name(seeded, model, detector, result)).is_file():
                scores: dict[str, Any] = seeded.load_scores(model, detector)
                with replacing(path) as draft:
                    np.savez(draft, **{names.get(name, name): values for name, values in scores.items()})
    if summary := next(filter(None, (plan.load_result(model, None) for model in plan.models)), None):
        sets = zip(("id", *names.values()), (plan.splits.test, *plan.splits.ood), summary["skipped_rows"], strict=True)
        rows = (
            (name, row, " ".join(map(str, key)) if isinstance(key, tuple) else key)
            for name, split, skipped in sets
            for row, key in enumerate(key for place, key in enumerate(split.images.keys) if place not in skipped)
        )
        write_csv(out / FOLDER / "images.csv", ("set", "row", "image"), rows)
