"""Lists the points of a detector's grid."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any

from trajkern.detectors import Detector
from trajkern.detectors.framework.registry import as_detector

Grid = Mapping[str, Iterable[Any]]


@dataclass(eq=False)
class Candidate:
    """A candidate is a detector with one choice of settings."""

    detector: Detector
    settings: dict[str, Any]
    family: int
    """Candidates from the same detector's grid have the same family number."""
    is_fallback: bool = False
    """A fallback has the default settings, and is chosen only if no point of the grid can be fitted."""

    @property
    def label(self) -> str:
        return label(self.detector.name, self.settings)


def candidates_of(detector: str | Detector, grid: Grid | None, family: int) -> list[Candidate]:
    """Returns a candidate for each point of `grid`, which by default is the detector's `search_space`."""
    if not isinstance(grid, Mapping | None):
        raise TypeError(f'grid must map each setting to its values, as in {{"k": [5, 10]}}, not {grid!r}')
    recipe, axes = as_detector(detector), {}
    for name, values in (recipe.search_space if grid is None else grid).items():
        axes[name] = [] if isinstance(values, str) or not isinstance(values, Iterable) else list(values)
        if not axes[name]:
            raise ValueError(f"the grid needs a list of values for {name}, not {values!r}")
    # As in OpenOOD, the first setting varies fastest, and the first of equally good points wins.
    points = [dict(zip(axes, values[::-1], strict=True)) for values in product(*reversed(axes.values()))]
    given = recipe.changed_settings
    candidates = [Candidate(recipe.with_settings(**point), given | point, family) for point in points]
    usual = {name for name, values in recipe.search_space.items() if axes.get(name) == list(values)}
    if usual & {"k", "dim"}:  # the defaults shrink to fit data that is too small for the usual values
        candidates.append(Candidate(recipe.with_settings(), given, family, is_fallback=True))
    return candidates


def label(name: str, settings: dict[str, Any]) -> str:
    return " ".join([name, *(f"{setting}={value}" for setting, value in settings.items())])
