"""Checks that an update's `val` is drawn like its `train`, where labels cannot tell."""

import math

from trajkern.core.activations import Activations
from trajkern.core.cautions import caution
from trajkern.core.errors import CalibrationWarning
from trajkern.pipeline.assumptions import PASS_VAL
from trajkern.pipeline.state import Fit

COMPARED_ROWS = 256
_LEAST_UNCOVERED = 0.25
"""Of the new rows. A smaller gap may come from the choice of sources or from augmentation."""
_STANDARD_ERRORS = 4


def warn_if_val_lacks_new_data(earlier: Fit, train: Activations, val: Activations, weight: float, rate: float) -> None:
    """Warns if far more of `train` than of `val` is new to the scorer as it was before the update.

    `train` is a sample of the new rows, and `weight` is their share among the rows that `val` stands for.
    """
    if not len(train) or not len(val):
        return
    val = val[:: math.ceil(len(val) / (2 * COMPARED_ROWS))]
    in_train, in_val = (_share_flagged(earlier, rows, rate) for rows in (train, val))
    expected = weight * in_train + (1 - weight) * rate
    # A share of 0 or 1 among a few rows is no certainty, so the variance is that of both samples together.
    pooled = (expected * len(train) + in_val * len(val)) / (len(train) + len(val))
    error = math.sqrt(pooled * (1 - pooled) * (1 / len(train) + 1 / len(val)))
    if expected - in_val > max(weight * _LEAST_UNCOVERED, _STANDARD_ERRORS * error, rate / 2):
        caution(
            f"val is not drawn like the new data: before this update, the scorer flagged {in_train:.0%} of that but "
            f"only {in_val:.0%} of val, so false alarms may exceed {100 * rate:g}%. Call calibrate with samples of "
            f"all the data. In later updates, {PASS_VAL} with samples of the new data, or leave it out",
            CalibrationWarning,
        )


def _share_flagged(fit: Fit, rows: Activations, rate: float) -> float:
    assert fit.calibration is not None
    scores = fit.detector.score(fit.head.apply(rows.replace(labels=None).to(fit.detector._device)))
    return float((fit.calibration.p_value(scores) <= rate).float().mean())
