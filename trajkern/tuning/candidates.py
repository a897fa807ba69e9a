"""The points of a detector's grid."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from trajkern.detectors import Detector
from trajkern.detectors.framework.registry import as_detector
from trajkern.tuning.result import label

Grid = Mapping[str, Iterable[Any]]


@dataclass(eq=False)
class Candidate:
    detector: Detector
    settings: dict[str, Any]
    family: int
    """The place of the detector that it is a setting of."""
    is_fallback: bool = False

    @property
    def label(self) -> str:
        return label(self.detector.name, self.settings)


def candidates_of(detector: str | Detector, grid: Grid | None, family: int) -> list[Candidate]:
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


def contenders(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Those that could be fitted. A fallback stays only if no point of its grid could."""
    searched = {c.family for c in candidates if c.detector.fitted and not c.is_fallback}
    return [c for c in candidates if c.detector.fitted and not (c.is_fallback and c.family in searched)]
