"""Checks settings, and warns about data that does not suit them."""

import math
from numbers import Integral, Real
from typing import Any

from trajkern.core.cautions import caution
from trajkern.core.errors import MissingInputError, SmallDataWarning, TooLittleDataError, UnsuitableDataWarning


def check_count(name: str, value: Any, *, allow_none: bool = False) -> None:
    if allow_none and value is None:
        return
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise ValueError(f"{name} must be a positive integer, not {value!r}")


def check_finite(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not math.isfinite(value):
        raise ValueError(f"{name} must be a finite number, not {value!r}")


def check_positive(name: str, value: Any) -> None:
    check_finite(name, value)
    if value <= 0:
        raise ValueError(f"{name} must be above 0, not {value!r}")


def check_fraction(name: str, value: Any) -> None:
    check_positive(name, value)
    if value > 1:
        raise ValueError(f"{name} must be at most 1, not {value}")


def check_percentile(name: str, value: Any) -> None:
    check_finite(name, value)
    if not 0 <= value < 100 or 0 < value < 1:  # pytorch-ood's 0.9 would quietly mean 0.9%
        raise ValueError(f"{name} is in percent, such as 90: it must be 0, or from 1 to below 100, not {value!r}")


def check_choice(name: str, value: Any, choices: tuple[Any, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def within(name: str, given: int | None, default: int, limit: int, what: str) -> int:
    """Resolves a setting against the data's `limit`, which messages describe as `what`.

    A default above the limit shrinks to it, with a warning. A value that was given raises `TooLittleDataError` instead.
    """
    if given is not None and given > limit:
        raise TooLittleDataError(f"{name} = {given} is more than the {limit} {what}")
    if given is None and default > limit:
        warn_small_data(f"{name} shrinks from {default} to {limit}, the {what}")
    return min(default, limit) if given is None else given


def check_depth(blocks: int) -> None:
    if blocks < 2:
        raise MissingInputError("a trajectory needs the states of two blocks or more, but there is only one")


def check_seed(seed: Any) -> None:
    if not isinstance(seed, Integral) or not 0 <= int(seed) < 2**63:
        raise ValueError(f"seed must be an integer from 0 to 2**63 - 1, not {seed!r}")


def warn_small_data(message: str) -> None:
    caution(message, SmallDataWarning)


def warn_unsuitable(message: str) -> None:
    caution(message, UnsuitableDataWarning)
