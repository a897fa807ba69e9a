"""The calibrate stage turns the scores of held-out rows into split-conformal p-values."""

from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trajkern.core.activations import Labels
from trajkern.detectors.framework.batch import rejecting_bad_rows
from trajkern.ops import fused
from trajkern.ops.select import count_at_most
from trajkern.pipeline.promise import Promise, check_sample_count, p_values_of_ranks
from trajkern.pipeline.promise import samples_needed as samples_needed


def checked_rate(rate: Any, name: str = "false_alarm_rate") -> float:
    if not isinstance(rate, Real) or not 0 < float(rate) < 1:
        raise ValueError(f"{name} must be a fraction between 0 and 1, such as 0.05, not {rate!r}")
    return float(rate)


class Calibration:
    """A calibration gives a score s the p-value (1 + the number of calibration scores ≤ s) / (n + 1).

    Counting ties keeps P(p ≤ α) ≤ α for ID inputs. With `confidence`, `judge` raises each p-value to an upper bound.
    """

    def __init__(self, scores: Tensor, confidence: float | None = None) -> None:
        self.scores = scores.sort().values.nan_to_num()  # so that −∞ ranks below them all
        self.promise = Promise(confidence)
        # Tables, as a GPU would divide by multiplying, and round a p-value across the rate.
        ranks = np.arange(1, len(scores) + 2)
        self._p_values = self._table(p_values_of_ranks(ranks, len(scores), None))
        self._bounds = self._table(p_values_of_ranks(ranks, len(scores), confidence))

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Earlier releases pickled no promise.
        vars(self).update(state if "promise" in state else vars(Calibration(state["scores"])))

    def __len__(self) -> int:
        return len(self.scores)

    def p_value(self, scores: Tensor) -> Tensor:
        """Returns the plain p-values against all the samples, whatever the promise."""
        return self._p_values[count_at_most(self.scores, scores)]

    def p_value_in_group(self, scores: Tensor, logits: Tensor | None) -> Tensor:
        """Returns the plain p-values against the samples that `judge` compares each score with."""
        return self.p_value(scores)

    def judge(
        self, scores: Tensor, input_sums: Tensor, logits: Tensor | None, rate: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the (N,) scores, p-values and flags. A score becomes −∞ if its (N, 1) input sum is not finite."""
        return self._judge(scores, input_sums, rate)

    @fused
    def _judge(self, scores: Tensor, input_sums: Tensor, rate: float) -> tuple[Tensor, Tensor, Tensor]:
        scores = rejecting_bad_rows(scores, [input_sums])
        p_values = self._bounds.index_select(0, count_at_most(self.scores, scores))
        return scores, p_values, p_values <= p_values.new_tensor(rate)  # ONNX would round a bare number to float32

    def threshold(self, rate: float) -> float:
        """Returns the score below which p-values are within `rate`, or the smallest that the samples allow."""
        return float(self.scores[max(0, int((self._bounds <= rate).sum()) - 1)])

    def threshold_on_device(self, rate: float) -> Tensor:
        """Returns `threshold` as a tensor of no axes, without waiting for a GPU."""
        return self.scores[max(0, sum(bound <= rate for bound in self._bounds_on_host) - 1)]

    @cached_property
    def _bounds_on_host(self) -> list[float]:
        return p_values_of_ranks(np.arange(1, len(self) + 1), len(self), self.promise.confidence).tolist()

    def check_size(self, rate: float, advice: str) -> None:
        """Raises a `CalibrationError` if there are too few samples for the promise at this rate."""
        check_sample_count(len(self), rate, advice, self.promise)

    def cautions(self, rate: float, classes: Labels | None) -> tuple[str, ...]:
        """Returns what the promise leaves out at this rate. `classes` has the label of each column of the logits."""
        return ()

    def with_confidence(self, confidence: float | None) -> "Calibration":
        return Calibration(self.scores, confidence)

    def to(self, device: torch.device) -> "Calibration":
        return Calibration(self.scores.to(device), self.promise.confidence)

    def _table(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self.scores.device)
