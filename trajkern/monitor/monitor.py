"""Defines `Monitor`, which watches a scorer's outputs for a change in the stream."""

from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any, ParamSpec

import numpy as np

from trajkern.core.cautions import caution
from trajkern.core.checks import check_count, check_finite, check_seed
from trajkern.core.errors import CalibrationWarning, ModelMismatchError
from trajkern.core.forking import fork_safe_lock
from trajkern.core.tensors import as_array, checked_count
from trajkern.io import storage
from trajkern.monitor.change_detector import ChangeDetector
from trajkern.monitor.quantiles import Quantiles
from trajkern.monitor.status import MonitorStatus
from trajkern.scorer import Scorer, ScorerOutput
from trajkern.scorer.other_outputs import OTHER_OUTPUTS, is_from_another

_LOCK = fork_safe_lock()  # one for all monitors, since such a lock is never freed
_LONGEST_RUN = 1e30
"""A threshold up to this keeps the statistics within float64."""
_Arguments = ParamSpec("_Arguments")


def _refusing_a_rate(init: Callable[_Arguments, None]) -> Callable[_Arguments, None]:
    """Explains the scorer's `false_alarm_rate` when a monitor is given it, and keeps it out of the signature."""

    @wraps(init)
    def checked(*arguments: _Arguments.args, **settings: _Arguments.kwargs) -> None:
        if "false_alarm_rate" in settings:
            raise TypeError(
                "a monitor has no false_alarm_rate: for at most one false alarm in 100,000 inputs, "
                "pass false_alarm_every=100_000"
            )
        init(*arguments, **settings)

    return checked


class Monitor:
    """A monitor raises an alarm when a stream's scores have fallen, with a proven bound on false alarms.

    The bound is for inputs that are independent, and drawn like the scorer's calibration samples. Time and memory for
    each input are bounded, and results do not depend on how the stream is cut into batches. Threads may share one.

    Args:
        scorer: A fitted scorer. If it is calibrated or fitted again, the monitor warns and starts again from the new
            calibration set.
        false_alarm_every: An unchanged stream raises at most one alarm in this many inputs, on average.
        stride: The monitor looks at one input in this many. For correlated inputs, such as a video's frames, choose it
            so that inputs this far apart are as good as independent.
        seed: The seed that breaks ties between scores, and thins the reference.

    Raises:
        NotFittedError: The scorer has not been fitted.
        TypeError: `scorer` is not a `Scorer`.
        ValueError: An argument is out of range.

    Examples:
        >>> import torch
        >>> _ = torch.manual_seed(0)
        >>> scorer = Scorer(None).fit(torch.randn(500, 8) + 3, torch.randn(200, 8) + 3)
        >>> monitor = Monitor(scorer, false_alarm_every=100_000)
        >>> monitor.update(scorer(torch.randn(1000, 8) + 3)).alarm
        False
        >>> status = monitor.update(scorer(torch.randn(50, 8) - 3))
        >>> status.alarm, round(status.since, -1), round(status.ood_share, 1)
        (True, 1000, 1.0)
    """

    __slots__ = (
        "__weakref__",
        "_calibration",
        "_detector",
        "_every",
        "_inputs",
        "_is_checked",
        "_scorer",
        "_seed",
        "_stride",
    )

    @_refusing_a_rate
    def __init__(self, scorer: Scorer, false_alarm_every: float = 100_000, *, stride: int = 1, seed: int = 0) -> None:
        _check_scorer(scorer)
        check_finite("false_alarm_every", false_alarm_every)
        check_count("stride", stride)
        check_seed(seed)
        if not stride < false_alarm_every <= _LONGEST_RUN:
            raise ValueError(
                f"false_alarm_every is a number of inputs, such as 100_000: it must be above the stride, {stride}, "
                f"and at most {_LONGEST_RUN:g}, not {false_alarm_every!r}"
            )
        self._scorer, self._every, self._stride, self._seed = scorer, float(false_alarm_every), int(stride), int(seed)
        self._inputs, self._is_checked = 0, False
        self._calibration = scorer._fitted_state().calibration
        self._start(Quantiles(_as_scores(self._calibration.scores)))

    def __repr__(self) -> str:
        """Shows the settings and the status."""
        return f"Monitor(false_alarm_every={self._every:_.0f}, stride={self._stride}): {self.status}"

    def update(self, output: ScorerOutput | Mapping[str, Any]) -> MonitorStatus:
        """Takes the next batch of the stream. This waits for a GPU, to copy the scores from it.

        An input that has a NaN or an infinity counts as the most unusual of all.

        Args:
            output: What the monitor's scorer returned, or the dict that its exported program did.

        Returns:
            The status after the batch's last input.

        Raises:
            TypeError: `output` is not a scorer's output.
            ValueError: It does not have one score for each input.

        Warns:
            CalibrationWarning: The scorer has a new calibration set, the first output seems to be another scorer's,
                or this batch raised an alarm that may be false because successive scores are correlated.
        """
        scores = _scores_of(output)
        with _LOCK:
            messages = self._follow_scorer()
            if not self._is_checked and isinstance(output, ScorerOutput) and len(scores):
                self._is_checked = True  # once, as it costs about as much as a small update
                messages += [OTHER_OUTPUTS] * is_from_another(output, self._calibration, self._scorer.false_alarm_rate)
            detector, was_quiet = self._detector, self._detector.alarm is None
            detector.add(scores[(-self._inputs - 1) % self._stride :: self._stride])
            self._inputs += len(scores)
            if was_quiet and detector.alarm and (correlation := detector.correlation()):
                messages.append(
                    f"this alarm may be false: successive scores have a correlation of {correlation:.2f}, but the "
                    "bound on false alarms is for independent inputs. For a video's frames or the like, "
                    f"use a stride above {self._stride}"
                )
            status = self.status
        _warn(messages)
        return status

    def reset(self) -> "Monitor":
        """Ends the alarm, and watches for the next change. Positions count on.

        The inputs up to the alarm stay in the reference, and those after it never joined. To accept the changed stream
        as normal, calibrate the scorer on it. A reset after that starts from the new calibration set, with no warning.

        Returns:
            This monitor.
        """
        with _LOCK:
            self._follow_scorer()
            self._detector.reset()
        return self

    def save(self, path: storage.FilePath) -> None:
        """Writes the settings and the state to one safetensors file. If that fails, an earlier file stays whole.

        Args:
            path: The file.

        Raises:
            OSError: The file cannot be written.

        Warns:
            CalibrationWarning: The scorer has a new calibration set.
        """
        with _LOCK:
            messages = self._follow_scorer()
            description, tensors = self._detector.dump()
            description |= {"inputs": self._inputs, "calibration": self._detector.quantiles.fingerprint}
        options = {"false_alarm_every": self._every, "stride": self._stride, "seed": self._seed}
        storage.write(path, description | {"options": options}, tensors, {}, "monitor")
        _warn(messages)

    @classmethod
    def load(cls, path: storage.FilePath, scorer: Scorer) -> "Monitor":
        """Opens a saved monitor, which goes on exactly as if it had never stopped.

        Args:
            path: The file that `save` wrote.
            scorer: The scorer that it watched, on any device.

        Returns:
            The monitor.

        Raises:
            FileFormatError: The file is damaged, is not a monitor, or comes from a newer release.
            FileNotFoundError: There is no such file.
            ModelMismatchError: The file is of another scorer, or of this one with another calibration set.
            NotFittedError: The scorer has not been fitted.
            TypeError: `scorer` is not a `Scorer`.
        """
        _check_scorer(scorer)
        with storage.read(path, "monitor") as (description, tensors):
            monitor = cls(scorer, **description["options"])
            monitor._inputs = checked_count(description["inputs"])
            monitor._detector.restore(description, tensors)
            fingerprint = description["calibration"]
        if fingerprint != monitor._detector.quantiles.fingerprint:
            raise ModelMismatchError(
                f"{path} watched another scorer, or this one before it was calibrated or fitted again: "
                "load that scorer, or start a new Monitor"
            )
        return monitor

    @property
    def status(self) -> MonitorStatus:
        """Returns the status after the latest input or reset."""
        with _LOCK:
            detector, alarm = self._detector, self._detector.alarm
            if alarm is None:
                return MonitorStatus(False, None, None, None, detector.tests.evidence, self._inputs)
            first = self._inputs // self._stride - alarm.total
            since, alarm_at = first * self._stride, (first + alarm.changed) * self._stride - 1
            return MonitorStatus(True, since, detector.quantiles.ood_share(alarm.counts), alarm_at, 1.0, self._inputs)

    @property
    def false_alarm_every(self) -> float:
        """Returns the least number of unchanged inputs for each false alarm, on average."""
        return self._every

    @property
    def stride(self) -> int:
        """Returns the number of inputs for each one that the monitor looks at."""
        return self._stride

    def _start(self, quantiles: Quantiles) -> None:
        self._detector = ChangeDetector(quantiles, self._every / self._stride, self._seed)

    def _follow_scorer(self) -> list[str]:
        """Starts again if the scorer has other calibration scores, and returns what to warn of."""
        calibration = self._scorer._fitted_state().calibration
        if calibration is self._calibration:
            return []
        quantiles, self._calibration = Quantiles(_as_scores(calibration.scores)), calibration
        if quantiles.fingerprint == self._detector.quantiles.fingerprint:  # only its device or confidence is new
            return []
        ended = " and ends its alarm" if self._detector.alarm else ""
        self._start(quantiles)
        return [
            f"the scorer has a new calibration set, so at input {self._inputs:,} the monitor starts from that{ended}"
        ]


def _check_scorer(scorer: Any) -> None:
    if not isinstance(scorer, Scorer):
        raise TypeError(f"scorer must be a trajkern.Scorer, not a {type(scorer).__name__}")


def _scores_of(output: Any) -> np.ndarray:
    if isinstance(output, ScorerOutput):
        return _as_scores(output.score)
    if isinstance(output, Mapping) and "score" in output:
        return _as_scores(output["score"])
    raise TypeError(
        f"update takes the scorer's whole output, as in monitor.update(scorer(images)), not a {type(output).__name__}"
    )


def _as_scores(values: Any) -> np.ndarray:
    scores = as_array(values, float64=True)
    if scores.ndim != 1:
        raise ValueError(f"there must be one score for each input, but the scores have shape {scores.shape}")
    return np.where(np.isfinite(scores), scores, -np.inf)


def _warn(messages: list[str]) -> None:
    """Warns after the work is done, so that no input is lost where warnings are errors."""
    for message in messages:
        caution(message, CalibrationWarning)
