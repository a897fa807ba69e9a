"""Turns a detector's `FitState` into a JSON description and named tensors, and back, with every value checked."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from trajkern.core.activations import Activations
from trajkern.core.checks import check_seed
from trajkern.core.tensors import checked_count
from trajkern.detectors.framework.batch import check_layout, first_bad_row
from trajkern.detectors.framework.detector import Detector
from trajkern.detectors.framework.fit_state import (
    FitState,
    activations_of,
    class_index_of,
    fields_of,
    loaded_statistics,
)
from trajkern.detectors.framework.fitting import Fitting
from trajkern.detectors.framework.graph import all_components
from trajkern.detectors.framework.serialise import decode, encode
from trajkern.splitting.held_rows import HeldRows

SHAPES_ONLY = torch.device("meta")
"""Statistics are checked by loading them on this device, which allocates nothing for the sizes that a file declares."""


def dump_fit_state(state: FitState, prefix: str, tensors: dict[str, Tensor]) -> dict[str, Any]:
    """Returns the description, and adds to `tensors`."""
    return {
        "statistics": encode(state.statistics, f"{prefix}.statistics", tensors),
        "labels": dump_label_list(state.labels),
        "rows": state.rows,
        "seed": state.seed,
        "head_is_fitted": state.head_is_fitted,
        "val": state.val and dump_held(state.val, f"{prefix}.val", tensors),
        "by_val": state.by_val,
    }


def restore_fit_state(description: Mapping[str, Any], tensors: dict[str, Tensor], detector: Detector) -> FitState:
    """Undoes `dump_fit_state`, and takes what it uses out of `tensors`."""
    check_seed(description["seed"])
    state = FitState(
        decode(description["statistics"], tensors),
        restore_label_list(description["labels"]),
        checked_count(description["rows"]),
        description["seed"],
        bool(description["head_is_fitted"]),
        description["val"] and restore_held(description["val"], tensors, detector),
        bool(description["by_val"]),
    )
    if ("val" in detector.inputs) != (state.val is not None):
        raise ValueError("its held-out rows do not suit its detector")
    fitting = Fitting(None, None, state.seed, False, device=SHAPES_ONLY, layout=detector.layout)
    fitting.class_index = class_index_of(state.labels)
    for component, saved in zip(all_components([detector]), state.statistics, strict=True):
        loaded_statistics(component, saved, fitting)
    return state


def dump_held(held: HeldRows, prefix: str, tensors: dict[str, Tensor]) -> dict[str, Any]:
    fields = {name: encode(parts, f"{prefix}.{name}", tensors) for name, parts in fields_of(held.rows).items()}
    codes = encode(held.rows.labels, f"{prefix}.codes", tensors)
    return {"fields": fields, "codes": codes, "share": held.share, "total": held.total, "missing": held.missing}


def restore_held(description: Mapping[str, Any], tensors: dict[str, Tensor], detector: Detector) -> HeldRows:
    fields = {name: decode(parts, tensors) for name, parts in description["fields"].items()}
    rows: Activations = activations_of(fields, decode(description["codes"], tensors))
    parts = [part for each in fields_of(rows).values() for part in each]
    if not parts or not len(rows) or not isinstance(rows.labels, Tensor) or first_bad_row(parts) is not None:
        raise ValueError("its held-out rows are empty, or not finite")
    # The logits may be the model's own, where the detector reads a fitted head's.
    check_layout(rows, {name: widths for name, widths in detector.layout.items() if name in fields.keys() - {"logits"}})
    if not description["share"] > 0 or not description["total"] > 0:
        raise ValueError("its held-out rows stand for nothing")
    return HeldRows(rows, description["share"], description["total"], description["missing"])


def dump_label_list(labels: Sequence[Any]) -> list[Any]:
    """Returns the labels as JSON can hold them. It raises `TypeError` for others than numbers, strings and bytes."""
    if unknown := [label for label in labels if not isinstance(label, str | bytes | int | float | None)]:
        raise TypeError(f"a file holds labels that are numbers, strings or bytes, not {unknown[0]!r}")
    return [{"bytes": label.decode("latin-1")} if isinstance(label, bytes) else label for label in labels]


def restore_label_list(dumped: Sequence[Any]) -> list[Any]:
    return [label["bytes"].encode("latin-1") if isinstance(label, dict) else label for label in dumped]
