"""Notes, during a fit, what an explanation will need: where the bank's rows came from, and how surprising ID is."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trajkern.core.activations import Activations, Labels
from trajkern.core.labels import classes_of, columns_of, dump_labels, restore_labels
from trajkern.detectors import Batch, Detector
from trajkern.detectors.framework.component import ComponentType
from trajkern.detectors.framework.graph import all_components
from trajkern.detectors.statistics.bank import FeatureBank
from trajkern.detectors.statistics.routes import Transitions
from trajkern.ops import full_precision

POSITION = "position"
_PREFIX = "explanation."


def part_of(detector: Detector, kind: type[ComponentType]) -> ComponentType | None:
    return next((part for part in all_components([detector]) if isinstance(part, kind)), None)


def surprise_terms(transitions: Transitions, acts: Activations) -> Tensor:
    with torch.no_grad(), full_precision():
        return Batch(acts)[transitions].cpu()


@dataclass(frozen=True)
class Evidence:
    """On the CPU. Which tensors there are depends on the detector and the data.

    `surprise` has the calibration rows' terms. For each row of the bank, `positions` has its place in `train`,
    `columns` its place in `classes`, and `names` its name, in UTF-8 between two zero bytes.
    """

    tensors: dict[str, Tensor]
    classes: Labels | None = None

    def origin(self, row: int) -> tuple[int, Any, str | None]:
        """The position, label and name of a row of the bank."""
        label = None if self.classes is None else self.classes.tolist()[int(self.tensors["columns"][row])]
        name = None
        if "names" in self.tensors:
            text = self.tensors["names"].numpy()
            start, end = np.flatnonzero(text == 0)[row : row + 2]
            name = os.fsdecode(text[start + 1 : end].tobytes()) or None
        return int(self.tensors["positions"][row]), label, name

    def dump(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        description = {"classes": None if self.classes is None else dump_labels(self.classes)}
        return description, {_PREFIX + name: tensor for name, tensor in self.tensors.items()}

    @staticmethod
    def restore(description: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> "Evidence":
        own = {name.removeprefix(_PREFIX): tensor for name, tensor in tensors.items() if name.startswith(_PREFIX)}
        return Evidence(own, description["classes"] and restore_labels(description["classes"]))


class Witness:
    """Rows are reordered and held out on their way to the bank, so each carries its position as a reading."""

    def __init__(self, detector: Detector) -> None:
        self._detector = detector
        self._has_bank = part_of(detector, FeatureBank) is not None
        self._names: list[bytes] = []
        self._banked: list[Activations] = []
        self._surprise: list[Tensor] = []

    def number(self, batch: Any, acts: Activations) -> Activations:
        if not self._has_bank:
            return acts
        assert acts.features is not None
        positions = torch.arange(len(self._names), len(self._names) + len(acts), dtype=torch.float64)
        self._names += _names_in(batch, len(acts))
        return acts.replace(readings=acts.readings | {POSITION: [positions[:, None].to(acts.features.device)]})

    def watch(self, chunks: Iterable[Activations]) -> Iterator[Activations]:
        """For the rows that the detector is fitted on, in their order."""
        for chunk in chunks:
            if self._has_bank:
                self._banked.append(Activations(features=chunk.readings[POSITION][0], labels=chunk.labels).to("cpu"))
            yield chunk

    def calibrate(self, rows: Activations) -> None:
        if (transitions := part_of(self._detector, Transitions)) is not None:
            self._surprise.append(surprise_terms(transitions, rows))

    def evidence(self) -> Evidence:
        tensors = {"surprise": torch.cat(self._surprise)} if self._surprise else {}
        if not self._banked:
            return Evidence(tensors)
        rows = Activations.concatenate(self._banked)
        assert rows.features is not None
        tensors["positions"] = rows.features[:, 0].long()
        if any(self._names):
            text = b"\0".join([b"", *(self._names[position] for position in tensors["positions"].tolist()), b""])
            tensors["names"] = torch.frombuffer(bytearray(text), dtype=torch.uint8)
        if rows.labels is None:
            return Evidence(tensors)
        classes = classes_of(rows.labels)
        return Evidence(tensors | {"columns": columns_of(rows.labels, classes.tolist())}, _savable(classes))


def _savable(classes: Labels) -> Labels:
    """Here a label is only shown, so one that a file cannot hold, such as a date, becomes its text."""
    try:
        dump_labels(classes)
    except TypeError:
        return np.array([str(label) for label in classes.tolist()])
    return classes


def _names_in(batch: Any, count: int) -> list[bytes]:
    """From (inputs, labels, names); empty for any other batch. A path must still lead to its file from elsewhere."""
    names = batch[2] if isinstance(batch, tuple | list) and len(batch) > 2 else None
    names = names.tolist() if isinstance(names, np.ndarray) else names
    if isinstance(names, Sequence) and len(names) == count and all(isinstance(n, str | os.PathLike) for n in names):
        return [os.fsencode(name.absolute() if isinstance(name, Path) else name).replace(b"\0", b"") for name in names]
    return count * [b""]
