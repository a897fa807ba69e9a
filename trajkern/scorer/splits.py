"""Divides the user's data three ways, so that no fitted quantity has seen a calibration sample."""

import warnings
from collections.abc import Iterable, Iterator
from functools import partial

from trajkern.core.activations import Activations
from trajkern.core.errors import SmallDataWarning
from trajkern.core.sampling import HoldOut
from trajkern.core.seeds import SeedStream
from trajkern.detectors.framework.fitting import MAX_VAL_ROWS, val_hold_out
from trajkern.detectors.framework.spool import Spool
from trajkern.scorer.calibration import check_sample_count, samples_needed

_CALIBRATION_SHARE = 0.2
_MAX_CALIBRATION_ROWS = 2500
_FEWEST_TO_STANDARDISE = 20
_TOLERATED_EXCESS = 0.2
"""Of the rate. One fit's share of false alarms varies by as much, at a rate of 5% and 500 calibration rows."""


def calibration_rows(rows: int, rate: float) -> int:
    """How many of the training rows to hold out."""
    return min(max(samples_needed(rate), round(_CALIBRATION_SHARE * rows)), rows // 2, _most_rows(rate))


def warn_of_lone_rows(share: float, rate: float, advice: str) -> None:
    """Their share estimates that of new inputs for which no calibration row stands (Good–Turing)."""
    if share > _TOLERATED_EXCESS * rate:
        message = (
            f"{100 * share:.2g}% of train's samples are the only one of their class, and are never held out to "
            f"calibrate, so false alarms may exceed {100 * rate:g}% by about that much: {advice}"
        )
        warnings.warn(message, SmallDataWarning, stacklevel=3)


def _most_rows(rate: float) -> int:
    return max(_MAX_CALIBRATION_ROWS, 5 * samples_needed(rate))


class Uncalibrated:
    """Sets aside only the detector's `val`. Read `fit_rows` to its end first: rows held out are known only then."""

    def __init__(self, standardise: bool, seed: int) -> None:
        self._standardise = standardise
        self._seed = seed
        self.calibration: Iterable[Activations] = ()
        self._val: Activations | None = None

    @property
    def holds_out(self) -> bool:
        """Whether any rows must come from `train`."""
        return self._standardise and self._val is None

    def divide_val(self, chunks: Iterable[Activations]) -> None:
        self._val = Activations.concatenate(chunks)

    def fit_rows(self, train: Iterable[Activations]) -> Iterator[Activations]:
        """The rows of `train` that are left when whatever `val` did not supply is held out."""
        if self._standardise and self._val is None:
            hold_out = val_hold_out(self._seed)
            yield from hold_out.rest(train)
            self._val = hold_out.held
        else:
            yield from train

    def val_rows(self) -> Iterator[Activations]:
        """The detector's `val`. It is lazy, so it can be handed over before `fit_rows` has run."""
        if self._val is not None:
            yield self._val


class Splits(Uncalibrated):
    """Sets aside calibration rows too."""

    def __init__(self, rate: float, standardise: bool, seed: int) -> None:
        super().__init__(standardise, seed)
        self._rate = rate
        self._needed = samples_needed(rate)

    @property
    def holds_out(self) -> bool:
        return super().holds_out or not self.calibration

    def divide_val(self, chunks: Iterable[Activations]) -> None:
        """Calibrate on the user's `val`, less up to half of it for a detector that standardises."""
        self.calibration = everything = Spool(chunks)
        rows = everything.rows
        check_sample_count(rows, self._rate, "pass a larger val, or none, to have them held out of train")
        spare = min(rows // 2, rows - self._needed)
        if self._standardise and spare >= _FEWEST_TO_STANDARDISE:
            # If every class of one row were left to calibrate, rare classes would weigh up to twice their share.
            hold_out = HoldOut(
                lambda _: spare, MAX_VAL_ROWS, (self._seed, SeedStream.VAL_FROM_CALIBRATION), take_lone=True
            )
            self.calibration = Spool(hold_out.rest(everything))
            self._val = hold_out.held

    def fit_rows(self, train: Iterable[Activations]) -> Iterator[Activations]:
        return super().fit_rows(train if self.calibration else self._without_calibration(train))

    def _without_calibration(self, train: Iterable[Activations]) -> Iterator[Activations]:
        hold_out = HoldOut(
            partial(calibration_rows, rate=self._rate),
            _most_rows(self._rate),
            (self._seed, SeedStream.CALIBRATION_FROM_TRAIN),
        )
        yield from hold_out.rest(train)
        advice = "at most half of train is held out, and never a class's last sample, so pass more of it, or val="
        check_sample_count(len(hold_out.held), self._rate, advice)
        warn_of_lone_rows(hold_out.lone_share, self._rate, "pass val=, drawn like the inputs to come")
        self.calibration = [hold_out.held]
