"""Makes a scorer's next `State`, by a fit, an update or a new calibration. The earlier state is never changed."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor, nn

from trajkern.core.cautions import CALIBRATE, PARTIAL_FIT, caution, collecting_cautions, joined_cautions
from trajkern.core.data_names import CALIBRATION_DATA
from trajkern.core.errors import CalibrationWarning, ModelMismatchError, NotUpdatableError
from trajkern.detectors import Detector
from trajkern.input_checks import InputCheck, InputProfiler
from trajkern.input_checks.profiler import combined
from trajkern.models import Recorder, fingerprint
from trajkern.pipeline.assumptions import PASS_VAL
from trajkern.pipeline.distributed import check_agreement, run_distributed
from trajkern.pipeline.head import FitHead
from trajkern.pipeline.processes import joined_processes
from trajkern.pipeline.promise import Promise
from trajkern.pipeline.recalibrate import recalibrate
from trajkern.pipeline.run import run_pipeline
from trajkern.pipeline.state import Fit, check_can_go_on
from trajkern.pipeline.update import run_update
from trajkern.scorer.state import State
from trajkern.scorer.vectors import VectorReader, agreed_layout


@dataclass(frozen=True)
class Learning:
    """This holds the settings of a `Scorer` that each way of learning needs."""

    model: nn.Module | None
    recorder: Recorder
    rate: float
    promise: Promise
    fit_head: FitHead
    seed: int
    progress: bool

    def fit(self, recipe: Detector, train: Iterable[Any], val: Iterable[Any] | None) -> State:
        if self.model is None and _looks_like_labels(val):
            raise ValueError(
                "val must have shape (N, D), one row for each vector. If these are labels, they go with the vectors, "
                "as in fit((vectors, labels))"
            )
        detector, profiler = recipe.with_settings(), InputProfiler()
        reader, train, val = self._reading(None, train, val)
        with collecting_cautions() as cautions:
            options = self.rate, self.fit_head, self.seed, self.progress, profiler, self.promise
            fit = run_pipeline(self.recorder, detector, train, val, *options)
            inputs = profiler.finish()
            reader.ranges.warn_of_lost_length(detector, fit.head)
        state = self._checked(_state_of(fit, fingerprint(self.recorder.model), cautions, inputs))
        return replace(state, vectors=reader.layout, precision=self.recorder.precision)

    def fit_distributed(
        self, recipe: Detector, train: Iterable[Any], val: Iterable[Any] | None
    ) -> tuple[State, list[str] | None]:
        """Returns the state, and the blocks, which a process with an empty share has not found for itself."""
        profiler = InputProfiler()
        reader, train, val = self._reading(None, train, val)
        with joined_processes() as processes:
            weights = fingerprint(self.recorder.model)
            settings = {
                "the model's fingerprint": weights,
                "the detector": (recipe.name, recipe.changed_settings),
                "false_alarm_rate": self.rate,
                "confidence": self.promise.confidence,
                "per_class": self.promise.per_class,
                "layers": self.recorder._requested,
                "fit_head": self.fit_head,
                "seed": self.seed,
                "precision": self.recorder.precision,
            }
            check_agreement(processes, settings)
            with collecting_cautions() as cautions:
                options = self.rate, self.fit_head, self.seed, self.progress, profiler, self.promise
                fit, layers = run_distributed(processes, self.recorder, recipe, train, val, *options)
                inputs = combined(processes.gather(profiler))
                reader.ranges.warn_of_lost_length(fit.detector, fit.head)
            vectors = agreed_layout(processes.gather(reader.layout))
            everyone = joined_cautions(*processes.gather(cautions))
        state = self._checked(_state_of(fit, weights, everyone, inputs))
        return replace(state, vectors=vectors, precision=self.recorder.precision), layers

    def update(self, state: State, train: Iterable[Any], val: Iterable[Any] | None) -> State:
        check_can_go_on(state.detector, self.fit_head, "go on learning", state.head)
        if state.pipeline is None:
            # A fit judges by the settings, and so keeps nothing even where the data left the MLP unused.
            check_can_go_on(state.detector.with_settings(), self.fit_head, "go on learning")
            raise NotUpdatableError(
                "this scorer does not have the statistics of its fit, because an earlier release made it, or it was "
                "saved with updatable=False: call fit once with all the rows"
            )
        if state.checks_weights and fingerprint(self.recorder.model) != state.model_fingerprint:
            raise ModelMismatchError(
                "the model's weights have changed since the fit, so new rows cannot be added to the old: fit again. "
                "For the same model at another precision, save the scorer and load it with check_weights=False"
            )
        profiler = InputProfiler()
        _, train, val = self._reading(state, train, val)
        with collecting_cautions() as cautions:
            options = self.rate, self.fit_head, self.progress, profiler, self.promise
            fit = run_update(self.recorder, _fit_of(state), train, val, *options)
            inputs = combined([profiler], state.inputs)
        return self._checked(_next_state(state, fit, PARTIAL_FIT, cautions, inputs))

    def calibrate(self, state: State, batches: Iterable[Any]) -> State:
        profiler = InputProfiler()
        *_, batches = self._reading(state, (), batches, CALIBRATION_DATA)
        with collecting_cautions() as cautions:
            options = self.rate, self.fit_head, self.progress, profiler, self.promise
            fit = recalibrate(self.recorder, _fit_of(state), batches, *options)
            inputs = state.inputs and combined([profiler], state.inputs)
        return self._checked(_next_state(state, fit, CALIBRATE, cautions, inputs))

    def _checked(self, state: State) -> State:
        check_promise(state, self.rate, f"pass more data, or {PASS_VAL} with more")
        return state

    def _reading(
        self, state: State | None, train: Any, val: Any, val_role: str = "val"
    ) -> tuple[VectorReader, Any, Any]:
        """Returns a reader, and the data as the pipeline takes it. Only vectors pass through the reader."""
        reader = VectorReader(state.vectors if state else None)
        if self.model is not None:
            return reader, train, val
        return reader, *reader.read(train, val, val_role)


def check_promise(state: State, rate: float, advice: str) -> None:
    """Refuses a rate that the calibration set cannot keep at all, and warns of the classes that it cannot keep it for.

    The warning depends on the rate, so the state does not keep it.
    """
    state.calibration.check_size(rate, advice)
    for message in state.calibration.cautions(rate, state.head.classes):
        caution(message, CalibrationWarning)


def _looks_like_labels(val: Any) -> bool:
    """Tells whether `fit` was called as in scikit-learn, with a number or a name for each row in second place."""
    if isinstance(val, Tensor):
        return val.ndim == 1
    is_column = isinstance(val, list | tuple) or getattr(val, "ndim", None) == 1
    return is_column and np.isscalar(next(iter(val), None))


def _fit_of(state: State) -> Fit:
    return Fit(state.head, state.detector, state.calibration, state.evidence, state.report, state.pipeline)


def _state_of(fit: Fit, weights: str, cautions: Iterable[str], inputs: InputCheck | None) -> State:
    assert fit.calibration is not None
    parts = fit.detector, fit.head, fit.calibration, weights, fit.evidence, tuple(cautions), fit.report, inputs
    return State(*parts, pipeline=fit.state)


def _next_state(earlier: State, fit: Fit, call: str, cautions: Iterable[str], inputs: InputCheck | None) -> State:
    lasting = [message for message in earlier.cautions if call not in getattr(message, "until", ())]
    state = _state_of(fit, earlier.model_fingerprint, joined_cautions(lasting, cautions), inputs)
    kept = ("preprocess", "checks_weights", "vectors", "precision", "image_scale")
    return replace(state, **{name: getattr(earlier, name) for name in kept})
