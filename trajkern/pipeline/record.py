"""The record stage runs the model over batches of images, and gives each row an id where a later stage needs one."""

import os
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import count, groupby, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trajkern.core.activations import Activations
from trajkern.core.data_names import CALIBRATION_DATA, data_name
from trajkern.core.errors import plain_text
from trajkern.detectors import Detector
from trajkern.detectors.framework.chunks import checked_chunks
from trajkern.detectors.framework.detector_base import readings_of
from trajkern.input_checks import InputProfiler
from trajkern.io.store import Slot, TensorStore
from trajkern.models import Recorder
from trajkern.models.batches import bind_batch, record_batches
from trajkern.models.forward import check_perturbable
from trajkern.models.inputs import Inputs
from trajkern.models.readings import MapReading, Perturbation

_MAX_PERTURBED_BATCH = 32


def recorder_for(
    model: nn.Module,
    detectors: Sequence[Detector],
    layers: Sequence[str] | None,
    *,
    states: bool = False,
    precision: str | None = None,
) -> Recorder:
    """Returns a recorder of what the detectors read. It looks for blocks only if they read them, or with `states`."""
    readings = readings_of(detectors)
    reads_blocks = states or any("states" in detector.inputs for detector in detectors)
    reads_blocks |= any(reading.reads_blocks for reading in readings)
    return Recorder(model, layers if layers or reads_blocks else [], readings, precision=precision)


def map_keys(detectors: Sequence[Detector]) -> set[str]:
    """Returns the keys of the readings that the detectors take from the blocks' feature maps."""
    return {reading.key for reading in readings_of(detectors) if isinstance(reading, MapReading)}


class Recording:
    """A recording runs the model over the data of one fit, and keeps by id what activations do not hold.

    A training row's id is its position in `train`, and the rows of `val` count down from −1. A perturbation follows
    the gradient of the head, which is chosen only after the training pass, so until then the images wait on disk.

    Args:
        recorder: The recorder of the model.
        detector: The detector, whose inputs the data must supply.
        states: Whether to record the states even if the detector does not read them.
        names: Whether to fill `names` with the name of each training image.
        progress: Whether to show progress bars.
    """

    def __init__(self, recorder: Recorder, detector: Detector, *, states: bool, names: bool, progress: bool) -> None:
        self._recorder, self._inputs, self._progress = recorder, detector.inputs, progress
        self._detector = detector
        self._needs = map_keys([detector]) | ({"states"} if states else set())
        # The detector itself says whether it can do without states.
        self._optional = {"features", "logits", "ids"} | (self._inputs & {"states"})
        self._keeps_names = names
        self.names: list[bytes] = []
        self._images = TensorStore() if recorder.perturbations else None
        self._slots: dict[int, tuple[Inputs, list[Slot]]] = {}
        self._batch_size = 1

    def read(
        self,
        batches: Iterable[Any],
        name: str,
        profiler: InputProfiler | None = None,
        *,
        may_be_empty: bool = False,
        to_calibrate: bool = False,
    ) -> Iterator[Activations]:
        """Yields checked chunks of "train" or "val". The model runs as they are read, and nothing is perturbed."""
        is_train = name == "train"
        needs_labels = ("val_labels" in self._inputs and not to_calibrate) or (is_train and "labels" in self._inputs)
        keeps_names = is_train and self._keeps_names
        ids = count() if is_train else count(-1, -1)
        record = partial(self._record, ids=ids) if keeps_names or self._images else self._recorder
        shown = data_name(CALIBRATION_DATA if to_calibrate else name)
        verb = "Running the model on" if self._recorder._has_model else "Reading"
        title = self._progress and f"{verb} {plain_text(shown)}"

        def split(batch: Any) -> tuple[Inputs, Any]:
            inputs, labels = bind_batch(self._recorder, batch)
            if profiler is not None:
                profiler.add(name, inputs.tensors)
            return inputs, labels

        recorded = record_batches(record, split, batches, title, self._add_names if keeps_names else None)
        needs = self._needs | ({"labels"} if needs_labels else set())
        return checked_chunks(recorded, shown, needs, self._optional, may_be_empty=may_be_empty)

    def discard_images(self, rows: Activations) -> None:
        """Deletes the images of rows that will not be perturbed."""
        if self._images:
            for row_id in _ids_of(rows):
                for slot in self._slots.pop(row_id)[1]:
                    self._images.remove(slot)

    def perturbed(self, rows: Activations, head: tuple[Tensor, Tensor] | None) -> Activations:
        """Returns the rows with the readings of the detector's perturbations, which follow the gradient of `head`."""
        if not self._images or not len(rows):
            return rows
        slots, results = [self._slots[row_id] for row_id in _ids_of(rows)], []
        for start in range(0, len(slots), self._batch_size):
            stored = [(call, [*map(self._images.get, row)]) for call, row in slots[start : start + self._batch_size]]
            for _, run in groupby(stored, lambda row: [tensor.shape for tensor in row[1]]):
                calls, tensors = zip(*run, strict=True)
                results.append(self._recorder.for_fitted(_refilled(calls[0], tensors), head, self._detector.readings))
        return rows.replace(readings=rows.readings | Activations.concatenate(results).readings)

    def close(self) -> None:
        if self._images:
            self._images.close()

    def _record(self, inputs: Inputs, ids: Iterator[int]) -> Activations:
        # The inputs are stored first, because a model may change them in place.
        slots = _stored_rows(inputs, self._images) if self._images else []
        acts = self._recorder(inputs, perturb=False)
        if any(isinstance(reading, Perturbation) for reading in self._recorder.perturbations):
            check_perturbable(self._recorder._to_model(inputs))  # now, and not after the whole training pass
        row_ids = list(islice(ids, len(acts)))
        self._slots.update(zip(row_ids, slots, strict=False))
        self._batch_size = min(_MAX_PERTURBED_BATCH, max(self._batch_size, len(acts)))
        return acts.replace(ids=row_ids)

    def _add_names(self, batch: Any, acts: Activations) -> Activations:
        self.names += _names_in(batch, len(acts))
        return acts


def _stored_rows(inputs: Inputs, store: TensorStore) -> list[tuple[Inputs, list[Slot]]]:
    """Stores each row's tensors, and returns their slots beside the call without its rows."""
    tensors = [tensor.detach().cpu() for tensor in inputs.tensors.values() if tensor.shape[:1] == inputs.main.shape[:1]]
    tensors = [tensor.float() if tensor.is_floating_point() else tensor for tensor in tensors]
    call = inputs.map_rows(lambda _: torch.empty(0))
    return [(call, [store.put(tensor) for tensor in row]) for row in zip(*tensors, strict=True)]


def _refilled(call: Inputs, rows: Sequence[list[Tensor]]) -> Inputs:
    tensors = map(torch.stack, zip(*rows, strict=True))
    return call.map_rows(lambda _: next(tensors))


def _ids_of(rows: Activations) -> list[int]:
    assert rows.ids is not None
    return rows.ids.tolist()


def _names_in(batch: Any, count: int) -> list[bytes]:
    """Returns the names in a batch of (inputs, labels, names), with paths made absolute, or else empty names."""
    names = batch[2] if isinstance(batch, tuple | list) and len(batch) > 2 else None
    names = names.tolist() if isinstance(names, np.ndarray) else names
    if isinstance(names, Sequence) and len(names) == count and all(isinstance(n, str | os.PathLike) for n in names):
        return [os.fsencode(name.absolute() if isinstance(name, Path) else name).replace(b"\0", b"") for name in names]
    return count * [b""]
