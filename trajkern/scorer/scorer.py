"""The `Scorer` class."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from trajkern.core.activations import Labels
from trajkern.core.checks import check_count, check_seed
from trajkern.core.errors import MissingInputError, ModelMismatchError, NotFittedError
from trajkern.detectors import Detector
from trajkern.detectors.framework.registry import as_detector
from trajkern.io import storage
from trajkern.models import fingerprint, split_batch
from trajkern.pipeline.calibration import check_sample_count, checked_rate
from trajkern.pipeline.head import FitHead, checked_fit_head
from trajkern.pipeline.record import recorder_for
from trajkern.pipeline.run import run_pipeline
from trajkern.scorer.explanation import Explanation, neighbours_of, transitions_of
from trajkern.scorer.export import export_onnx, export_program
from trajkern.scorer.output import ScorerOutput
from trajkern.scorer.run import score_images, score_recorded
from trajkern.scorer.state import State


class Scorer:
    """Runs an unmodified model once, and says how unusual each input is. It follows the model between devices.

    Args:
        model: any module that takes one batch of images.
        detector: a name from `list_detectors`, or a detector, whose settings are copied.
        false_alarm_rate: the largest expected share of in-distribution (ID) inputs flagged as OOD.
        layers: names from `model.named_modules()` to record in place of the native blocks.
        fit_head: whether to fit a linear head; by default, only if the model's own does not predict the labels.
            "path" fits path probes, as `PathClassifier` does.
        seed: fixes the splits and the fit.
        settings: the detector's, such as `k`.
    """

    # So that setting an attribute which has no effect, such as `scorer.k`, is refused.
    __slots__ = ("__weakref__", "_fit_head", "_model", "_rate", "_recipe", "_recorder", "_seed", "_state")

    def __init__(
        self,
        model: nn.Module,
        detector: str | Detector = "default",
        false_alarm_rate: float = 0.05,
        *,
        layers: Sequence[str] | None = None,
        fit_head: FitHead = None,
        seed: int = 0,
        **settings: Any,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, not a {type(model).__name__}")
        check_seed(seed)
        self._recipe = as_detector(detector, **settings)
        self._rate = checked_rate(false_alarm_rate)
        self._fit_head = checked_fit_head(fit_head)
        self._seed = int(seed)
        self._model = model
        self._recorder = recorder_for(model, [self._recipe], layers, states=self._fit_head == "path")
        self._state: State | None = None

    def fit(self, train: Iterable[Any], val: Iterable[Any] | None = None, *, progress: bool = True) -> "Scorer":
        """Fit and calibrate on batches of ID (inputs, labels), each read once. A failed fit changes nothing."""
        detector = self._recipe.with_settings()
        head, calibration, explanation_data = run_pipeline(
            self._recorder, detector, train, val, self._rate, self._fit_head, self._seed, progress
        )
        assert calibration is not None
        self._state = State(detector, head, calibration, fingerprint(self._model), explanation_data)
        return self

    def __call__(self, inputs: Any) -> ScorerOutput:
        """Score one batch of preprocessed images."""
        state = self._state_beside_model()
        return self._output(state, *score_images(self._recorder, state.detector, state.head, split_batch(inputs)[0]))

    def explain(self, image: Any, neighbours: int = 5) -> Explanation:
        """A preprocessed image's surprise at each transition beside the ID range, and its nearest training images."""
        check_count("neighbours", neighbours)
        state = self._state_beside_model()
        if state.evidence is None:
            raise MissingInputError("this scorer's file does not hold what an explanation needs: fit it again")
        if not state.evidence.tensors:
            raise MissingInputError(
                f"{state.detector.name} keeps neither a trajectory nor the training features: "
                f"use the default detector, or {state.detector.name}+trajectory"
            )
        images = split_batch(image)[0].to(self._recorder.device)
        images = images[None] if images.ndim == 3 else images
        if images.shape[:1] != (1,):
            raise ValueError(f"explain takes one image, or a batch of one, not the shape {tuple(images.shape)}")
        acts = self._recorder(images, state.head.fitted)
        out = self._output(state, *score_recorded(state.detector, state.head, images, acts))
        if not out.score.isfinite().all():
            raise ValueError("this image, or what the model makes of it, has a NaN or an infinity")
        return Explanation(
            None if out.label is None else out.label.tolist()[0],
            float(out.score),
            float(out.p_value),
            bool(out.is_ood),
            transitions_of(state.detector, state.evidence, acts, self.layers or []),
            neighbours_of(state.detector, state.evidence, acts, neighbours),
        )

    def save(self, path: storage.FilePath, metadata: Mapping[str, str] | None = None) -> None:
        """Write one safetensors file, atomically, without the model. `storage.read_metadata` returns `metadata`."""
        description, tensors = self._fitted_state().dump()
        options = {
            "false_alarm_rate": self._rate,
            "layers": self.layers,
            "fit_head": self._fit_head,
            "seed": self._seed,
        }
        storage.write(path, {**description, "options": options}, tensors, metadata or {})

    def export(self, example: Any) -> torch.export.ExportedProgram:
        """The model and the scorer as one program of torch's own operators, for any number of images like `example`.

        It returns a dict with the fields of `ScorerOutput`. Where labels are not integers, `label` indexes `classes`.
        """
        return export_program(self._recorder, self._state_beside_model(), self._rate, split_batch(example)[0])

    def export_onnx(self, example: Any, path: storage.FilePath) -> None:
        """Write `export`'s program as an ONNX file, with the input `images`."""
        export_onnx(self.export(example), self._fitted_state(), path)

    @classmethod
    def load(
        cls, path: storage.FilePath, model: nn.Module, *, check_weights: bool = True, verify: bool = False
    ) -> "Scorer":
        """Open a saved scorer for the model that it was fitted on.

        The file is held to its checksums. `verify` includes a bank's rows of 1 GiB or more, which takes reading them.
        """
        with storage.read(path, verify=verify) as (description, tensors):
            state = State.restore(description, tensors)
            options = _checked_options(**description["options"])
        if check_weights and fingerprint(model) != state.model_fingerprint:
            raise ModelMismatchError(
                f"{path} was fitted on a model with other weights: load those, or fit again. "
                "For the same model at another precision, pass check_weights=False"
            )
        scorer = cls(model, state.detector, **options)
        scorer._state = state.to(scorer._recorder.device)
        return scorer

    @property
    def false_alarm_rate(self) -> float:
        """It can be changed after `fit`, as far down as the calibration samples allow."""
        return self._rate

    @false_alarm_rate.setter
    def false_alarm_rate(self, rate: float) -> None:
        rate = checked_rate(rate)
        if self._state is not None:
            check_sample_count(self.calibration_size, rate, "fit a new Scorer at that rate")
        self._rate = rate

    @property
    def model(self) -> nn.Module:
        return self._model

    @property
    def detector(self) -> Detector:
        return self._recipe if self._state is None else self._state.detector

    @property
    def layers(self) -> list[str] | None:
        """The names of the recorded blocks; None until the model has run."""
        return self._recorder.layers

    @property
    def classes(self) -> Labels | None:
        """The label of each column of the logits; None where it is the column's index."""
        return self._fitted_state().head.classes

    @property
    def head_fitted(self) -> bool:
        """Whether logits and labels come from a fitted head, not from the model's."""
        return self._fitted_state().head.fitted is not None

    @property
    def calibration_size(self) -> int:
        return len(self._fitted_state().calibration)

    def _output(self, state: State, logits: torch.Tensor | None, score: torch.Tensor) -> ScorerOutput:
        p_value = state.calibration.p_value(score)
        return ScorerOutput(logits, score, p_value, p_value <= self._rate, state.head.classes)

    def _fitted_state(self) -> State:
        if self._state is None:
            raise NotFittedError("this Scorer is not fitted: call fit, or Scorer.load, first")
        return self._state

    def _state_beside_model(self) -> State:
        state, device = self._fitted_state(), self._recorder.device
        if state.device != device:
            state = self._state = state.to(device)
        return state


def _checked_options(false_alarm_rate: Any, layers: Any, fit_head: Any, seed: Any, **_: Any) -> dict[str, Any]:
    """A file's, apart from the model, so that a bad one counts as damage."""
    check_seed(seed)
    if not isinstance(layers, list | None) or not all(isinstance(name, str) for name in layers or ()):
        raise TypeError(f"layers must be a list of names, not {layers!r}")
    rate = checked_rate(false_alarm_rate)
    return {"false_alarm_rate": rate, "layers": layers, "fit_head": checked_fit_head(fit_head), "seed": seed}
