"""The calibrate stage turns the scores of held-out rows into split-conformal p-values."""

import math
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from trajkern.core.errors import CalibrationError
from trajkern.detectors.framework.batch import rejecting_bad_rows
from trajkern.ops import fused
from trajkern.ops.select import count_at_most


def checked_rate(rate: Any) -> float:
    if not isinstance(rate, Real) or not 0 < float(rate) < 1:
        raise ValueError(f"false_alarm_rate must be a fraction between 0 and 1, such as 0.05, not {rate!r}")
    return float(rate)


def samples_needed(rate: float) -> int:
    """Returns the fewest calibration samples whose smallest p-value, 1 / (n + 1), is within the rate."""
    count = max(1, math.floor(1 / rate) - 2)
    return next((n for n in range(count, count + 4) if 1 / (n + 1) <= rate), count + 4)


def check_sample_count(count: int, rate: float, advice: str) -> None:
    if count < (needed := samples_needed(rate)):
        raise CalibrationError(
            f"a false-alarm rate of {100 * rate:g}% needs at least {needed} calibration samples, "
            f"but there are {count}: {advice}"
        )


class Calibration:
    """A calibration gives a score s the p-value (1 + the number of calibration scores ≤ s) / (n + 1).

    Counting ties keeps P(p ≤ α) ≤ α for ID inputs.
    """

    def __init__(self, scores: Tensor) -> None:
        self.scores = scores.sort().values.nan_to_num()  # so that −∞ ranks below them all
        # A table, as a GPU would divide by multiplying, and round a p-value across the rate.
        ranks = torch.arange(1, len(scores) + 2, dtype=torch.float64)
        self._p_values = (ranks / torch.full_like(ranks, len(ranks))).to(scores.device)

    def __len__(self) -> int:
        return len(self.scores)

    def p_value(self, scores: Tensor) -> Tensor:
        return self._p_values[count_at_most(self.scores, scores)]

    @fused
    def judge(self, scores: Tensor, input_sums: Tensor, rate: float) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the (N,) scores, p-values and flags. A score becomes −∞ if its (N, 1) input sum is not finite."""
        scores = rejecting_bad_rows(scores, [input_sums])
        p_values = self._p_values.index_select(0, count_at_most(self.scores, scores))
        return scores, p_values, p_values <= p_values.new_tensor(rate)  # ONNX would round a bare number to float32

    def threshold(self, rate: float) -> float:
        """Returns the score below which p-values are within `rate`, or the smallest that the samples allow."""
        return float(self.scores[max(0, int((self._p_values <= rate).sum()) - 1)])

    def to(self, device: torch.device) -> "Calibration":
        return Calibration(self.scores.to(device))
