"""Takes a model, a detector and the user's images through the stages of a fit."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from itertools import chain
from typing import Any

import torch

from trajkern.core.activations import Activations
from trajkern.core.errors import MissingInputError
from trajkern.detectors import Detector
from trajkern.input_checks import InputProfiler
from trajkern.io.store import ActivationStore
from trajkern.models import Recorder
from trajkern.pipeline.assumptions import warn_of_augmentation, warn_of_trained_model
from trajkern.pipeline.calibration import Calibration
from trajkern.pipeline.head import FitHead, Head, HeadChooser
from trajkern.pipeline.origins import ExplanationData, RowOrigins, find_transitions, surprise_terms
from trajkern.pipeline.record import Recording
from trajkern.pipeline.report import FitReport
from trajkern.pipeline.rounding import calibration_scores, relative_error
from trajkern.pipeline.split import Splits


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
) -> tuple[Head, Calibration | None, ExplanationData | None, FitReport | None]:
    """Fits `detector` in place, reading the batches of `train` and `val` once each and in bounded memory.

    It returns the head, the calibration, what explanations need, and the split's sizes. `rate` is the false-alarm
    rate. If it is None, no rows are held out to calibrate, and the last three results are None. The other arguments
    are those of `Scorer`.

    With one detector there is nothing to select. `tune` and the study have `select.py` in place of steps 4 and 5.
    """
    splits = Splits(rate, "val" in detector.inputs, seed)
    chooser = HeadChooser(fit_head, seed, progress)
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
        rest = training_pass(recording.read(train, "train", profiler), splits, collectors)
        first = next(rest)
        options: dict[str, Any] = {"final_norm": recorder.final_norm, "seed": seed, "progress": progress}
        needs_head = bool(detector.inputs & {"logits", "head"})

        # Choose the head, and fit the detector.
        if detector.reads_all_of_train and not needs_head:
            # The detector need not wait for the head, so it learns as the model runs, and no rows are stored.
            # It reads `splits.val` only after the last training row, by when the list has been filled.
            detector.fit(chain([first], rest), splits.val, **options)
            head = chooser.choose()
        else:
            stored = finish_pass(first, rest, [detector], splits, chooser)
            head = chooser.choose(lacks_weights="head" in detector.inputs and recorder.head is None)
            if needs_head and head.fitted is None and first.logits is None:
                raise MissingInputError(
                    f"{detector.name} needs logits, but the model has no head: pass labels and let Scorer fit one"
                )
            fit_val = [recording.perturbed(rows, head.fitted) for rows in head.apply_all(splits.val, recorder.device)]
            detector.fit(head.apply_all(stored, recorder.device), fit_val, head.fitted or recorder.head, **options)
        if rate is None:
            return head.to(recorder.device), None, None, None

        # Calibrate on rows that neither the head nor the detector has seen.
        scores, surprise = [], []
        dtypes = (weight.dtype for weight in recorder.model.parameters() if weight.is_floating_point())
        error = relative_error(next(dtypes, torch.float32), recorder.device)
        for chunk in head.apply_all(splits.calibration, recorder.device):
            rows = recording.perturbed(chunk, head.fitted)
            scores.append(calibration_scores(detector, rows, error))
            if (transitions := find_transitions(detector)) is not None:
                surprise.append(surprise_terms(transitions, rows))

    # Say why the rate may not hold.
    has_head = first.logits is not None
    if val is None and has_head and (head.fitted is None or chooser.model_predicts_labels):
        warn_of_trained_model(rate)
    splits.check_overlap()
    warn_of_augmentation(train, val, rate)

    fitted_rows = splits.train_rows if detector.reads_all_of_train else 0
    report = FitReport(fitted_rows, sum(map(len, splits.val)), val is not None, splits.duplicates_left_out, has_head)
    return head.to(recorder.device), Calibration(torch.cat(scores)), origins.finish(recording.names, surprise), report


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
