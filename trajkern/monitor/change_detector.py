"""Finds a change in a stream of scores. It knows nothing of scorers, devices, strides or threads."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trajkern.core.tensors import checked_count
from trajkern.monitor.bets import CODES, QUANTILE_BINS, ShiryaevRoberts, codes_of
from trajkern.monitor.quantiles import Quantiles
from trajkern.monitor.reference import BLOCK, Reference

HISTORY = 256 * BLOCK
"""The start of a change is looked for among this many of the latest scores."""

_FEWEST_TO_CORRELATE = 16


@dataclass
class Alarm:
    """An alarm places a change by counting back from the latest score."""

    changed: int
    """This many scores were changed, up to and including the one that raised the alarm."""
    counts: np.ndarray
    """These count the scores in each bin of the quantiles, from the first changed one to the latest."""

    @property
    def total(self) -> int:
        return int(self.counts.sum())


class ChangeDetector:
    """A change detector raises at most one false alarm in `threshold` scores on average.

    During an alarm it only counts scores, so that the changed stream does not become its reference.
    """

    def __init__(self, quantiles: Quantiles, threshold: float, seed: int) -> None:
        self.quantiles, self._seed = quantiles, seed
        self.reference = Reference(quantiles.scores, seed)
        self.tests = ShiryaevRoberts(quantiles, threshold)
        self._scores, self._codes = np.zeros(HISTORY), np.zeros(HISTORY, np.uint8)
        self.reset()

    def reset(self) -> None:
        """Starts the tests again. The reference stays whole: leaving out the scores that looked low would bias it."""
        self.tests.restart()
        self.alarm: Alarm | None = None
        self._reset_at = self.reference.count

    def add(self, scores: np.ndarray) -> None:
        """Takes float64 scores, of which none is NaN."""
        while len(scores) and self.alarm is None:
            scores = scores[self._test(scores[: self.reference.room]) :]
        if self.alarm is not None:
            self.alarm.counts += np.bincount(self.quantiles.bins(scores), minlength=QUANTILE_BINS)

    def correlation(self) -> float:
        """Returns the rank correlation of successive scores before an alarm, or 0 if chance explains it.

        The scores before and after the change are ranked apart, so that the change itself does not count.
        """
        scores = self._recent(self._scores)
        if self.alarm is None or len(scores) < _FEWEST_TO_CORRELATE:
            return 0.0
        parts = [np.sort(part).searchsorted(part) for part in np.split(scores, [-self.alarm.changed]) if len(part)]
        ranks = np.concatenate([(part - part.mean()) / len(part) for part in parts])
        found = float((ranks[1:] * ranks[:-1]).sum() / ((ranks * ranks).sum() or 1))
        return found if found > max(0.1, 4 / math.sqrt(len(ranks))) else 0.0

    def dump(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        alarm = self.alarm and {"changed": self.alarm.changed, "counts": self.alarm.counts.tolist()}
        counts = {"count": self.reference.count, "reset_at": self._reset_at}
        tensors = {name: torch.tensor(array) for name, array in self._arrays().items()}
        tensors["reference"] = torch.tensor(self.reference.ordered)
        return counts | {"evidence": self.tests.evidence, "alarm": alarm}, tensors

    def restore(self, description: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        ordered, count = tensors["reference"].double().numpy(), checked_count(description["count"])
        if ordered.ndim != 1 or not len(ordered) or not (ordered[1:] >= ordered[:-1]).all():
            raise ValueError("its reference is not a list of scores in ascending order")
        self.reference = Reference(ordered, self._seed, count)
        for name, array in self._arrays().items():
            array[:] = tensors[name].numpy().reshape(array.shape)
        self._reset_at, self.tests.evidence = checked_count(description["reset_at"]), float(description["evidence"])
        if (
            self._reset_at > count
            or self._codes.max() >= CODES
            or not (self.tests.products * self.tests.sums >= 0).all()
        ):
            raise ValueError("its statistics are out of range")
        if alarm := description["alarm"]:
            counts = np.array([checked_count(each) for each in alarm["counts"]]).reshape(QUANTILE_BINS)
            self.alarm = Alarm(checked_count(alarm["changed"]), counts)

    def _test(self, scores: np.ndarray) -> int:
        """Tests scores of one block until there is an alarm, and returns how many that took."""
        p_values = self.reference.p_values(scores, self.quantiles.rounded_up(scores))
        codes = codes_of(p_values, self.quantiles.bins(scores))
        taken, start = self.tests.advance(codes), self.reference.count % HISTORY
        self._scores[start : start + taken], self._codes[start : start + taken] = scores[:taken], codes[:taken]
        self.reference.advance(taken)
        if self.reference.room == BLOCK:
            self.tests.end_block()
        if self.tests.evidence >= 1:
            changed = self.tests.changed_count(codes := self._recent(self._codes))
            self.alarm = Alarm(changed, np.bincount(codes[-changed:] % QUANTILE_BINS, minlength=QUANTILE_BINS))
        return taken

    def _recent(self, history: np.ndarray) -> np.ndarray:
        stop = self.reference.count
        return history[np.arange(max(self._reset_at, stop - HISTORY), stop) % HISTORY]

    def _arrays(self) -> dict[str, np.ndarray]:
        return {
            "products": self.tests.products,
            "sums": self.tests.sums,
            "block": self.reference.block[: BLOCK - self.reference.room],
            "scores": self._scores[: self.reference.count],
            "codes": self._codes[: self.reference.count],
        }
