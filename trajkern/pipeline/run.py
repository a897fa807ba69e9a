"""Takes a model, a detector and the user's images through the stages of a fit."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

from trajkern.core.activations import Activations
from trajkern.detectors import Detector
from trajkern.detectors.framework.fit_state import FitState, keeping_random, obstacle_to_updating
from trajkern.detectors.framework.fitting import MAX_VAL_ROWS
from trajkern.detectors.methods.closed_form import GatedRidge
from trajkern.input_checks import InputProfiler
from trajkern.io.store import ActivationStore
from trajkern.models import Recorder
from trajkern.pipeline.assumptions import warn_of_augmentation, warn_of_dependence, warn_of_trained_model
from trajkern.pipeline.conclude import calibrated, check_has_logits, check_will_predict
from trajkern.pipeline.head import FitHead, HeadChooser
from trajkern.pipeline.head_statistics import HeadStatistics
from trajkern.pipeline.origins import RowOrigins
from trajkern.pipeline.promise import ON_AVERAGE, Promise
from trajkern.pipeline.record import Recording
from trajkern.pipeline.report import FitReport
from trajkern.pipeline.split import Splits, most_calibration_rows
from trajkern.pipeline.state import Fit, PipelineState, compacted_for, reads_head, sample_of


def run_pipeline(
    recorder: Recorder,
    detector: Detector,
    train: Iterable[Any],
    val: Iterable[Any] | None,
    rate: float | None,
    fit_head: FitHead,
    seed: int,
    progress: bool,
    profiler: InputProfiler | None = None,
    promise: Promise = ON_AVERAGE,
) -> Fit:
    """Fits `detector` in place, reading the batches of `train` and `val` once each and in bounded memory.

    `rate` is the false-alarm rate. If it is None, no rows are held out to calibrate, and nothing is kept for an update.
    The other arguments are those of `Scorer`.

    With one detector there is nothing to select. `tune` and the study have `select.py` in place of steps 4 and 5.
    """
    detector.check_required_settings()  # before the long work
    splits = Splits(rate, "val" in detector.inputs, seed, promise, detector.makes_heat_maps)
    may_go_on = rate is not None and fit_head != "path" and obstacle_to_updating(detector) is None
    closed_form = isinstance(detector, GatedRidge)
    statistics = HeadStatistics(with_moments=(may_go_on or closed_form) and fit_head not in (False, "path"))
    chooser = HeadChooser(fit_head, seed, progress, closed_form=closed_form, statistics=statistics)
    chooser.has_model = recorder._has_model
    origins = RowOrigins(detector)
    recording = Recording(recorder, detector, states=chooser.reads_states, names=origins.has_bank, progress=progress)
    with closing(recording):
        # Record and split val. It comes first, so that too small a val is refused before the long work.
        if val is not None:
            val_rows = ActivationStore()
            for chunk in recording.read(val, "val", profiler):
                chooser.note_label_range(chunk)
                val_rows.add(chunk)
            splits.divide_val(val_rows)

        # Record and split train. Only its first chunk is read here, which makes the model's structure known.
        collectors = [chooser.add, origins.add, recording.discard_images]
        train_chunks = recording.read(train, "train", profiler)
        check_will_predict(promise, fit_head, start := next(train_chunks))
        rest = training_pass(chain([start], train_chunks), splits, collectors)
        first = next(rest)
        options: dict[str, Any] = {"final_norm": recorder.final_norm, "seed": seed, "progress": progress}
        streams = detector.reads_all_of_train and not reads_head(detector)

        # Choose the head, and fit the detector.
        if streams:
            # The detector need not wait for the head, so it learns as the model runs, and no rows are stored.
            # It reads `splits.val` only after the last training row, by when the list has been filled.
            # Logits that a fitted head will replace are hidden from it.
            chunks = (rows.replace(logits=None) if fit_head else rows for rows in chain([first], rest))
            detector.fit(chunks, splits.val, **options)
            head = chooser.choose()
        else:
            stored = finish_pass(first, rest, [detector], splits, chooser)
            head = chooser.choose(lacks_weights="head" in detector.inputs and recorder.head is None)
            check_has_logits(detector, head, first)
            fit_val = [
                recording.perturbed(rows, head.fitted) for rows in head.apply_all(splits.val, recorder.scoring_device)
            ]
            detector.fit(
                head.apply_all(stored, recorder.scoring_device), fit_val, head.fitted or recorder.head, **options
            )
        # The scorer keeps this, with rows that a new head can be applied to. Its detector must not learn without it.
        learned: FitState | None = vars(detector).pop("_fit_state", None)
        if rate is None:
            return Fit(head.to(recorder.scoring_device), detector)

        # Calibrate on rows that neither the head nor the detector has seen.
        with_logits = head.apply_all(splits.calibration, recorder.scoring_device)
        calibration, surprise = calibrated(
            recorder, detector, head, (recording.perturbed(rows, head.fitted) for rows in with_logits), promise
        )

    # Say why the rate may not hold.
    has_head = first.logits is not None
    if val is None and has_head and (head.fitted is None or chooser.model_predicts_labels):
        warn_of_trained_model(rate)
    splits.check_overlap()
    warn_of_dependence(splits.calibration, len(calibration), promise)
    warn_of_augmentation(train, val, rate)

    fitted_rows = splits.train_rows if detector.reads_all_of_train else 0
    report = FitReport(fitted_rows, sum(map(len, splits.val)), val is not None, splits.duplicates_left_out, has_head)
    state = None
    if may_go_on and learned is not None:
        if not streams and head.classes is not None:  # the detector was given columns for labels
            classes = head.classes.tolist()
            learned = replace(learned, labels=[classes[column] for column in learned.labels])
        compact = partial(compacted_for, detector, head, fit_head, promise)
        most = most_calibration_rows(rate, promise, detector.makes_heat_maps)
        state = _kept(learned, statistics, splits, compact, len(calibration), most)
    return Fit(
        head.to(recorder.scoring_device),
        detector,
        calibration,
        origins.finish(recording.names, surprise),
        report,
        state,
    )


def _kept(
    learned: FitState,
    head: HeadStatistics,
    splits: Splits,
    compact: Callable[[Activations], Activations],
    count: int,
    most: int,
) -> PipelineState:
    """Returns what an update needs, with at most `most` of the `count` calibration rows."""
    val_count, random = sum(map(len, splits.val)), keeping_random(learned.seed)
    total = splits.rows_read if splits.is_finished else count + val_count
    val = sample_of(map(compact, splits.val), val_count, total, MAX_VAL_ROWS, random) if val_count else None
    calibration = sample_of(map(compact, splits.calibration), count, total, most, random)
    learned = replace(learned, val=val, by_val=not splits.is_finished)
    return PipelineState(learned, head.state_dict(), calibration, splits.rows_read)


def training_pass(
    chunks: Iterable[Activations], splits: Splits, collectors: Sequence[Callable[[Activations], None]]
) -> Iterator[Activations]:
    """Yields the rows to fit on, and hands each chunk of them to every collector first.

    This is the one pass over the training data. `splits` holds the other rows once it has ended. It is a generator
    because `Detector.fit` pulls its rows.
    """
    for chunk in chain(chunks, [None]):
        for rows in splits.finish() if chunk is None else splits.add(chunk):
            for collect in collectors:
                collect(rows)
            yield rows


def finish_pass(
    first: Activations, rest: Iterator[Activations], detectors: Sequence[Detector], splits: Splits, chooser: HeadChooser
) -> Iterable[Activations]:
    """Runs as much more of a training pass as is needed, and returns the rows that the detectors will read.

    A detector that does not learn from the training rows reads only the first chunk, for its widths.
    """
    if any(detector.reads_all_of_train for detector in detectors):
        return ActivationStore(chain([first], rest))
    if splits.holds_out or chooser.wants_more:
        deque(rest, maxlen=0)
    return [first]
