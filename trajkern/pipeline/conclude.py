"""Takes statistics and held-out rows to a head, a detector and a calibration. Updates and distributed fits end here."""

from collections.abc import Iterable
from dataclasses import replace

import torch

from trajkern.core.activations import Activations, as_head
from trajkern.core.errors import MissingInputError
from trajkern.detectors import Detector, Fitting
from trajkern.detectors.framework.learner import Learner
from trajkern.models import Recorder
from trajkern.models.precision import autocast
from trajkern.pipeline.calibration import Calibration
from trajkern.pipeline.class_calibration import ClassCalibration, predicted_columns
from trajkern.pipeline.head import FitHead, Head, HeadChooser
from trajkern.pipeline.origins import ExplanationData, find_transitions, surprise_terms
from trajkern.pipeline.promise import Promise
from trajkern.pipeline.rounding import calibration_scores, relative_error
from trajkern.pipeline.state import Fit, PipelineState, check_can_go_on, reads_head, trimmed
from trajkern.splitting.held_rows import HeldRows

_NO_PREDICTIONS = (
    "per_class=True needs a predicted class for each input, but there are no logits: "
    "pass labels and let Scorer fit a head, or leave per_class out"
)


def output_logits(head: Head, acts: Activations) -> torch.Tensor | None:
    """Returns the logits that a scorer predicts from, for rows that `head` has been applied to."""
    return acts.logits if head.path is None else head.path.log_probabilities(acts)


def calibrated(
    recorder: Recorder, detector: Detector, head: Head, chunks: Iterable[Activations], promise: Promise
) -> tuple[Calibration, list[torch.Tensor]]:
    """Scores calibration rows that have the head's logits, and returns their surprise terms too."""
    scores, surprise, columns, class_count = [], [], [], 0
    dtypes = (weight.dtype for weight in recorder.model.parameters() if weight.is_floating_point())
    with autocast(recorder.precision, recorder.device):
        error = relative_error(next(dtypes, torch.float32), recorder.device) if recorder._has_model else None
    for rows in chunks:
        scores.append(calibration_scores(detector, rows, error))
        if (transitions := find_transitions(detector)) is not None:
            surprise.append(surprise_terms(transitions, rows))
        if promise.per_class:
            if (logits := output_logits(head, rows)) is None:
                raise MissingInputError(_NO_PREDICTIONS)
            class_count = max(logits.shape[1], 2 if head.classes is None else 1)
            columns.append(predicted_columns(logits, class_count))
    if promise.per_class:
        return ClassCalibration(torch.cat(scores), torch.cat(columns), class_count, promise.confidence), surprise
    return Calibration(torch.cat(scores), promise.confidence), surprise


def check_will_predict(promise: Promise, fit_head: FitHead, first: Activations) -> None:
    """Refuses `per_class` as soon as the first training rows show that there will be no head."""
    if promise.per_class and first.logits is None and (first.labels is None or fit_head is False):
        raise MissingInputError(_NO_PREDICTIONS)


def check_has_logits(detector: Detector, head: Head, first: Activations) -> None:
    if reads_head(detector) and head.fitted is None and first.logits is None:
        raise MissingInputError(
            f"{detector.name} needs logits, but the model has no head: pass labels and let Scorer fit one"
        )


def conclude(
    recorder: Recorder,
    learner: Learner[Detector],
    fitting: Fitting,
    chooser: HeadChooser,
    fit_head: FitHead,
    first: Activations,
    held: tuple[HeldRows, HeldRows | None],
    origins: ExplanationData,
    rows_read: int,
    promise: Promise,
    earlier: Head | None = None,
) -> Fit:
    """Chooses the head, finishes the learner and calibrates. The caller adds the report.

    `fitting` is the learner's, with the model's own head. `first` holds some training rows, and `held` the rows for
    calibration and for the detector. `earlier` is the head before an update.
    """
    detector, device = learner.root, recorder.scoring_device
    chooser.has_model = recorder._has_model
    head = chooser.choose(lacks_weights="head" in detector.inputs and fitting.head is None, earlier=earlier).to(device)
    check_can_go_on(detector, fit_head, "be fitted in parts", head)
    check_has_logits(detector, head, first)
    if head.fitted is not None:
        fitting.head = as_head(head.fitted)
    fitting.head_is_fitted = head.fitted is not None

    def with_logits(rows: Activations) -> Activations:
        return head.apply(rows.replace(labels=None).to(device))

    calibration_rows, val = held
    state = learner.finish(with_logits(val.rows) if val else None, with_logits(first))
    detector.mark_fitted(learner.layout, device)
    calibration, surprise = calibrated(recorder, detector, head, [with_logits(calibration_rows.rows)], promise)
    kept = PipelineState(
        replace(state, val=val and trimmed(val, detector, head, fit_head, promise)),
        chooser.statistics.state_dict(),
        trimmed(calibration_rows, detector, head, fit_head, promise),
        rows_read,
    )
    return Fit(head, detector, calibration, origins.with_surprise(surprise), state=kept)
