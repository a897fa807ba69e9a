"""Replaces the calibration set of a fit."""

import logging
from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace
from typing import Any

from trajkern.core.data_names import CALIBRATION_DATA
from trajkern.detectors.framework.fit_state import keeping_random
from trajkern.detectors.framework.learner import compacted_like
from trajkern.input_checks import InputProfiler
from trajkern.io.store import ActivationStore
from trajkern.models import Recorder
from trajkern.pipeline.assumptions import warn_of_augmentation, warn_of_dependence, warn_of_overlap
from trajkern.pipeline.calibration import Calibration
from trajkern.pipeline.conclude import calibrated
from trajkern.pipeline.head import FitHead
from trajkern.pipeline.leaks import share_learned
from trajkern.pipeline.promise import Promise
from trajkern.pipeline.record import Recording
from trajkern.pipeline.split import most_calibration_rows
from trajkern.pipeline.state import Fit, extra_fields, sample_of

_log = logging.getLogger("trajkern")


def recalibrate(
    recorder: Recorder,
    earlier: Fit,
    batches: Iterable[Any],
    rate: float,
    fit_head: FitHead,
    progress: bool,
    profiler: InputProfiler,
    promise: Promise,
) -> Fit:
    """Returns the fit with the same head and detector, calibrated on `batches`, which stand for all its data."""
    detector, head, state, report = earlier.detector, earlier.head, earlier.state, earlier.report
    states = promise.per_class and head.path is not None
    with closing(Recording(recorder, detector, states=states, names=False, progress=progress)) as recording:
        rows = ActivationStore(recording.read(batches, "val", profiler, to_calibrate=True))
        chunks = (recording.perturbed(chunk, head.fitted) for chunk in head.apply_all(rows, recorder.scoring_device))
        calibration, surprise = calibrated(recorder, detector, head, chunks, promise)
        calibration.check_size(rate, "pass more of them")

    if state is not None:
        also = extra_fields(detector, fit_head, promise)
        compact = (compacted_like(detector, state.calibration.rows, chunk, also) for chunk in rows)
        total = rows.rows if state.detector.by_val else state.calibration.total
        most = most_calibration_rows(rate, promise, detector.makes_heat_maps)
        held = sample_of(compact, rows.rows, total, most, keeping_random(state.detector.seed))
        state = replace(state, calibration=held)
    leaked = share_learned(detector, rows, rows.rows, report.train_rows if report else 0)
    warn_of_overlap(leaked, rate, CALIBRATION_DATA)
    _tell_if_mostly_flagged(earlier.calibration, calibration, rate)
    warn_of_dependence(rows, rows.rows, promise)
    warn_of_augmentation(None, batches, rate, "the loader")
    return Fit(
        head,
        detector,
        calibration,
        earlier.evidence and earlier.evidence.with_surprise(surprise),
        report and replace(report, calibrated_on_val=True, also_calibrated_on_train=False, recalibrated=True),
        state,
    )


def _tell_if_mostly_flagged(earlier: Calibration | None, new: Calibration, rate: float) -> None:
    """Logs a notice, and keeps no caution, since data that was flagged may well be meant as the new normal."""
    if earlier is None:
        return
    share = float((earlier.p_value(new.scores) <= rate).float().mean())
    if share > (1 + rate) / 2:
        _log.warning(
            f"The earlier threshold flagged {share:.0%} of the new calibration data, and such inputs will now pass. "
            "If they are not in distribution, calibrate again on some that are."
        )
