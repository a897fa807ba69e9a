"""Describes a scorer in a few lines, for `print`."""

import textwrap
from collections.abc import Sequence

from trajkern.core.errors import plain_text
from trajkern.detectors import Detector
from trajkern.detectors.statistics.routes import NoTransitions
from trajkern.pipeline.class_calibration import ClassCalibration
from trajkern.pipeline.origins import find_component
from trajkern.pipeline.promise import ON_AVERAGE, Promise
from trajkern.scorer.state import State

_WIDTH = 100
_INDENT = 15
_MOST_BLOCKS_NAMED = 4


def summary(
    model: object, detector: Detector, rate: float, promise: Promise, layers: Sequence[str] | None, state: State | None
) -> str:
    """Returns the settings and, after a fit, the blocks, the head, the split and the cautions."""
    changed = {name: value for name, value in vars(promise).items() if value} | detector.changed_settings
    settings = "".join(f", {name}={value!r}" for name, value in changed.items())
    kind = None if model is None else type(model).__name__
    title = f"Scorer({kind}, {detector.name!r}, false_alarm_rate={rate:g}{settings})"
    if state is None:
        return f"{title}, not fitted"
    inputs = ("vectors", str(state.vectors)) if state.vectors else ("blocks", _blocks(layers, detector))
    lines = [inputs, ("head", _head(state)), *_split(state)]
    lines += [("promise", _promise(state, rate))] if promise != ON_AVERAGE else []
    lines += [("precision", state.precision)] if state.precision else []
    lines += [("beware", message) for message in state.cautions_at(rate)]
    return plain_text("\n".join([title, *(_line(*line) for line in lines)]))


def _line(name: str, text: str) -> str:
    first = f"  {name}:".ljust(_INDENT)
    return textwrap.fill(text, _WIDTH, initial_indent=first, subsequent_indent=" " * _INDENT, break_on_hyphens=False)


def _blocks(layers: Sequence[str] | None, detector: Detector) -> str:
    dropped = "; too few for a trajectory, so that term is dropped" if find_component(detector, NoTransitions) else ""
    if not layers:
        return f"none{dropped or ' are read'}"
    named = layers if len(layers) <= _MOST_BLOCKS_NAMED else [*layers[:2], "...", layers[-1]]
    return f"{len(layers)} ({', '.join(named)}){dropped}"


def _head(state: State) -> str:
    if state.head.fitted is not None:
        kind = "linear" if state.head.path is None else "path probes"
        return f"{kind}, fitted for {len(state.head.fitted[0]):,} classes"
    if state.report is None:
        return "the model's own, if it has one"
    own = "the given logits" if state.vectors else "the model's own"
    return own if state.report.model_has_head else "none"


def _promise(state: State, rate: float) -> str:
    calibration = state.calibration
    text = calibration.promise.describe(rate)
    if not isinstance(calibration, ClassCalibration):
        return text
    at_once = "" if calibration.promise.confidence is None else ", for all at once"
    return f"{text}{at_once}; the classes have {min(calibration.counts):,} to {max(calibration.counts):,} samples"


def _split(state: State) -> list[tuple[str, str]]:
    calibration = f"{len(state.calibration):,} samples"
    if (report := state.report) is None:
        return [("calibration", f"{calibration}; an earlier release made this fit, and did not record from where")]
    fitted = [f"{report.train_rows:,} samples of train"] if report.train_rows else []
    fitted += [f"{report.detector_val_rows:,} held-out samples"] if report.detector_val_rows else []
    source = "val and train" if report.also_calibrated_on_train else "val" if report.calibrated_on_val else "train"
    how = f", by {report.processes} processes" if report.processes > 1 else ""
    lines = [
        ("fitted on", " and ".join(fitted) + how if fitted else "nothing, as this detector has nothing to learn"),
        ("calibration", f"{calibration} {'given to calibrate' if report.recalibrated else f'of {source}'}"),
    ]
    if report.updates:
        lines.append(("updates", f"{report.updates:,}, which the numbers above include"))
    if report.duplicates_left_out:
        lines.append(("left out", f"{report.duplicates_left_out:,} duplicates of held-out samples"))
    return lines
