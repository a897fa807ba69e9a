"""Holds what a fitted detector keeps in order to go on learning, and tells which detectors can."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trajkern.core.activations import Activations
from trajkern.core.sampling import ClassIndex
from trajkern.core.seeds import SeedStream
from trajkern.core.tensors import restored_like
from trajkern.detectors.framework.batch import TENSOR_FIELDS, Batch, tensors_of
from trajkern.detectors.framework.component import Component
from trajkern.detectors.framework.fitting import MAX_VAL_ROWS, VAL_SHARE, Fitting
from trajkern.detectors.framework.graph import all_components
from trajkern.models.readings import FurtherPass
from trajkern.splitting.held_rows import HeldRows, label_codes
from trajkern.splitting.update import Purpose

_FEWEST_VAL_ROWS = 200
_VAL_TOLERANCE = 0.02

Statistics = dict[str, Any]
"""This holds the values of one component's `accumulated` fields, as plain data on the CPU."""


@dataclass(frozen=True)
class FitState:
    """This is all that a fit needs of the rows so far. Nothing changes it, so detectors may share its tensors.

    Attributes:
        statistics: Each component's statistics, in the order of `all_components`.
        labels: The label of each class number.
        rows: The number of rows in the statistics.
        seed: The fit's seed.
        head_is_fitted: Whether the logits come from a head that was fitted on these rows.
        val: The rows that the detector is standardised on, if it needs any.
        by_val: Whether the training rows went uncounted, so that each `val` stands for as many rows as it has.
    """

    statistics: list[Statistics]
    labels: list[Any]
    rows: int
    seed: int
    head_is_fitted: bool = False
    val: HeldRows | None = None
    by_val: bool = False


def obstacle_to_updating(root: Component) -> str | None:
    """Returns why a detector cannot go on learning, as the end of a sentence, or None if it can."""
    for component in all_components([root]):
        name = getattr(component, "kind", type(component).__name__)
        subject = "it" if component is root else f"its component {name!r}"
        if not component.accumulates:
            return f"what {subject} learns is not a statistic that more rows can be added to"
        if any(isinstance(reading, FurtherPass) for reading in component.own_readings()):
            return f"{subject} would need the held-out images again"
        if "val_labels" in component.requirements():
            return f"{subject} is fitted on the labels of held-out rows, which are not kept"
    return None


def build_statistics(component: Component, fitting: Fitting) -> dict[str, Any]:
    """Returns an empty value for each of the component's `accumulated` fields."""
    return {name: build(component, fitting) for name, build in component.statistic_builders().items()}


def statistics_of(component: Component) -> Statistics:
    """Returns a copy of what the component has accumulated."""
    return {name: saved_statistic(getattr(component, name)) for name in component.statistic_builders()}


def saved_statistic(statistic: Any) -> Any:
    if isinstance(statistic, Tensor):
        return statistic.detach().to("cpu", copy=True)
    return statistic.state_dict() if hasattr(statistic, "state_dict") else statistic


def loaded_statistics(component: Component, saved: Statistics, fitting: Fitting) -> dict[str, Any]:
    """Checks saved statistics against the widths and classes of `fitting`, and returns working copies."""
    statistics = build_statistics(component, fitting)
    for name, empty in statistics.items():
        if hasattr(empty, "load_state_dict"):
            empty.load_state_dict(saved[name])
        elif isinstance(empty, Tensor):
            statistics[name] = restored_like(saved[name], empty)
        elif isinstance(saved[name], Tensor):  # a number, to which tensors were added
            statistics[name] = saved[name].to(fitting.device, copy=True)
        else:
            statistics[name] = empty + saved[name]
    return statistics


def class_index_of(labels: Sequence[Any]) -> ClassIndex:
    index = ClassIndex()
    index.numbers = {label: number for number, label in enumerate(labels)}
    if len(index.numbers) != len(labels):
        raise ValueError("a label is listed twice")
    return index


def compacted(root: Component, rows: Activations, also: Sequence[str] = ()) -> Activations:
    """Returns a copy on the CPU of what the components keep of held-out rows, and of the fields in `also`."""
    batch, kept = Batch(rows), {name: [getattr(rows, name)] for name in also if getattr(rows, name) is not None}
    for component in all_components([root]):
        kept |= {name: tensors for name, tensors in component.held_out_fields(batch).items() if tensors}
    with torch.inference_mode(False):
        return activations_of({name: [_copy(x) for x in tensors] for name, tensors in kept.items()}, label_codes(rows))


def fields_of(rows: Activations) -> dict[str, list[Tensor]]:
    """Returns the tensors of each field and reading that the rows have."""
    return {name: tensors for name in (*TENSOR_FIELDS, *rows.readings) if (tensors := tensors_of(rows, name))}


def activations_of(fields: Mapping[str, list[Tensor]], labels: Any) -> Activations:
    """Undoes `fields_of`."""
    features, logits = (fields[name][0] if name in fields else None for name in ("features", "logits"))
    readings = {name: tensors for name, tensors in fields.items() if name not in TENSOR_FIELDS}
    return Activations(features, logits, fields.get("states"), labels, readings)


def val_purpose(held: HeldRows) -> Purpose:
    """Returns the limits on the rows that a detector is standardised on."""
    return Purpose(held, MAX_VAL_ROWS, 0.8 * VAL_SHARE, _VAL_TOLERANCE, _FEWEST_VAL_ROWS)


def keeping_random(seed: int) -> np.random.Generator:
    """Returns the generator that chooses which held-out rows to keep, where there are too many."""
    return np.random.default_rng((seed, SeedStream.KEPT_ROWS))


def _copy(tensor: Tensor) -> Tensor:
    """Widens half precision, so that the rows of all updates can be joined and stored."""
    return tensor.detach().to("cpu", torch.promote_types(tensor.dtype, torch.float32), copy=True)
