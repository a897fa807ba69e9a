"""Turns the detectors that a study names into unfitted detectors, each with the grid that it is tuned on."""

from dataclasses import dataclass, field
from functools import cached_property

from trajkern.core.errors import hint
from trajkern.detectors import Detector, create_detector, list_detectors
from trajkern.detectors.framework.batch import tensor_names
from trajkern.detectors.framework.detector_base import readings_of
from trajkern.detectors.framework.graph import all_components
from trajkern.models.readings import MapReading, Perturbation, Reading
from trajkern.pipeline.candidates import Candidate, Grid, candidates_of, label
from trajkern.study.config.detector_keys import detectors_key
from trajkern.study.config.problems import Problems
from trajkern.study.config.spec import DetectorSpec, Study


@dataclass(frozen=True, eq=False)
class StudyDetector:
    """One detector of a study: its label in the results, an unfitted detector with its settings, and its grid."""

    label: str
    template: Detector
    grid: Grid | None
    """None stands for the detector's own search space, with its defaults to fall back on."""
    _readings: dict[tuple[float, ...] | None, list[Reading]] = field(default_factory=dict, init=False, repr=False)

    def candidates(self, std: tuple[float, ...] | None, family: int = 0) -> list[Candidate]:
        """Returns an unfitted detector for each point of the grid. ODIN's step is in pixels, so it is given `std`."""
        lacks_std = "std" in self.template.setting_names() and self.template.setting("std") is None
        return candidates_of(self.template.with_settings(**{"std": std} if lacks_std else {}), self.grid, family)

    @cached_property
    def key(self) -> str:
        """Returns a hash that changes with the settings, the grid, or the components that the name stands for."""
        return detectors_key(each.detector for each in self.candidates(None))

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
        """Returns whether it needs a second pass, on inputs that are moved along a gradient."""
        return any(isinstance(reading, Perturbation) for reading in self.template.readings)

    @property
    def tensors_read(self) -> tuple[str, ...]:
        """Returns the names of the tensors that it reads. Only detectors that agree on them are fitted together.

        Rows are cut into chunks by the widths that are read, so any other grouping would change a result's last bits.
        """
        optional = {field for component in all_components([self.template]) for field in component.optional}
        return (*tensor_names(self.template.inputs | optional), *(reading.key for reading in self.map_readings))


def study_detectors(study: Study, problems: Problems) -> list[StudyDetector]:
    """Returns the detectors of a study. Those with a mistake are left out, and added to `problems`."""
    detectors: dict[str, StudyDetector] = {}
    for spec in study.detectors or [DetectorSpec(name=name) for name in list_detectors()]:
        with problems.at("detectors"):
            detector = _study_detector(spec, study.tune and study.ood_val is not None)
            if detectors.setdefault(detector.label, detector) is not detector:
                raise ValueError(f"two are called {detector.label!r}: give one a label")
    return list(detectors.values())


def _study_detector(spec: DetectorSpec, tuned: bool) -> StudyDetector:
    names = list_detectors(heat_maps=True)
    if unknown := [piece for piece in spec.name.split("+") if piece not in names]:
        raise ValueError(f"there is no detector {unknown[0]!r}; {hint(unknown[0], names)}")
    settings, known = spec.model_extra or {}, create_detector(spec.name).setting_names()
    if unknown := [name for name in (*settings, *(spec.grid or ())) if name not in known]:
        raise ValueError(f"{spec.name} has no setting {unknown[0]!r}; {hint(unknown[0], [*known, 'grid', 'label'])}")
    if both := settings.keys() & (spec.grid or {}).keys():
        raise ValueError(f"{spec.name} has both a value and a grid for {min(both)}: keep one")
    if spec.grid and not tuned:
        raise ValueError(f"the grid of {spec.name} needs ood_val, and tune = true")
    template, grid = create_detector(spec.name, **settings), spec.grid if tuned else {}
    if grid is None and settings.keys() & template.search_space.keys():
        grid = {name: list(values) for name, values in template.search_space.items() if name not in settings}
    detector = StudyDetector(spec.label or label(spec.name, settings), template, grid)
    detector.candidates(None)
    return detector
