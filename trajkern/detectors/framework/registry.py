"""Detectors by name."""

from collections.abc import Callable
from functools import reduce
from typing import Any

from trajkern.detectors.framework.detector import Detector, DetectorType
from trajkern.detectors.framework.fusion import Fusion

_DETECTORS: dict[str, type[Detector]] = {}


def register(name: str) -> Callable[[type[DetectorType]], type[DetectorType]]:
    """A class decorator that makes a detector available to `create_detector`. The name is also its default kind."""

    def add(cls: type[DetectorType]) -> type[DetectorType]:
        if name in _DETECTORS:
            raise ValueError(f"there is already a detector called {name!r}")
        if "kind" not in vars(cls):
            cls.claim_kind(name)
        _DETECTORS[name] = cls
        return cls

    return add


def list_detectors() -> list[str]:
    """The registered names. Each can also be fused with another, as in "knn+trajectory"."""
    return sorted(_DETECTORS)


def as_detector(detector: str | Detector, **settings: Any) -> Detector:
    """An unfitted detector, from a name or from another's settings."""
    if not isinstance(detector, str | Detector):
        raise TypeError(f"detector must be a name or a Detector, not {detector!r}")
    return (create_detector(detector) if isinstance(detector, str) else detector).with_settings(**settings)


def create_detector(name: str, **settings: Any) -> Detector:
    """An unfitted detector. In a fusion, each setting goes to the detector that has it."""
    if not isinstance(name, str):
        raise TypeError(f"a detector's name must be a string, not {name!r}")
    if unknown := [piece for piece in name.split("+") if piece not in _DETECTORS]:
        raise ValueError(
            f"there is no detector {unknown[0]!r}: choose from {', '.join(list_detectors())}, or NAME+trajectory"
        )
    pieces = [_DETECTORS[piece]() for piece in name.split("+")]
    return reduce(lambda base, complement: Fusion(base=base, complement=complement), pieces).with_settings(**settings)
