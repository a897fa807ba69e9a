"""Defines what a `Monitor` returns."""

from dataclasses import dataclass


@dataclass(frozen=True)
class MonitorStatus:
    """This is what a monitor knows of its stream. A position counts all the inputs that it was given, from 0.

    Attributes:
        alarm: Whether the stream has changed. It stays True until `Monitor.reset`.
        since: The estimated position of the first changed input, or None without an alarm.
        ood_share: The estimated share of OOD inputs from `since` to the latest, or None without an alarm. It is too
            low where OOD inputs score like ID ones.
        alarm_at: The position of the input that raised the alarm, or None without one.
        evidence: The test statistic as a share of its threshold. It is 1 during an alarm, and mostly far less before.
        inputs: How many inputs the monitor has been given.
    """

    alarm: bool
    since: int | None
    ood_share: float | None
    alarm_at: int | None
    evidence: float
    inputs: int

    def __bool__(self) -> bool:
        """Returns `alarm`, so that `if monitor.update(out):` is not always true."""
        return self.alarm
