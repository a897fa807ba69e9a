"""Takes a fitted scorer's detector, head and calibration through an update with more rows."""

import math
from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

from trajkern.core.cautions import caution
from trajkern.core.errors import CalibrationError, CalibrationWarning, NotUpdatableError
from trajkern.core.sampling import Reservoir
from trajkern.core.seeds import SeedStream
from trajkern.detectors import Fitting
from trajkern.detectors.framework.batch import check_layout
from trajkern.detectors.framework.fit_state import val_purpose
from trajkern.detectors.framework.fitter import SAMPLE_ROWS
from trajkern.detectors.framework.learner import Learner, check_label_types, compacted_like, nearest_learned
from trajkern.detectors.framework.updating import warn_of_left_out
from trajkern.input_checks import InputProfiler
from trajkern.io.store import ActivationStore
from trajkern.models import Recorder
from trajkern.pipeline.assumptions import (
    PASS_VAL,
    warn_of_augmentation,
    warn_of_dependence,
    warn_of_overlap,
    warn_of_trained_model,
)
from trajkern.pipeline.conclude import conclude
from trajkern.pipeline.coverage import COMPARED_ROWS, warn_if_val_lacks_new_data
from trajkern.pipeline.head import FitHead, HeadChooser
from trajkern.pipeline.head_statistics import MAX_WIDTH, HeadStatistics
from trajkern.pipeline.leaks import share_learned
from trajkern.pipeline.origins import RowOrigins
from trajkern.pipeline.promise import Promise, check_sample_count
from trajkern.pipeline.record import Recording
from trajkern.pipeline.split import CALIBRATION_SHARE, most_calibration_rows, warn_of_lone_classes
from trajkern.pipeline.state import Fit, extra_fields, needs_head
from trajkern.splitting.duplicates import NOTABLE_SHARE
from trajkern.splitting.held_rows import HeldRows, labels_of
from trajkern.splitting.overlap import Overlap
from trajkern.splitting.update import Purpose, UpdateSplit

_LARGEST_SHARE = 0.38
"""With the detector's own rows, this holds out half of the new ones, as a fit does where there are few."""
_TOLERANCE = 0.1
"""Rows that no calibration row stands for may make up this much of the rate. At worst, each is a false alarm."""


def run_update(
    recorder: Recorder,
    earlier: Fit,
    train: Iterable[Any],
    val: Iterable[Any] | None,
    rate: float,
    fit_head: FitHead,
    progress: bool,
    profiler: InputProfiler,
    promise: Promise,
) -> Fit:
    """Returns a fit that has learned `train` too, and leaves `earlier` as it is. The arguments are `run_pipeline`'s."""
    detector, state, report = earlier.detector, earlier.state, earlier.report
    assert state is not None
    assert report is not None
    assert earlier.evidence is not None
    seed, by_val = state.detector.seed, state.detector.by_val
    if by_val and val is None:
        raise CalibrationError(
            f"{detector.name} learns what is in distribution from the calibration data alone: {PASS_VAL}"
        )
    statistics = HeadStatistics.from_state_dict(state.head, recorder.scoring_device)
    if earlier.head.fitted is not None and statistics.moments is None:
        raise NotUpdatableError(f"a head on over {MAX_WIDTH:,} features cannot go on learning: call fit with all rows")
    chooser = HeadChooser(fit_head, seed, progress, closed_form=True, statistics=statistics)
    chooser.announces = earlier.head.fitted is None
    known = state.head["labels"] or state.detector.labels or [None]
    origins, most = RowOrigins(detector), most_calibration_rows(rate, promise, detector.makes_heat_maps)
    also = extra_fields(detector, fit_head, promise)
    compact = partial(compacted_like, detector, state.calibration.rows, also=also)

    with closing(Recording(recorder, detector, states=False, names=origins.has_bank, progress=progress)) as recording:
        val_rows = None if val is None else ActivationStore(recording.read(val, "val", profiler))
        overlap = val_rows and Overlap(val_rows, val_rows.rows)
        chunks = recording.read(train, "train", profiler)
        first = next(chunks)
        check_layout(earlier.head.apply(first[:1]), detector.layout)
        check_label_types(known, labels_of(first))

        fitting = Fitting(recorder.head, recorder.final_norm, seed, progress, device=recorder.scoring_device)
        learner = Learner(detector, state.detector, first, fitting)
        purposes = [_calibration_purpose(state.calibration, rate, promise, len(known), most)]
        purposes += [val_purpose(state.detector.val)] if state.detector.val else []
        split = UpdateSplit(
            purposes,
            [compact(chunk) for chunk in val_rows] if val_rows else None,
            compact,
            partial(nearest_learned, detector),
            known,
            (seed, SeedStream.UPDATE, state.rows_read),
        )
        sample = (
            Reservoir(COMPARED_ROWS, (seed, SeedStream.UPDATE), take_lone=True) if val_rows and not by_val else None
        )
        for rows in split.rest(chain([first], chunks), by_val=by_val):
            for collector in filter(None, [chooser, origins, learner, overlap, sample]):
                collector.add(rows)

    held = split.held[0], split.held[1] if state.detector.val else None
    _check_size(state.calibration, held[0], split, rate, val is not None, promise, most)
    evidence = earlier.evidence.joined(origins.finish(recording.names, []), state.rows_read)
    # Held-out rows lose the model's logits once a detector reads a fitted head's.
    stays = earlier.head if earlier.head.fitted is None or needs_head(detector, promise) else None
    rows_read = state.rows_read + split.rows_read
    sample_rows = first[:SAMPLE_ROWS]
    fit = conclude(
        recorder, learner, fitting, chooser, fit_head, sample_rows, held, evidence, rows_read, promise, stays
    )
    assert fit.state is not None

    report = replace(
        report,
        train_rows=fitting.rows if detector.reads_all_of_train else 0,
        detector_val_rows=len(held[1].rows) if held[1] else 0,
        duplicates_left_out=report.duplicates_left_out + split.left_out,
        updates=report.updates + 1,
    ).with_calibration_from(val=val is not None, train=split.held_from_train > 0)

    # Say why the rate may not hold.
    warn_of_left_out(split)
    _warn_of_unrepresented(split, rate)
    if sample and sample.rows_seen and split.used_val is not None and not split.uncovered_share:
        warn_if_val_lacks_new_data(earlier, sample.split()[0], split.used_val, split.weight_in_val, rate)
    if split.held_from_train and report.model_has_head and (fit.head.fitted is None or chooser.model_predicts_labels):
        warn_of_trained_model(rate)
    if val is None or not report.calibrated_on_val or report.also_calibrated_on_train:
        warn_of_lone_classes(statistics.agreement.label_counts, rate)
    if val_rows and overlap and split.rows_read > split.left_out:
        warn_of_overlap(overlap.share() or share_learned(fit.detector, val_rows, val_rows.rows, fitting.rows), rate)
    warn_of_dependence([held[0].rows], len(held[0].rows), promise)
    warn_of_augmentation(train, val, rate)
    return fit._replace(report=report, state=replace(fit.state, detector=replace(fit.state.detector, by_val=by_val)))


def _calibration_purpose(held: HeldRows, rate: float, promise: Promise, classes: int, most: int) -> Purpose:
    share = min(_LARGEST_SHARE, max(CALIBRATION_SHARE, 2 * promise.samples_wanted(rate, classes) / held.total))
    return Purpose(held, most, share, _TOLERANCE * rate)


def _check_size(
    before: HeldRows, after: HeldRows, split: UpdateSplit, rate: float, has_val: bool, promise: Promise, most: int
) -> None:
    """Refuses or warns where the earlier calibration rows had to be thinned to match few new ones."""
    wanted = min(before.share, most / after.total) * split.rows_read
    cause = "val is small for" if has_val else "only so many can be held out of"
    advice = (
        f"the calibration samples must stand for old and new data in proportion, and {cause} the "
        f"{split.rows_read:,} new ones. To keep more, {PASS_VAL} with {max(2, math.ceil(2 * wanted)):,} fresh samples "
        "that are drawn like the new data"
    )
    check_sample_count(len(after.rows), rate, advice, promise)
    if len(after.rows) < len(before.rows) / 2:
        caution(
            f"the calibration set shrank from {len(before.rows):,} to {len(after.rows):,} samples, so the share of "
            f"false alarms is less certain: {advice}. Or call calibrate with samples of all the data",
            CalibrationWarning,
        )


def _warn_of_unrepresented(split: UpdateSplit, rate: float) -> None:
    if split.uncovered_share:
        caution(
            f"val has no sample of classes that make up {split.uncovered_share:.0%} of the new data, so false alarms "
            f"may exceed {100 * rate:g}%. Call calibrate with samples of all the classes",
            CalibrationWarning,
        )
    if split.repeated_share > NOTABLE_SHARE:
        caution(
            f"about {split.repeated_share:.0%} of the new samples duplicate ones that were learned before, so none of "
            f"those calibrate. If they differ from the rest, false alarms may exceed {100 * rate:g}%: {PASS_VAL}",
            CalibrationWarning,
        )
