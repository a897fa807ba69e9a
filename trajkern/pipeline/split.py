"""The split stage divides the data three ways, so that nothing fitted has seen a calibration sample."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from trajkern.core.activations import Activations
from trajkern.core.cautions import CALIBRATE, PARTIAL_FIT, caution
from trajkern.core.data_names import data_name
from trajkern.core.errors import SmallDataWarning
from trajkern.core.seeds import SeedStream
from trajkern.detectors.framework.fitting import MAX_VAL_ROWS, val_hold_out
from trajkern.io.store import ActivationStore
from trajkern.pipeline.assumptions import PASS_VAL, warn_of_few_distinct_rows, warn_of_overlap, warn_of_runs
from trajkern.pipeline.promise import (
    ON_AVERAGE,
    Promise,
    check_class_counts,
    check_sample_count,
    needed_in_each,
    samples_needed,
)
from trajkern.splitting.held_rows import labels_of
from trajkern.splitting.hold_out import FEWEST_GROUPS, HoldOut
from trajkern.splitting.overlap import Overlap

CALIBRATION_SHARE = 0.2
_MAX_CALIBRATION_ROWS = 2500
_MAX_ROWS_WITH_CLASSES = 20_000
"""The limit must be set before the classes are known, and the rows wait in memory."""
_MAX_IMAGES_WITH_PATCHES = 100
"""Each takes about a megabyte, in memory and in a file that can be updated."""
_MARGIN_IN_CLASS = 1.5
"""A class keeps this multiple of its need, since some of its samples are predicted as another."""
_FEWEST_TO_STANDARDISE = 20
_TOLERATED_EXCESS = 0.2
"""This is a share of the rate. One fit's false alarms vary by as much, at a rate of 5% and 500 calibration rows."""
MORE_TRAIN = f"at most half of the data is held out, and never a class's last sample, so fit on more, or {PASS_VAL}"


def calibration_rows(rows: int, rate: float, promise: Promise = ON_AVERAGE, classes: int = 1) -> int:
    """Returns how many of the training rows to hold out for calibration."""
    wanted = max(promise.samples_wanted(rate, classes), round(CALIBRATION_SHARE * rows))
    return min(wanted, rows // 2, most_calibration_rows(rate, promise))


def calibration_hold_out(
    rate: float, seed: int, promise: Promise = ON_AVERAGE, labels: Collection[Any] = (), patches: bool = False
) -> HoldOut:
    """Returns the split that holds calibration rows out of the training rows. `labels` may grow until it finishes."""
    return HoldOut(
        lambda rows: calibration_rows(rows, rate, promise, len(labels)),
        most_calibration_rows(rate, promise, patches),
        (seed, SeedStream.CALIBRATION_FROM_TRAIN),
        fewest_groups=max(FEWEST_GROUPS, 2 * samples_needed(rate)),
    )


def check_rows(chunks: Iterable[Activations], rows: int, rate: float, advice: str, promise: Promise) -> int:
    """Refuses too few calibration rows before the head is known, and returns how many of them should be kept.

    The head will predict either the labels or what the model does, so `per_class` is refused only if both fall short.
    """
    if not promise.per_class:
        check_sample_count(rows, rate, advice, promise)
        return samples_needed(rate, promise.confidence)
    labels: Counter[Any] = Counter()
    predictions: Counter[int] = Counter()
    for chunk in chunks:
        labels.update(labels_of(chunk))
        if chunk.logits is not None:
            predictions.update(chunk.logits.argmax(1).tolist())
    if len(labels) > 1 and max(predictions.values(), default=0) < needed_in_each(predictions.values(), rate, promise):
        check_class_counts(labels.values(), rate, advice, promise)
    check_sample_count(rows, rate, advice, promise)
    counts = (labels if len(labels) > 1 else predictions).values()
    needed = needed_in_each(counts, rate, promise)
    smallest = min((count for count in counts if count >= needed), default=0)
    return math.ceil(rows * _MARGIN_IN_CLASS * needed / smallest) if smallest and len(counts) > 1 else rows


def warn_of_lone_rows(share: float, rate: float, advice: str) -> None:
    """Warns if too large a share of the rows are the only one of their class.

    That share estimates the share of new inputs that no calibration row represents (Good–Turing).
    """
    if share > _TOLERATED_EXCESS * rate:
        caution(
            f"{100 * share:.2g}% of train's samples are the only one of their class, and are never held out to "
            f"calibrate, so false alarms may exceed {100 * rate:g}% by about that much: {advice}",
            SmallDataWarning,
            until=[CALIBRATE, PARTIAL_FIT],
        )


def warn_of_lone_classes(label_counts: Counter[Any], rate: float) -> None:
    """Warns as `warn_of_lone_rows` does, given the number of rows that were learned of each class."""
    if label_counts:
        lone = sum(count == 1 for count in label_counts.values())
        warn_of_lone_rows(lone / label_counts.total(), rate, f"{PASS_VAL}, drawn like the inputs to come")


def most_calibration_rows(rate: float, promise: Promise = ON_AVERAGE, patches: bool = False) -> int:
    """Returns how many calibration rows may be held in memory. With `patches`, a row has every patch of its image."""
    if patches:
        return max(_MAX_IMAGES_WITH_PATCHES, 2 * samples_needed(rate, promise.confidence))
    most = _MAX_ROWS_WITH_CLASSES if promise.per_class else _MAX_CALIBRATION_ROWS
    return max(most, 5 * samples_needed(rate, promise.confidence))


class Splits:
    """This class separates the rows to fit on, the detector's `val` and the calibration rows.

    The last two come from the user's `val` where it has enough rows, and otherwise are held out of `train`.
    Duplicates stay on one side of each split.
    Call `divide_val` if there is a `val`, then `add` for each training chunk, and then `finish`.

    Args:
        rate: The false-alarm rate, or None to set no calibration rows aside.
        standardise: Whether the detector needs a `val` of its own.
        seed: The seed of the splits.
        promise: In what sense the rate is to hold.
        patches: Whether a row has every patch of its image, so that few can be held.
    """

    def __init__(
        self, rate: float | None, standardise: bool, seed: int, promise: Promise = ON_AVERAGE, patches: bool = False
    ) -> None:
        self._rate, self._seed, self._promise, self._patches = rate, seed, promise, patches
        self._labels: set[Any] = set()
        self.val: list[Activations] = []
        self.calibration: Iterable[Activations] = ()
        self._val_from_train = val_hold_out(seed) if standardise else None
        self._calibration_from_train = (
            None if rate is None else calibration_hold_out(rate, seed, promise, self._labels, patches)
        )
        self._overlap: Overlap | None = None
        self.rows_read = self.train_rows = 0
        self.is_finished = False
        self.duplicates_left_out = 0

    @property
    def holds_out(self) -> bool:
        """Returns whether any rows must come from `train`."""
        return bool(self._calibration_from_train or self._val_from_train)

    def divide_val(self, val: ActivationStore) -> None:
        """Calibrates on the user's `val`, less up to half of it for a detector that needs a `val` of its own."""
        if self._rate is None:
            self.val.append(Activations.concatenate(val))
            self._val_from_train = None
            return
        advice = f"pass a larger val, or none, to have them held out of {data_name('train')}"
        needed = check_rows(val, val.rows, self._rate, advice, self._promise)
        self.calibration, self._calibration_from_train = val, None
        self._overlap = Overlap(val, val.rows)

        def spare(rows: int) -> int:
            return min(rows // 2, rows - needed)

        if self._val_from_train and spare(val.rows) >= _FEWEST_TO_STANDARDISE:
            # If every class of one row were left to calibrate, rare classes would weigh up to twice their share.
            seed = self._seed, SeedStream.VAL_FROM_CALIBRATION
            fewest = max(needed, _FEWEST_TO_STANDARDISE) + _FEWEST_TO_STANDARDISE
            hold_out = HoldOut(spare, MAX_VAL_ROWS, seed, take_lone=True, fewest_groups=fewest)
            self.calibration = ActivationStore(hold_out.rest(val))
            self.val.append(hold_out.held)
            self.duplicates_left_out += hold_out.left_out
            self._val_from_train = None

    def add(self, chunk: Activations) -> list[Activations]:
        """Takes a training chunk, and returns the rows that are by now known not to be held out."""
        self.rows_read += len(chunk)
        if self._promise.per_class:
            self._labels.update(labels_of(chunk) if chunk.labels is not None else range(_logit_count(chunk)))
        if self._overlap:
            self._overlap.add(chunk)
        return list(self._counted(_add_to(self._val_from_train, _add_to(self._calibration_from_train, [chunk]))))

    def finish(self) -> Iterator[Activations]:
        """Yields the last rows to fit on. Once they are read, `calibration` and `val` hold the other rows."""
        self.is_finished = True
        if self._rate is not None and (hold_out := self._calibration_from_train):
            rest = hold_out.finish()
            fewest, advice = 2 * samples_needed(self._rate, self._promise.confidence), MORE_TRAIN
            if self.rows_read < fewest:
                advice = (
                    f"at most half of {data_name('train')} is held out to set the threshold, so fit on at least "
                    f"{fewest} {'good images' if self._patches else 'samples'}, not {self.rows_read}, or {PASS_VAL}"
                )
            elif hold_out.lone_share > 0.5:
                advice = (
                    "most labels occur only once, and a class's last sample is never held out. Labels must be "
                    f"classes, not measurements or ids: leave those out, or {PASS_VAL}"
                )
            check_rows([hold_out.held], len(hold_out.held), self._rate, advice, self._promise)
            warn_of_lone_rows(hold_out.lone_share, self._rate, f"{PASS_VAL}, drawn like the inputs to come")
            if hold_out.too_few_groups:
                warn_of_few_distinct_rows(self._rate, f"{PASS_VAL}, drawn like the inputs to come")
            elif hold_out.has_runs:
                warn_of_runs(self._rate)
            self.calibration = [hold_out.held]
            yield from self._counted(_add_to(self._val_from_train, rest))
            self.duplicates_left_out += hold_out.left_out
        if hold_out := self._val_from_train:
            yield from self._counted(hold_out.finish())
            self.val.append(hold_out.held)
            self.duplicates_left_out += hold_out.left_out

    def check_overlap(self) -> None:
        """Warns if the user's `val` has duplicates among the training rows that were added. Call it once."""
        if self._rate is not None and self._overlap:
            warn_of_overlap(self._overlap.share(), self._rate)

    def _counted(self, chunks: Iterable[Activations]) -> Iterator[Activations]:
        for rows in chunks:
            self.train_rows += len(rows)
            yield rows


def _logit_count(chunk: Activations) -> int:
    return 0 if chunk.logits is None else chunk.logits.shape[1]


def _add_to(hold_out: HoldOut | None, chunks: Iterable[Activations]) -> Iterable[Activations]:
    return (rows for chunk in chunks for rows in hold_out.add(chunk)) if hold_out else chunks
