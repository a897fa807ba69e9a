"""Collects during a fit what an explanation needs: where the bank's rows came from, and how surprising ID is."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trajkern.core.activations import Activations, Labels, as_labels
from trajkern.core.labels import classes_of, columns_of, dump_labels, restore_labels
from trajkern.core.tensors import as_array
from trajkern.detectors import Batch, Detector
from trajkern.detectors.framework.component import Component, ComponentType
from trajkern.detectors.framework.graph import all_components
from trajkern.detectors.statistics.bank import FeatureBank
from trajkern.detectors.statistics.linear_transitions import LinearTransitions
from trajkern.detectors.statistics.routes import Transitions
from trajkern.ops import full_precision

_PREFIX = "explanation."


def find_component(detector: Detector, kind: type[ComponentType]) -> ComponentType | None:
    return next((component for component in all_components([detector]) if isinstance(component, kind)), None)


def find_transitions(detector: Detector) -> Component | None:
    """Returns the component that evaluates to the surprise of each transition, if the detector has one."""
    return find_component(detector, Transitions) or find_component(detector, LinearTransitions)


def surprise_terms(transitions: Component, acts: Activations) -> Tensor:
    """Returns each row's surprise at each transition, on the CPU."""
    with torch.no_grad(), full_precision():
        return Batch(acts)[transitions].cpu()


@dataclass(frozen=True)
class ExplanationData:
    """This is what `Scorer.explain` keeps from a fit, on the CPU. The detector and the data decide which tensors exist.

    `surprise` has the calibration rows' terms. For each row of the bank, `positions` has its place in `train`,
    `columns` its place in `classes`, and `names` its name, in UTF-8 between two zero bytes.
    """

    tensors: dict[str, Tensor]
    classes: Labels | None = None

    def origin(self, row: int) -> tuple[int, Any, str | None]:
        """Returns the position, label and name of a row of the bank."""
        label = None if self.classes is None else self.classes.tolist()[int(self.tensors["columns"][row])]
        name = None
        if "names" in self.tensors:
            text = self.tensors["names"].numpy()
            start, end = np.flatnonzero(text == 0)[row : row + 2]
            name = os.fsdecode(text[start + 1 : end].tobytes()) or None
        return int(self.tensors["positions"][row]), label, name

    def with_surprise(self, surprise: list[Tensor]) -> "ExplanationData":
        """Returns these origins with the surprise terms of another calibration set, if the detector has any."""
        return replace(self, tensors=self.tensors | {"surprise": torch.cat(surprise)}) if surprise else self

    def joined(self, later: "ExplanationData", first_position: int) -> "ExplanationData":
        """Returns these origins and then those of `later`, whose positions count on from `first_position`."""
        if "positions" not in later.tensors:
            return self
        later = replace(later, tensors=later.tensors | {"positions": later.tensors["positions"] + first_position})
        if "positions" not in self.tensors:
            return later
        tensors = {"positions": torch.cat([self.tensors["positions"], later.tensors["positions"]])}
        if "names" in self.tensors or "names" in later.tensors:
            tensors["names"] = torch.cat([self._names()[:-1], later._names()])
        if self.classes is None or later.classes is None:
            return ExplanationData(tensors)
        classes = classes_of(as_labels(np.concatenate([as_array(self.classes), as_array(later.classes)])))
        numbers = [columns_of(labels, classes.tolist()) for labels in (self.classes, later.classes)]
        columns = [numbers[0][self.tensors["columns"]], numbers[1][later.tensors["columns"]]]
        return ExplanationData(tensors | {"columns": torch.cat(columns)}, classes)

    def _names(self) -> Tensor:
        return self.tensors.get("names", torch.zeros(len(self.tensors["positions"]) + 1, dtype=torch.uint8))

    def dump(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        description = {"classes": None if self.classes is None else dump_labels(self.classes)}
        return description, {_PREFIX + name: tensor for name, tensor in self.tensors.items()}

    @staticmethod
    def restore(description: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> "ExplanationData":
        own = {name.removeprefix(_PREFIX): tensor for name, tensor in tensors.items() if name.startswith(_PREFIX)}
        return ExplanationData(own, description["classes"] and restore_labels(description["classes"]))


class RowOrigins:
    """This class records which training row each row of the detector's bank is, as the split reorders them."""

    def __init__(self, detector: Detector) -> None:
        self.has_bank = find_component(detector, FeatureBank) is not None
        self._chunks: list[Activations] = []

    def add(self, rows: Activations) -> None:
        """Records the id and the label of each row that enters the bank."""
        if self.has_bank:
            self._chunks.append(Activations(labels=rows.labels, ids=rows.ids).to("cpu"))

    def finish(self, names: Sequence[bytes], surprise: list[Tensor]) -> ExplanationData:
        """Returns the origins with `names`, which is indexed by id, and with the calibration rows' surprise terms."""
        tensors = {"surprise": torch.cat(surprise)} if surprise else {}
        if not self._chunks:
            return ExplanationData(tensors)
        rows = Activations.concatenate(self._chunks)
        assert rows.ids is not None
        tensors["positions"] = rows.ids
        if any(names):
            text = b"\0".join([b"", *(names[position] for position in rows.ids.tolist()), b""])
            tensors["names"] = torch.frombuffer(bytearray(text), dtype=torch.uint8)
        if rows.labels is None:
            return ExplanationData(tensors)
        classes = classes_of(rows.labels)
        return ExplanationData(tensors | {"columns": columns_of(rows.labels, classes.tolist())}, _savable(classes))


def _savable(classes: Labels) -> Labels:
    """Turns labels that a file cannot hold, such as dates, into text, since an explanation only shows them."""
    try:
        dump_labels(classes)
    except TypeError:
        return np.array([str(label) for label in classes.tolist()])
    return classes
