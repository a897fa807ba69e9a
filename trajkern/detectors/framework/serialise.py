"""Turns a fitted detector into a JSON description and named tensors, and back, from its declaration alone."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from trajkern.core.errors import FileFormatError
from trajkern.detectors.framework.component import Component
from trajkern.detectors.framework.component_base import KINDS
from trajkern.detectors.framework.detector import Detector
from trajkern.detectors.framework.fitting import CPU
from trajkern.detectors.framework.given_array import GivenArray
from trajkern.detectors.framework.graph import all_components
from trajkern.ops.base import SAVED_OPS
from trajkern.ops.knn.segments import SegmentedBank

MAX_COMPONENTS = 1000


def dump_detector(detector: Detector) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Returns the description and the tensors. Its "parts" list each component once, with the detector last."""
    description: dict[str, Any] = {"layout": detector.layout, "parts": []}
    tensors: dict[str, Tensor] = {}
    components = all_components([detector])
    for number, component in enumerate(components):
        prefix = f"detector.{number}.{component.kind}"
        uses = {name: components.index(used) for name, used in component.used.items()}
        state = {name: encode(value, f"{prefix}.{name}", tensors) for name, value in component.state.items()}
        description["parts"].append({**_recipe(component, tensors), "uses": uses, "state": state})
    return description, tensors


def restore_detector(description: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Detector:
    """Rebuilds a fitted detector from the result of `dump_detector`. The tensors must be on the CPU."""
    if (count := len(description["parts"])) > MAX_COMPONENTS:
        raise ValueError(f"it declares {count:,} parts, over the limit of {MAX_COMPONENTS:,}")
    components: list[Component] = []
    unused = dict(tensors)  # each serves once, so that a small file cannot ask for many copies
    for entry in description["parts"]:
        component = _from_recipe(entry, unused)
        vars(component).update({name: components[entry["uses"][name]] for name in component.used})
        saved = [name for name in component.stored_names() if name in entry["state"] or not hasattr(component, name)]
        vars(component).update({name: decode(entry["state"][name], unused) for name in saved})
        components.append(component)
    detector = components[-1]
    if not isinstance(detector, Detector):
        raise ValueError(f"its last part, {detector.kind}, is not a detector")
    detector.mark_fitted(description["layout"], CPU)
    return detector


def _recipe(component: Component, tensors: dict[str, Tensor]) -> dict[str, Any]:
    if KINDS.get(getattr(component, "kind", "")) is not type(component):
        raise TypeError(f"{type(component).__name__} cannot be saved until it is registered, or declares a kind")
    kind = component.kind
    settings = {name: _encode_setting(value, f"{kind}.{name}", tensors) for name, value in component.settings.items()}
    return {"kind": kind, "settings": settings}


def _encode_setting(value: Any, name: str, tensors: dict[str, Tensor]) -> Any:
    if isinstance(value, Component):
        return _recipe(value, tensors)
    if isinstance(value, GivenArray):
        return encode(value.values.clone(), f"detector.setting.{len(tensors)}.{name}", tensors)
    if isinstance(value, tuple | list):
        return [_encode_setting(item, name, tensors) for item in value]
    if isinstance(value, dict):
        return {"dict": _encode_setting(list(value.items()), name, tensors)}
    return _scalar(value, f"the setting {name}", "a number, a string or None")


def _decode_setting(value: Any, tensors: dict[str, Tensor]) -> Any:
    if isinstance(value, list):
        return tuple(_decode_setting(item, tensors) for item in value)
    if not isinstance(value, dict):
        return value
    if value.keys() == {"tensor"}:
        return tensors.pop(value["tensor"])  # which its component checks, and makes a GivenArray again
    return dict(_decode_setting(value["dict"], tensors)) if value.keys() == {"dict"} else _from_recipe(value, tensors)


def _from_recipe(recipe: Mapping[str, Any], tensors: dict[str, Tensor]) -> Component:
    if recipe["kind"] not in KINDS:
        raise FileFormatError(
            f"the file uses {recipe['kind']!r}, which this trajkern does not have: "
            "upgrade trajkern, or import the module that defines it"
        )
    settings = {name: _decode_setting(value, tensors) for name, value in recipe["settings"].items()}
    return KINDS[recipe["kind"]](**settings)


def encode(value: Any, name: str, tensors: dict[str, Tensor]) -> Any:
    if isinstance(value, Tensor):
        tensors[name] = value
        return {"tensor": name}
    if isinstance(value, list):
        return [encode(item, f"{name}.{index}", tensors) for index, item in enumerate(value)]
    if isinstance(value, tuple):
        return {"tuple": encode(list(value), name, tensors)}
    if isinstance(value, dict):  # as pairs, since JSON would turn every key into a string
        return {"dict": encode([list(pair) for pair in value.items()], name, tensors)}
    for op_name, op in _savable_ops().items():
        if isinstance(value, op):
            state = {key: encode(tensor, f"{name}.{key}", tensors) for key, tensor in value.state_dict().items()}
            return {"op": op_name, "state": state}
    return _scalar(value, name, "a tensor, an op, a number, a string or None")


def _savable_ops() -> dict[str, Any]:
    return SAVED_OPS | {SegmentedBank.saved_name: SegmentedBank}


def _scalar(value: Any, name: str, allowed: str) -> Any:
    plain = value.item() if isinstance(value, np.generic) else value
    if not isinstance(plain, int | float | str | None):
        raise TypeError(
            f"{name} is a {type(value).__name__}, which a file cannot hold: "
            f"make it {allowed}, or a list, tuple or dict of those"
        )
    return plain


def decode(value: Any, tensors: dict[str, Tensor]) -> Any:
    if isinstance(value, list):
        return [decode(item, tensors) for item in value]
    if not isinstance(value, dict):
        return value
    if value.keys() == {"tuple"}:
        return tuple(decode(value["tuple"], tensors))
    if value.keys() == {"dict"}:
        return dict(decode(value["dict"], tensors))
    if value.keys() == {"op", "state"}:
        return _savable_ops()[value["op"]].from_state_dict(
            {key: decode(item, tensors) for key, item in value["state"].items()}
        )
    # Earlier releases wrote a dict of plain values as it was.
    return tensors.pop(value["tensor"]) if value.keys() == {"tensor"} else value
