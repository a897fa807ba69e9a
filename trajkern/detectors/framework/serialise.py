"""Turns a fitted detector into a JSON description and named tensors, and back, from its declaration alone."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from trajkern.core.errors import FileFormatError
from trajkern.detectors.framework.component import CPU, KINDS, Component, walk
from trajkern.detectors.framework.detector import Detector
from trajkern.ops import KnnBank, Mahalanobis, Surprise

MAX_PARTS = 1000

_OPS: dict[str, Any] = {"knn-bank": KnnBank, "mahalanobis": Mahalanobis, "surprise": Surprise}


def dump_detector(detector: Detector) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """A part that several others use is written once. The detector itself is the last part."""
    description: dict[str, Any] = {"layout": detector.layout, "parts": []}
    tensors: dict[str, Tensor] = {}
    parts = walk([detector])
    for number, part in enumerate(parts):
        prefix = f"detector.{number}.{part.kind}"
        description["parts"].append(
            {
                **_recipe(part),
                "uses": {name: parts.index(used) for name, used in part.used.items()},
                "state": {name: _encode(value, f"{prefix}.{name}", tensors) for name, value in part.state.items()},
            }
        )
    return description, tensors


def restore_detector(description: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Detector:
    """The inverse of `dump_detector`, for tensors on the CPU."""
    if (count := len(description["parts"])) > MAX_PARTS:
        raise ValueError(f"it declares {count:,} parts, over the limit of {MAX_PARTS:,}")
    parts: list[Component] = []
    unused = dict(tensors)  # each serves once, so that a small file cannot ask for many copies
    for entry in description["parts"]:
        part = _from_recipe(entry)
        vars(part).update({name: parts[entry["uses"][name]] for name in part.used})
        vars(part).update({name: _decode(entry["state"][name], unused) for name in part.stored_names()})
        parts.append(part)
    detector = parts[-1]
    if not isinstance(detector, Detector):
        raise ValueError(f"its last part, {detector.kind}, is not a detector")
    detector.mark_fitted(description["layout"], CPU)
    return detector


def _recipe(part: Component) -> dict[str, Any]:
    if KINDS.get(getattr(part, "kind", "")) is not type(part):
        raise TypeError(f"{type(part).__name__} cannot be saved until it is registered, or declares a kind")
    settings = {
        name: _recipe(value) if isinstance(value, Component) else value for name, value in part.settings.items()
    }
    return {"kind": part.kind, "settings": settings}


def _from_recipe(recipe: Mapping[str, Any]) -> Component:
    if recipe["kind"] not in KINDS:
        raise FileFormatError(
            f"the file uses {recipe['kind']!r}, which this trajkern does not have: "
            "upgrade trajkern, or import the module that defines it"
        )
    settings = recipe["settings"].items()
    return KINDS[recipe["kind"]](**{name: _from_recipe(v) if isinstance(v, dict) else v for name, v in settings})


def _encode(value: Any, name: str, tensors: dict[str, Tensor]) -> Any:
    if isinstance(value, Tensor):
        tensors[name] = value
        return {"tensor": name}
    if isinstance(value, list):
        return [_encode(item, f"{name}.{index}", tensors) for index, item in enumerate(value)]
    for op_name, op in _OPS.items():
        if isinstance(value, op):
            state = {key: _encode(tensor, f"{name}.{key}", tensors) for key, tensor in value.state_dict().items()}
            return {"op": op_name, "state": state}
    return value


def _decode(value: Any, tensors: dict[str, Tensor]) -> Any:
    if isinstance(value, list):
        return [_decode(item, tensors) for item in value]
    if not isinstance(value, dict):
        return value
    if "op" in value:
        return _OPS[value["op"]].from_state_dict({key: _decode(item, tensors) for key, item in value["state"].items()})
    return tensors.pop(value["tensor"])
