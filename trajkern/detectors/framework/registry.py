"""Registers detectors, and creates them by name."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, TypeVar

from trajkern.core.errors import hint
from trajkern.detectors.framework.detector import Detector
from trajkern.detectors.framework.fusion import Fusion

_Subclass = TypeVar("_Subclass", bound=Detector)

_DETECTORS: dict[str, type[Detector]] = {}
_OTHER_NAMES = {"mahalanobis": "mds", "energy": "ebo", "maxlogit": "mls", "maxsoftmax": "msp", "softmax": "msp"}
"""Papers and other libraries call these detectors so."""


def register(name: str) -> Callable[[type[_Subclass]], type[_Subclass]]:
    """Makes a detector class available to `create_detector`, `Scorer` and saved files.

    Args:
        name: The detector's name. Saved files use it too, unless the class declares a `kind`.

    Returns:
        A class decorator, which returns the class itself.

    Raises:
        ValueError: The name is taken. The decorator raises this.

    Examples:
        >>> @register("feature-length")
        ... class FeatureLength(Detector):
        ...     needs = ("features",)
        ...
        ...     def evaluate(self, batch):
        ...         return batch.features.norm(dim=1)
        >>> create_detector("feature-length+trajectory").name
        'feature-length+trajectory'
    """

    def add(cls: type[_Subclass]) -> type[_Subclass]:
        if name in _DETECTORS:
            raise ValueError(f"there is already a detector called {name!r}")
        if "kind" not in vars(cls):
            cls.claim_kind(name)
        _DETECTORS[name] = cls
        return cls

    return add


def list_detectors(*, heat_maps: bool = False, conditional: bool = False) -> list[str]:
    """Lists the detectors that score an input as a whole. Each can be fused with another, as in "knn+trajectory".

    Args:
        heat_maps: Whether also to list "patches", which takes only images, and needs every patch of them.
        conditional: Whether also to list those that do not run on every classifier as they are, such as "mcm", which
            needs text embeddings, and "mcd", which needs dropout. The `condition` of each says what it needs.

    Returns:
        The registered names, sorted.
    """
    return sorted(
        name
        for name, kind in _DETECTORS.items()
        if (heat_maps or not kind.makes_heat_maps) and (conditional or not kind.condition)
    )


def is_built_in(name: str) -> bool:
    return name in _DETECTORS and _DETECTORS[name].__module__.startswith("trajkern.")


def as_detector(detector: str | Detector, **settings: Any) -> Detector:
    """Returns a new, unfitted detector from a name or from another detector, with `settings` changed."""
    if not isinstance(detector, str | Detector):
        raise TypeError(f"detector must be a name or a Detector, not {detector!r}")
    return (create_detector(detector) if isinstance(detector, str) else detector).with_settings(**settings)


def create_detector(name: str, **settings: Any) -> Detector:
    """Creates an unfitted detector.

    Args:
        name: One of `list_detectors(heat_maps=True, conditional=True)`, or several joined by "+" to fuse their
            scores.
        **settings: The settings to change from their defaults. In a fusion, each goes to the detectors that have it.

    Returns:
        The detector.

    Raises:
        ValueError: There is no detector of that name, or a setting is out of range.
        TypeError: The name is not a string, or the detector has no such setting.

    Examples:
        >>> import torch
        >>> from trajkern import Activations
        >>> detector = create_detector("knn", k=1).fit(Activations(features=torch.eye(3)))
        >>> detector.score(Activations(features=torch.tensor([[-1.0, 0.0, 0.0]])))
        tensor([-2.])
    """
    if not isinstance(name, str):
        raise TypeError(f"a detector's name must be a string, not {name!r}")
    check_detector_name(name)
    pieces = [_DETECTORS[piece]() for piece in name.split("+")]
    return reduce(lambda base, complement: Fusion(base=base, complement=complement), pieces).with_settings(**settings)


def check_detector_name(name: str, groups: Sequence[str] = ()) -> None:
    """Refuses a name that `create_detector` does not know. The error also offers `groups`, such as a study's "all"."""
    if unknown := [piece for piece in name.split("+") if piece not in _DETECTORS]:
        known = [*sorted(_DETECTORS), *groups]
        meant = _OTHER_NAMES.get("".join(filter(str.isalpha, unknown[0].lower())), unknown[0])
        choose = f"{close} Or choose" if (close := hint(meant, known, "")) else "choose"
        raise ValueError(f"there is no detector {unknown[0]!r}; {choose} from {', '.join(known)}, or NAME+trajectory")
