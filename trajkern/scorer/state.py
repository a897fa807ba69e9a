"""Holds everything that `Scorer.fit` learns, and converts it to and from its form in a file."""

from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from trajkern.core.cautions import Caution, caution
from trajkern.core.labels import dump_labels, restore_labels
from trajkern.core.tensors import checked_count
from trajkern.data.preprocessing import Preprocess, Preprocessing
from trajkern.data.scale import EIGHT_BITS, HIGH_BYTE, ImageScale, dump_scale, restore_scale
from trajkern.detectors import Detector
from trajkern.detectors.framework.serialise import dump_detector, restore_detector
from trajkern.input_checks import InputCheck
from trajkern.models.precision import checked_precision
from trajkern.pipeline.calibration import Calibration
from trajkern.pipeline.class_calibration import ClassCalibration
from trajkern.pipeline.head import Head
from trajkern.pipeline.origins import ExplanationData
from trajkern.pipeline.promise import ON_AVERAGE, Promise
from trajkern.pipeline.report import FitReport
from trajkern.pipeline.state import PipelineState
from trajkern.probes.fused import FusedProbes
from trajkern.scorer.vectors import VectorLayout

# These settings are saved as parts, since earlier releases refuse an unknown kind but ignore an unknown key.
_AUTOCAST, _PROMISE, _IMAGE_SCALE = "autocast", "promise", "image-scale"
_MOST_CLASSES = 1 << 22


@dataclass(frozen=True)
class State:
    detector: Detector
    head: Head
    calibration: Calibration
    model_fingerprint: str
    evidence: ExplanationData | None = None
    cautions: tuple[str, ...] = ()
    report: FitReport | None = None
    inputs: InputCheck | None = None
    preprocess: Preprocessing | None = None
    pipeline: PipelineState | None = None
    checks_weights: bool = True
    """This is False if the user has said that the model is the fit's, though its fingerprint differs."""
    vectors: VectorLayout | None = None
    """This is what a scorer without a model takes, and None for one with a model."""
    precision: str | None = None
    """This is the precision that the fit ran the model in, if one was chosen."""
    image_scale: ImageScale | None = None

    @property
    def device(self) -> torch.device:
        return self.calibration.scores.device

    @cached_property
    def scaled_preprocess(self) -> Preprocess | None:
        scale, described = self.image_scale, self.preprocess
        return scale.applied_to(described) if scale and described else described

    def to(self, device: torch.device) -> "State":
        self.detector.to(device)
        return replace(self, head=self.head.to(device), calibration=self.calibration.to(device))

    def cautions_at(self, rate: float) -> tuple[str, ...]:
        return *self.cautions, *self.calibration.cautions(rate, self.head.classes)

    def check_inputs(self, tensors: dict[str, Tensor]) -> None:
        if self.inputs is not None:
            self.inputs(tensors)

    def dump(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        detector, tensors = dump_detector(self.detector)
        if self.precision:
            detector["parts"].append(_part(_AUTOCAST, precision=self.precision))
        if (promise := self.calibration.promise) != ON_AVERAGE:
            detector["parts"].append(part := _part(_PROMISE, **asdict(promise)))
            if isinstance(self.calibration, ClassCalibration):
                part["settings"]["class_count"] = len(self.calibration.counts)
                tensors["calibration.columns"] = self.calibration.columns
        if self.image_scale not in (None, EIGHT_BITS, HIGH_BYTE):
            detector["parts"].append(_part(_IMAGE_SCALE))
        description: dict[str, Any] = {"model_fingerprint": self.model_fingerprint, "detector": detector}
        description |= dump_scale(self.image_scale)
        description["cautions"] = list(self.cautions)
        description["cautions_until"] = [list(getattr(message, "until", ())) for message in self.cautions]
        description["report"] = self.report and asdict(self.report)
        tensors["calibration.scores"] = self.calibration.scores
        if self.head.fitted is not None:
            tensors["head.weight"], tensors["head.bias"] = self.head.fitted
        if isinstance(self.head.classes, Tensor):
            tensors["head.classes"] = self.head.classes
        elif self.head.classes is not None:
            description["classes"] = dump_labels(self.head.classes)
        for key, extra in {"path_head": self.head.path, "explanation": self.evidence}.items():
            if extra is not None:
                description[key], extra_tensors = extra.dump()
                tensors |= extra_tensors
        description["inputs"] = self.inputs and self.inputs.dump()
        description["preprocess"] = self.preprocess and self.preprocess.steps
        if self.pipeline is not None:
            try:
                description["update"], extra_tensors = self.pipeline.dump()
                tensors |= extra_tensors
            except TypeError as error:
                caution(f"the file will score, but cannot go on learning: {error}")
        if self.vectors:
            description["vectors"] = asdict(self.vectors)
        return description, tensors

    @staticmethod
    def restore(description: dict[str, Any], tensors: dict[str, Tensor]) -> "State":
        fitted = (tensors["head.weight"], tensors["head.bias"]) if "head.weight" in tensors else None
        names = description.get("classes")
        classes = tensors.get("head.classes") if names is None else restore_labels(names)
        path, evidence = description.get("path_head"), description.get("explanation")
        if not isinstance(cautions := description.get("cautions", []), list):
            raise ValueError(f"its cautions are a {type(cautions).__name__}, not a list")
        untils = description.get("cautions_until") or [()] * len(cautions)
        saved, _ = _without_last_part(description["detector"], _IMAGE_SCALE)
        saved, promise = _without_last_part(saved, _PROMISE)
        saved, autocast = _without_last_part(saved, _AUTOCAST)
        calibration = _restore_calibration(promise, tensors)
        precision = None if autocast is None else checked_precision(autocast["precision"])
        detector, update = restore_detector(saved, tensors), description.get("update")
        if update and not (evidence and description.get("report")):
            raise ValueError("it has statistics, but no record of its fit")
        return State(
            detector,
            Head(fitted, classes, path and FusedProbes.restore(path, tensors)),
            calibration,
            description["model_fingerprint"],
            evidence and ExplanationData.restore(evidence, tensors),
            inputs=InputCheck.restore(description["inputs"]) if description.get("inputs") else None,
            preprocess=Preprocessing(description["preprocess"]) if description.get("preprocess") else None,
            cautions=tuple(Caution.of(str(text), until) for text, until in zip(cautions, untils, strict=False)),
            pipeline=PipelineState.restore(update, tensors, detector) if update else None,
            vectors=VectorLayout.restore(description["vectors"]) if description.get("vectors") else None,
            report=FitReport(**description["report"]) if description.get("report") else None,
            precision=precision,
            image_scale=restore_scale(description),
        )


def _part(kind: str, **settings: Any) -> dict[str, Any]:
    return {"kind": kind, "settings": settings, "uses": {}, "state": {}}


def _without_last_part(detector: dict[str, Any], kind: str) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """Takes off the last part if it is of this kind, and returns its settings too."""
    if not detector["parts"] or detector["parts"][-1]["kind"] != kind:
        return detector, None
    *parts, last = detector["parts"]
    return detector | {"parts": parts}, dict(last["settings"])


def _restore_calibration(settings: dict[str, Any] | None, tensors: dict[str, Tensor]) -> Calibration:
    if (scores := tensors["calibration.scores"]).ndim != 1 or not len(scores) or not scores.is_floating_point():
        raise ValueError(f"its calibration scores are {scores.dtype}, of shape {tuple(scores.shape)}")
    if settings is None:
        return Calibration(scores)
    promise = Promise.checked(settings["confidence"], settings["per_class"])
    if not promise.per_class:
        return Calibration(scores, promise.confidence)
    columns, count = tensors["calibration.columns"], checked_count(settings["class_count"])
    fits = columns.shape == scores.shape and columns.dtype is torch.int64
    if not fits or not 0 <= int(columns.min()) <= int(columns.max()) < count <= _MOST_CLASSES:
        raise ValueError(f"its calibration samples do not each have one of {count} classes")
    return ClassCalibration(scores, columns, count, promise.confidence)
