"""Tries a study's detectors on a model, to find which of them it cannot run, and how much each will keep."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache

import torch
from torch import Tensor

from trajkern.core.activations import Activations
from trajkern.core.errors import MissingInputError, describe
from trajkern.detectors.framework.graph import all_components
from trajkern.models import Recorder
from trajkern.models.readings import MapReading, Reading
from trajkern.study.config.detectors import StudyDetector
from trajkern.study.config.models import StudyModel, sample_images
from trajkern.study.config.sizes import Shape, estimated_bytes
from trajkern.study.config.splits import Splits

_MOST_BYTES_IN_ALL = 10**9
""""all" leaves out a detector that is larger than this, and than 1.5 times the training features, which kNN keeps."""


@dataclass
class Support:
    """Says what the detectors of a study come to on one model. Reasons and sizes are by the detector's label."""

    unsupported: dict[str, str] = field(default_factory=dict)
    """These are the members of a group that the model or the data cannot serve."""
    left_out: dict[str, str] = field(default_factory=dict)
    """These are the members of "all" that only "supported", or their own name, would run."""
    sizes: dict[str, int | None] = field(default_factory=dict)
    reading_bytes: dict[Reading, int] = field(default_factory=dict)
    """This is what each reading takes in the cache for one image."""


def check_support(model: StudyModel, detectors: Sequence[StudyDetector], splits: Splits) -> Support:
    """Runs the model on a sample image for each reading. A detector that the study names is always left to try."""
    support, shape = Support(), _shape(model, splits)
    may_fit_head = splits.train.images.labels is not None and model.spec.fit_head is not False
    lacks = {
        "labels": splits.train.images.labels is None and "id.train has none",
        "logits": model.sample.logits is None and not may_fit_head and "the model has no head, and none is fitted",
        "head": model.lacks_weights and not may_fit_head and "the model has no linear head, and none is fitted",
        "states": not model.sample.states and "the model has no blocks",
    }
    trial = _Trial(model, shape, may_fit_head)
    for detector in detectors:
        label, template = detector.label, detector.template
        size = support.sizes[label] = estimated_bytes(template, shape)
        if detector.group == "all" and template.condition:
            support.left_out[label] = template.condition
        elif detector.group == "all" and (size or 0) > max(_MOST_BYTES_IN_ALL, 6 * shape.rows * shape.features):
            support.left_out[label] = f"it would keep about {(size or 0) / 1e9:,.1f} GB"
        elif detector.group and (missing := template.missing_settings):
            support.unsupported[label] = f"it needs the setting {' and '.join(missing)}: give it a table of its own"
        elif detector.group and (needs := [need for need in lacks if lacks[need] and need in template.inputs]):
            support.unsupported[label] = f"it needs {needs[0]}, but {lacks[needs[0]]}"
        else:
            try:
                support.reading_bytes |= trial.reading_bytes(detector)
            except MissingInputError as error:
                if detector.group:
                    support.unsupported[label] = describe(error)
            except Exception:  # the run will meet it again, and list it as that detector's failure
                continue
    return support


def _shape(model: StudyModel, splits: Splits) -> Shape:
    sample, classes = model.sample, len(set(splits.train.images.labels or [0]))
    assert sample.features is not None
    logits = classes if sample.logits is None or model.spec.fit_head else sample.logits.shape[1]
    states = tuple(state.shape[1] for state in sample.states or ())
    return Shape(len(splits.train.images), classes, sample.features.shape[1], logits, states)


class _Trial:
    """Records readings on one image. The model is loaded when the first is asked for."""

    def __init__(self, model: StudyModel, shape: Shape, may_fit_head: bool) -> None:
        self._model, self._load = model, cache(model.load)
        self._head: tuple[Tensor, Tensor] | None = None
        if model.lacks_weights and may_fit_head:  # this stands for the head that will be fitted
            self._head = torch.eye(max(2, shape.classes), shape.features), torch.zeros(max(2, shape.classes))

    def reading_bytes(self, detector: StudyDetector) -> dict[Reading, int]:
        """Returns the size of each reading of the detector's grid. Of further passes, only its first point is run."""
        every = detector.readings(self._model.std)
        if not every:
            return {}
        first = detector.candidates(self._model.std)[0].detector
        tried = [each for each in every if isinstance(each, MapReading) or each in first.readings]
        module, preprocess = self._load()
        recorder = Recorder(module, self._model.spec.layers, tried)
        acts: Activations = recorder(preprocess(sample_images()[0])[None], self._head)
        if first.condition and not any(each.learns for each in all_components([first])):
            first.fit(acts, acts, self._head or recorder.head, progress=False)  # it checks the condition itself
        assert acts.features is not None  # they stand for a reading that awaits its fit
        sizes = {each: sum(part.nbytes for part in acts.readings.get(each.key, [acts.features])) for each in tried}
        by_type = {type(each): size for each, size in sizes.items()}
        return {each: sizes.get(each, by_type.get(type(each), 0)) for each in every}
