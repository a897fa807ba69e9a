"""Holds what a fit gives, and what it keeps so that it can go on with more rows."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from trajkern.core.activations import Activations
from trajkern.core.errors import NotUpdatableError
from trajkern.core.tensors import checked_count
from trajkern.detectors import Detector
from trajkern.detectors.framework.fit_state import FitState, compacted
from trajkern.detectors.framework.graph import all_components
from trajkern.detectors.framework.serialise import decode, encode
from trajkern.detectors.framework.serialise_state import (
    SHAPES_ONLY,
    dump_fit_state,
    dump_held,
    dump_label_list,
    restore_fit_state,
    restore_held,
    restore_label_list,
)
from trajkern.detectors.framework.updating import check_updatable
from trajkern.pipeline.calibration import Calibration
from trajkern.pipeline.head import FitHead, Head
from trajkern.pipeline.head_statistics import HeadStatistics
from trajkern.pipeline.origins import ExplanationData
from trajkern.pipeline.promise import Promise
from trajkern.pipeline.report import FitReport
from trajkern.splitting.held_rows import HeldRows

_PREFIX = "update"


@dataclass(frozen=True)
class PipelineState:
    """This is what a scorer needs of the data so far in order to learn more. It is on the CPU, and never changes.

    Held-out rows have the model's own logits, if any, so that a new head can be applied to them.

    Attributes:
        detector: The detector's statistics and the rows that it is standardised on.
        head: The `state_dict` of the `HeadStatistics`.
        calibration: The calibration rows.
        rows_read: The number of training rows so far, which is the position of the next.
    """

    detector: FitState
    head: dict[str, Any]
    calibration: HeldRows
    rows_read: int

    def dump(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        tensors: dict[str, Tensor] = {}
        head = {name: value for name, value in self.head.items() if name != "labels"}
        description = {
            "detector": dump_fit_state(self.detector, f"{_PREFIX}.detector", tensors),
            "head": encode(head, f"{_PREFIX}.head", tensors),
            "head_labels": dump_label_list(self.head["labels"]),
            "calibration": dump_held(self.calibration, f"{_PREFIX}.calibration", tensors),
            "rows_read": self.rows_read,
        }
        return description, tensors

    @staticmethod
    def restore(description: Mapping[str, Any], tensors: Mapping[str, Tensor], detector: Detector) -> "PipelineState":
        unused = dict(tensors)
        head = decode(description["head"], unused) | {"labels": restore_label_list(description["head_labels"])}
        HeadStatistics.from_state_dict(head, SHAPES_ONLY)
        return PipelineState(
            restore_fit_state(description["detector"], unused, detector),
            head,
            restore_held(description["calibration"], unused, detector),
            checked_count(description["rows_read"]),
        )


class Fit(NamedTuple):
    """This is the result of a fit. Without a false-alarm rate, it has only the head and the detector."""

    head: Head
    detector: Detector
    calibration: Calibration | None = None
    evidence: ExplanationData | None = None
    report: FitReport | None = None
    state: PipelineState | None = None


def check_can_go_on(detector: Detector, fit_head: FitHead, action: str, head: Head | None = None) -> None:
    """Refuses settings whose result cannot be computed from statistics that add up."""
    check_updatable(detector, detector.name, action)
    if fit_head == "path":
        raise NotUpdatableError(
            f"a scorer with fit_head='path' cannot {action}, because its probes are trained by gradient descent: "
            "call fit once with all the rows, or leave fit_head out"
        )
    learned_from = {need for each in all_components([detector]) if each.learns for need in each.requirements()}
    if head is not None and (head.fitted is not None or head.classes is not None) and learned_from & {"logits", "head"}:
        raise NotUpdatableError(
            f"{detector.name} cannot {action}, because it learns from logits whose columns would change: "
            "call fit once with all the rows, or pass fit_head=False and labels that number the model's outputs"
        )


def reads_head(detector: Detector) -> bool:
    return bool(detector.inputs & {"logits", "head"})


def needs_head(detector: Detector, promise: Promise) -> bool:
    """Returns whether held-out rows need a head's logits, to be scored or to be divided by class."""
    return reads_head(detector) or promise.per_class


def extra_fields(detector: Detector, fit_head: FitHead, promise: Promise) -> tuple[str, ...]:
    """Returns what held-out rows need besides the detector's fields, such as the features if a new head may come."""
    features = ("features",) if needs_head(detector, promise) and fit_head is not False else ()
    return (*features, "logits") if promise.per_class else features


def compacted_for(
    detector: Detector, head: Head, fit_head: FitHead, promise: Promise, rows: Activations
) -> Activations:
    """Returns what is kept of held-out rows. The model's logits are dropped once they can never be read again."""
    if head.fitted is not None and (fit_head or needs_head(detector, promise)):
        rows = rows.replace(logits=None)
    return compacted(detector, rows, extra_fields(detector, fit_head, promise))


def sample_of(
    chunks: Iterable[Activations], count: int, total: int, most: int, random: np.random.Generator
) -> HeldRows:
    """Returns at most `most` of the `count` compacted rows in `chunks`, which stand for `total` training rows."""
    parts = [HeldRows(chunk, 1, 0).thinned(most / count, random).rows for chunk in chunks]
    return HeldRows.of(parts, total).at_most(most, random)


def trimmed(held: HeldRows, detector: Detector, head: Head, fit_head: FitHead, promise: Promise) -> HeldRows:
    """Returns the rows without the fields that the finished detector turned out not to need."""
    return replace(held, rows=compacted_for(detector, head, fit_head, promise, held.rows))
