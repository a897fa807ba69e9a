"""Reads the inputs of a scorer that has no model, and holds them to the widths and the columns of its fit."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import numpy as np
import torch

from trajkern.core.cautions import caution
from trajkern.core.data_names import data_name
from trajkern.core.errors import DistributedFitError, InputMismatchWarning
from trajkern.data.vectors import VectorBatch, as_vector_batch, split_batch, split_batches
from trajkern.detectors.framework.batch import first_bad_row
from trajkern.models.inputs import Inputs
from trajkern.models.vectors import LOGITS, STATE, VECTORS, inputs_of
from trajkern.pipeline.vector_checks import VectorRanges

_Batch = tuple[Inputs, Any, Any]
"""This is the inputs, the labels and the names."""


@dataclass(frozen=True)
class VectorLayout:
    """This holds the width of each input of a fit, and the names of the vectors' columns if they had any."""

    widths: dict[str, int]
    columns: tuple[str, ...] | None = None

    @staticmethod
    def restore(saved: Mapping[str, Any]) -> "VectorLayout":
        widths = {str(name): int(width) for name, width in dict(saved["widths"]).items()}
        columns = None if saved["columns"] is None else tuple(map(str, saved["columns"]))
        if not widths or (columns is not None and len(columns) != widths.get(VECTORS)):
            raise ValueError(f"its vectors have the widths {widths}, and {len(columns or ())} names of columns")
        return VectorLayout(widths, columns)

    @property
    def blocks(self) -> list[str]:
        return [name for name in self.widths if name.startswith(STATE)]

    def __str__(self) -> str:
        counts = {"column": self.widths.get(VECTORS), "logit": self.widths.get(LOGITS), "state": len(self.blocks)}
        return ", ".join(f"{count:,} {noun}{'s' * (count > 1)}" for noun, count in counts.items() if count)

    def bind(self, inputs: Any, *args: Any, one: bool = False, **kwargs: Any) -> Inputs:
        """Returns the call for a scorer's arguments. With `one`, a single vector needs no batch axis."""
        if args or kwargs:
            raise TypeError("a scorer without a model takes one argument: the vectors, or Activations")
        if one and isinstance(inputs, list | tuple) and inputs and np.isscalar(inputs[0]):
            inputs = [inputs]
        elif one and getattr(inputs, "ndim", None) == 1:
            inputs = inputs.to_frame().T.infer_objects() if hasattr(inputs, "iloc") else inputs[None]
        batch = as_vector_batch(split_batch(inputs, "the input"), self.columns, "the input")
        call = self.checked(batch, "the input")
        if not one and call.main.is_cpu and not torch.compiler.is_compiling():  # a GPU is not waited for
            _warn_of_bad_rows(call)
        return call

    def checked(self, batch: VectorBatch, name: str) -> Inputs:
        """Returns the call for a batch, without the fields that the fit did not have."""
        acts = batch.acts
        kept = {"features": VECTORS in self.widths, "logits": LOGITS in self.widths, "states": bool(self.blocks)}
        if unused := [field for field, is_kept in kept.items() if not is_kept and getattr(acts, field) is not None]:
            acts = acts.replace(**dict.fromkeys(unused))
        call = inputs_of(acts)
        found = {key: tensor.shape[1] for key, tensor in call.tensors.items()}
        lacks_vectors = not found or (VECTORS in self.widths and VECTORS not in found)
        if lacks_vectors or any(width != self.widths.get(key) for key, width in found.items()):
            raise ValueError(
                f"{name} has {_layout_of(batch) or 'nothing'}, but the fit has {self}: "
                "make the vectors as the fit's were made, or fit a new scorer on these"
            )
        return call


class VectorReader:
    """A reader turns the data of one fit into batches for the pipeline. The first batch sets a missing `layout`."""

    def __init__(self, layout: VectorLayout | None = None) -> None:
        self.layout = layout
        self.ranges = VectorRanges()
        self._is_first_fit = layout is None

    def read(self, train: Any, val: Any, val_role: str = "val") -> tuple[Iterator[_Batch], Iterator[_Batch] | None]:
        """Returns the batches of the two. `train` sets the layout, even though `val` may be read first."""
        batches = self._batches(train, "train")
        first: list[_Batch] = []

        def val_batches() -> Iterator[_Batch]:
            first.extend(islice(batches, int(self.layout is None)))
            yield from self._batches(val, val_role)

        return chain(first, batches), None if val is None else val_batches()

    def _batches(self, data: Any, role: str) -> Iterator[_Batch]:
        name = data_name(role)
        for parts in split_batches(data, name):
            batch = as_vector_batch(parts, self._columns, name)
            if self.layout is None:
                self.layout = _layout_of(batch)
            if self.layout is None:
                raise ValueError(f"{name} has no features, logits or states")
            call = self.layout.checked(batch, name)
            if self._is_first_fit and batch.acts.features is not None:
                self.ranges.add(batch.acts.features)
            yield call, batch.acts.labels, batch.names
        if role == "train":  # now, since the rest of the fit may fail for this very reason
            self.ranges.warn_of_rounding(self._columns)

    @property
    def _columns(self) -> tuple[str, ...] | None:
        return self.layout.columns if self.layout else None


def agreed_layout(layouts: Iterable[VectorLayout | None]) -> VectorLayout | None:
    """Returns the one layout of a distributed fit's processes. One with an empty share has none of its own."""
    known = [layout for layout in layouts if layout]
    if any(layout != known[0] for layout in known):
        raise DistributedFitError("the processes' vectors differ in their columns: give all the same, in one order")
    return known[0] if known else None


def _layout_of(batch: VectorBatch) -> VectorLayout | None:
    widths = {name: tensor.shape[1] for name, tensor in inputs_of(batch.acts).tensors.items()}
    return VectorLayout(widths, batch.columns) if widths else None


def _warn_of_bad_rows(call: Inputs) -> None:
    if (row := first_bad_row(list(call.tensors.values()))) is None:
        return
    if first_bad_row([call.main]) is None:  # a detector may not read the other fields, or only part of them
        caution(
            f"row {row} of the input has a NaN or an infinity in its logits or states, so do not trust its score",
            InputMismatchWarning,
        )
    else:
        caution(
            f"row {row} of the input has a NaN or an infinity. Every such row is flagged, with a score of -inf",
            InputMismatchWarning,
        )
