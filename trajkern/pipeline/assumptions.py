"""Warns where the calibration samples are probably not drawn like new inputs, so that the rate may not hold."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from trajkern.core.activations import Activations
from trajkern.core.cautions import caution
from trajkern.core.errors import CalibrationWarning
from trajkern.pipeline.augmentation import is_augmented
from trajkern.pipeline.promise import Promise
from trajkern.splitting.overlap import Overlap

PASS_VAL = "pass val (--val on the command line)"
_MOST_COMPARED = 4000
_FEWEST_COMPARED = 20


def warn_of_trained_model(rate: float) -> None:
    caution(
        f"THE FALSE-ALARM RATE MAY BE FAR ABOVE {100 * rate:g}%: part of the fitted data set the threshold, "
        "and the model was probably trained on that data. Such samples look more typical to it than new ones do. "
        f"To mend this, {PASS_VAL}, with in-distribution samples that the model was never trained on. "
        "If it was not trained on this data, there is nothing to mend",
        CalibrationWarning,
    )


def warn_of_overlap(share: float, rate: float, name: str = "val") -> None:
    if share:
        caution(
            f"{name} overlaps the fitted data: {share:.0%} of its samples were found to have an exact or near "
            f"duplicate there, so false alarms may exceed {100 * rate:g}%. Take it from other images, videos or "
            "sources",
            CalibrationWarning,
        )


def warn_of_dependence(chunks: Iterable[Activations], count: int, promise: Promise) -> None:
    """Warns if the `count` calibration rows duplicate each other. That keeps the mean rate, but widens its spread."""
    if promise.confidence is None or count < _FEWEST_COMPARED:
        return
    random = np.random.default_rng(0)
    rows = Activations.concatenate(chunk[random.random(len(chunk)) < _MOST_COMPARED / count] for chunk in chunks)
    one, other = (rows[np.sort(half)].to("cpu") for half in np.array_split(random.permutation(len(rows)), 2))
    overlap = Overlap([one], len(one))
    overlap.add(other)
    if share := overlap.share():
        caution(
            f"at least {share:.0%} of the calibration samples have an exact or near duplicate among the others. Unless "
            f"they were drawn independently, the rate holds with less than {100 * promise.confidence:.10g}% "
            "confidence: calibrate on one sample of each image, video or source",
            CalibrationWarning,
        )


def warn_of_few_distinct_rows(rate: float, advice: str) -> None:
    caution(
        "the training data repeats too few distinct samples to hold some out with all their duplicates. Unless new "
        f"inputs repeat them too, false alarms will exceed {100 * rate:g}%: {advice}",
        CalibrationWarning,
    )


def warn_of_runs(rate: float) -> None:
    caution(
        "samples that follow each other in the data are alike, as frames of a video are, and some of them set the "
        f"threshold. On other videos or sources, false alarms may be far above {100 * rate:g}%: {PASS_VAL} from those",
        CalibrationWarning,
    )


def warn_of_augmentation(train: Any, val: Any, rate: float, val_name: str = "val") -> None:
    """Checks the two loaders. Call it after the fit, which a data set with a generator of its own would else feel."""
    for name, batches, calibrates in (("train", train, val is None), (val_name, val, True)):
        if is_augmented(batches):
            effect = f"false alarms may be far from {100 * rate:g}%" if calibrates else "less OOD may be caught"
            caution(
                f"{name}'s data set gives two answers for one index, as random augmentation such as crop and flip "
                f"does, so {effect}: fit with the preprocessing that new inputs will get",
                CalibrationWarning,
                until=None if calibrates else (),
            )
