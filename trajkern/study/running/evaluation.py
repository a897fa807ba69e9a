"""Fits, tunes and tests a group of detectors on one model's cached activations."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import torch

from trajkern.core import metrics
from trajkern.data.masks import read_mask
from trajkern.detectors import Detector, score_together
from trajkern.detectors.framework.detector_base import readings_of
from trajkern.detectors.methods.patches import Patches
from trajkern.models.readings import MapReading
from trajkern.pipeline.select import best_of_each_family, fit_candidates, rank_candidates
from trajkern.study.config.detectors import StudyDetector
from trajkern.study.config.splits import Split
from trajkern.study.running.costs import milliseconds, saved_bytes
from trajkern.study.running.model_runner import ModelRunner
from trajkern.study.running.summaries import predictions


def tune_detectors(runner: ModelRunner, given: Sequence[StudyDetector]) -> dict[StudyDetector, Detector | Exception]:
    """Returns each detector fitted with the settings of best validation AUROC, or the error that stopped its fit."""
    splits, seed = runner.plan.splits, runner.plan.study.seed
    candidates = [each for n, detector in enumerate(given) for each in detector.candidates(runner.model.std, n)]
    readings = readings_of(each.detector for each in candidates)
    train = runner.rows(splits.train, [reading for reading in readings if isinstance(reading, MapReading)])
    val = runner.rows(splits.val, [reading for reading in readings if not reading.awaits_fit])
    fitted, errors = fit_candidates(candidates, train, val, *runner.structure, seed, progress=False)
    if splits.ood_val is not None and len(fitted) > len({each.family for each in fitted}):
        scores = [_scores(runner, split, [each.detector for each in fitted]) for split in (splits.val, splits.ood_val)]
        fitted = list(rank_candidates(fitted, scores[0], scores[1]))
    failed: dict[StudyDetector, Detector | Exception] = {given[each.family]: errors[each] for each in errors}
    return failed | {given[each.family]: each.detector for each in best_of_each_family(fitted)}


def evaluate_detectors(runner: ModelRunner, detectors: Sequence[Detector]) -> list[dict[str, Any]]:
    """Returns each fitted detector's settings, its scores, its costs, and its metrics in percent on each OOD set."""
    splits, study = runner.plan.splits, runner.plan.study
    id_scores, (_, correct) = _scores(runner, splits.test, detectors), predictions(runner)
    common = {} if correct is None else {"id_correct": correct}
    results: list[dict[str, Any]] = [
        {"settings": each.changed_settings, "metrics": [], "scores": common | {"id": on_id}}
        for each, on_id in zip(detectors, id_scores, strict=True)
    ]
    for number, split in enumerate(splits.ood):
        ood_scores = _scores(runner, split, detectors)
        for detector, result, on_id, on_ood in zip(detectors, results, id_scores, ood_scores, strict=True):
            values = asdict(metrics.evaluate(on_id, on_ood))
            intervals = metrics.bootstrap(on_id, on_ood, study.bootstrap, study.seed) if study.bootstrap else {}
            for name, (low, high) in intervals.items():
                values |= {f"{name}_low": low, f"{name}_high": high}
            if correct is not None:
                values["auroc_correct_ood"] = _auroc(on_id[correct], on_ood)
                values["auroc_incorrect_ood"] = _auroc(on_id[~correct], on_ood)
                values["auroc_correct_incorrect"] = _auroc(on_id[correct], on_id[~correct])
            if split.masks and isinstance(detector, Patches):
                values |= _pixel_metrics(runner, split, detector)
            result["metrics"].append({name: 100 * value for name, value in values.items()})
            result["scores"][f"ood{number}"] = on_ood
    return [result | {"costs": _costs(runner, each)} for each, result in zip(detectors, results, strict=True)]


def _costs(runner: ModelRunner, detector: Detector) -> dict[str, float | None]:
    """Times the detector alone, so that a component that several share counts in full for each."""
    readings = detector.readings
    batch = next(runner.rows(runner.plan.splits.test, readings))[: runner.batch_size]
    forward = runner.pass_milliseconds()
    return {
        "score_ms": milliseconds(lambda: detector.score(batch), runner.device) / len(batch),
        "extra_ms": max(0.0, runner.pass_milliseconds(readings) - forward),
        "extra_passes": sum(reading.passes for reading in readings),
        "forward_ms": forward,
        "size_bytes": saved_bytes(detector),
    }


def _pixel_metrics(runner: ModelRunner, split: Split, detector: Patches) -> dict[str, float]:
    """Measures over the pixels of the ID test images and of `split` together, at the size of the model's input."""
    chunks = (rows for each in (runner.plan.splits.test, split) for rows in runner.rows(each, detector.readings))
    heat_maps = np.concatenate([detector.heat_map(rows).cpu().numpy() for rows in chunks])
    unreadable = set(runner.cache().unreadable(split))
    files = [mask for key, mask in zip(split.images.keys, split.masks or (), strict=True) if str(key) not in unreadable]
    masks = np.zeros(heat_maps.shape, bool)
    masks[-len(files) :] = [read_mask(file, heat_maps.shape[1:]) for file in files]
    return {"pixel_auroc": metrics.pixel_auroc(heat_maps, masks), "aupro": metrics.aupro(heat_maps, masks)}


def _scores(runner: ModelRunner, split: Split, detectors: Sequence[Detector]) -> list[np.ndarray]:
    runner.extract_missing(split, readings_of(detectors))
    chunks = [score_together(detectors, rows) for rows in runner.rows(split, readings_of(detectors))]
    if not chunks:
        raise ValueError(f"no image of {split.name} could be read")
    return [torch.cat(scores).cpu().double().numpy() for scores in zip(*chunks, strict=True)]


def _auroc(first: np.ndarray, second: np.ndarray) -> float:
    return metrics.auroc(first, second) if len(first) and len(second) else math.nan
