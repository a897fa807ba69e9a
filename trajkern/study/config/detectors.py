"""Turns the detectors that a study names into unfitted detectors, each with the grid that it is tuned on."""

import os
import re
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from trajkern.core.errors import hint
from trajkern.detectors import Detector, create_detector, list_detectors
from trajkern.detectors.framework.batch import tensor_names
from trajkern.detectors.framework.detector_base import readings_of
from trajkern.detectors.framework.graph import all_components
from trajkern.detectors.framework.registry import check_detector_name
from trajkern.models.readings import FurtherPass, MapReading, Reading
from trajkern.pipeline.candidates import Candidate, Grid, candidates_of, label
from trajkern.study.config.code_keys import code_key
from trajkern.study.config.digests import digest, file_hash
from trajkern.study.config.problems import Problems
from trajkern.study.config.spec import DetectorSpec, Study
from trajkern.study.config.user_code import named_code, noting_imports

_GROUPS = ("supported", "all")


@dataclass(frozen=True, eq=False)
class StudyDetector:
    """One detector of a study: its label in the results, an unfitted detector with its settings, and its grid."""

    label: str
    template: Detector
    grid: Grid | None
    """None stands for the detector's own search space, with its defaults to fall back on."""
    group: str = ""
    """This is "all" or "supported" if the study did not name it. It may then be left out where it does not suit."""
    _readings: dict[tuple[float, ...] | None, list[Reading]] = field(default_factory=dict, init=False, repr=False)

    def candidates(self, std: tuple[float, ...] | None, family: int = 0) -> list[Candidate]:
        """Returns an unfitted detector for each point of the grid. ODIN's step is in pixels, so it is given `std`."""
        lacks_std = "std" in self.template.setting_names() and self.template.setting("std") is None
        return candidates_of(self.template.with_settings(**{"std": std} if lacks_std else {}), self.grid, family)

    @cached_property
    def key(self) -> str:
        """Returns a hash of what the study asked for: the detector's name, its settings and its grid."""
        points = [(each.detector.name, each.settings) for each in self.candidates(None)]
        return digest(re.sub(r" at 0x[0-9a-f]+", "", repr(points)))

    @cached_property
    def code(self) -> str:
        """Returns a hash of the code of its components, and of their settings with any files that those name."""
        parts = [(type(each), each.settings) for each in all_components(c.detector for c in self.candidates(None))]
        files = {str(value) for _, settings in parts for value in settings.values() if _is_file(value)}
        contents = [file_hash(Path(file)).hex() for file in sorted(files)]
        return digest(code_key(parts, inside=("trajkern.detectors.methods",)), contents)

    def readings(self, std: tuple[float, ...] | None) -> list[Reading]:
        """Returns the readings that any point of the grid needs."""
        if std not in self._readings:
            self._readings[std] = readings_of(each.detector for each in self.candidates(std))
        return self._readings[std]

    @property
    def map_readings(self) -> list[MapReading]:
        """Returns the readings that the ordinary forward pass can record."""
        return [reading for reading in self.readings(None) if isinstance(reading, MapReading)]

    @property
    def perturbs(self) -> bool:
        """Returns whether it needs further passes through the model, as for a gradient."""
        return any(isinstance(reading, FurtherPass) for reading in self.template.readings)

    @property
    def has_users_code(self) -> bool:
        """Returns whether a component of it is not trajkern's own."""
        return not all(type(each).__module__.startswith("trajkern.") for each in all_components([self.template]))

    @property
    def tensors_read(self) -> tuple[str, ...]:
        """Returns the names of the tensors that it reads. Only detectors that agree on them are fitted together.

        Rows are cut into chunks by the widths that are read, so any other grouping would change a result's last bits.
        """
        optional = {field for component in all_components([self.template]) for field in component.optional}
        return (*tensor_names(self.template.inputs | optional), *(reading.key for reading in self.map_readings))


def study_detectors(study: Study, problems: Problems, folder: Path = Path()) -> list[StudyDetector]:
    """Returns the detectors of a study. Those with a mistake are left out, and added to `problems`.

    A detector that the study lists takes the place of a group's member with the same label.
    """
    tuned, specs = study.tune and study.ood_val is not None, study.detectors or [DetectorSpec(name="all")]
    detectors: dict[str, StudyDetector] = {}
    for spec in specs:
        with problems.at("detectors"):
            if spec.name in _GROUPS and not spec.factory:
                if spec.model_fields_set != {"name"} or spec.model_extra:
                    raise ValueError(f"{spec.name!r} is a group: give settings to its members, each in its own table")
                group = "supported" if any(each.name == "supported" for each in specs) else "all"
                for name in list_detectors(conditional=True):
                    detectors.setdefault(name, _study_detector(DetectorSpec(name=name), tuned, folder, group))
                continue
            detector = _study_detector(spec, tuned, folder)
            if detector.label in detectors and not detectors[detector.label].group:
                raise ValueError(f"two are called {detector.label!r}: give one a label")
            detectors[detector.label] = detector
    # A member that cannot run without a setting gives way to one that has it, whatever that one's label.
    named = {each.template.name for each in detectors.values() if not each.group}
    return [each for each in detectors.values() if not (each.group and each.template.condition and each.label in named)]


def _is_file(value: object) -> bool:
    return isinstance(value, str | Path) and bool(Path(value).suffix) and os.path.isfile(value)


def _located(value: Any, folder: Path) -> Any:
    """Returns a setting as it is, unless it names a file in `folder`."""
    return str(folder / value) if isinstance(value, str) and _is_file(folder / value) else value


def _named(spec: DetectorSpec, folder: Path) -> tuple[str, Detector]:
    """Returns the detector that `spec` names, before the study's settings are applied, and what results call it."""
    if spec.factory is None and ":" not in spec.name:
        if spec.name.endswith(".py"):
            raise ValueError(f'name the detector\'s class too, as in "{spec.name}:MyDetector"')
        check_detector_name(spec.name, list(dict.fromkeys([*_GROUPS, "paper"])))
        return spec.name, create_detector(spec.name)
    given = spec.factory or spec.name
    with named_code(given, folder) if isinstance(given, str) else nullcontext(given) as factory:
        if not isinstance(detector := factory(), Detector):
            raise TypeError(f"{given} must be a subclass of Detector, or a function that returns one: not {detector!r}")
    # A subclass inherits its parent's kind, and must not pass for it.
    own = vars(factory).get("kind") if isinstance(factory, type) else None
    return (spec.name if spec.factory else "") or own or getattr(factory, "__name__", detector.name), detector


def _study_detector(spec: DetectorSpec, tuned: bool, folder: Path = Path(), group: str = "") -> StudyDetector:
    (title, plain), settings = _named(spec, folder), spec.model_extra or {}
    known = plain.setting_names()
    if unknown := [name for name in (*settings, *(spec.grid or ())) if name not in known]:
        raise ValueError(f"{title} has no setting {unknown[0]!r}; {hint(unknown[0], [*known, 'grid', 'label'])}")
    if both := settings.keys() & (spec.grid or {}).keys():
        raise ValueError(f"{title} has both a value and a grid for {min(both)}: keep one")
    if spec.grid and not tuned:
        raise ValueError(f"the grid of {title} needs ood_val, and tune = true")
    template = plain.with_settings(**{name: _located(value, folder) for name, value in settings.items()})
    grid, fixed = spec.grid if tuned else {}, {*settings, *plain.changed_settings}
    if grid is None and fixed & template.search_space.keys():
        grid = {name: list(values) for name, values in template.search_space.items() if name not in fixed}
    detector = StudyDetector(spec.label or label(title, settings), template, grid, group)
    with noting_imports():  # of the functions that import when they run
        detector.code  # noqa: B018 - before anything runs, which might change a value that it covers
    return detector
