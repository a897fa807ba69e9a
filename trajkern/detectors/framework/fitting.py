"""Fits any number of parts in one pass over the training data."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from trajkern.core.activations import Activations
from trajkern.core.errors import MissingInputError, TooLittleDataError
from trajkern.core.progress import progress_bar
from trajkern.core.sampling import ClassIndex, HoldOut
from trajkern.core.seeds import SeedStream
from trajkern.detectors.framework.batch import Batch, Layout, check_layout, layout_of, tensors_of
from trajkern.detectors.framework.chunks import Data, checked_chunks, checked_whole, peek
from trajkern.detectors.framework.component import CPU, Component, ComponentType, height, share, walk
from trajkern.models.readings import Perturbation
from trajkern.ops import full_precision

_SAMPLE_ROWS = 256
_MIN_VAL_ROWS = 2
MAX_VAL_ROWS = 2000
VAL_SHARE = 0.15


@dataclass
class Fitting:
    """What a part may read while it is fitted, besides the training data."""

    head: tuple[Tensor, Tensor] | None
    final_norm: nn.LayerNorm | None
    seed: int
    progress: bool
    may_skip: bool = False
    chosen_device: torch.device | None = None
    device: torch.device = CPU
    """Where the fit runs: the chosen device, or else the data's."""
    layout: Layout = field(default_factory=dict)
    rows: int = 0
    """Training rows so far."""
    class_index: ClassIndex = field(default_factory=ClassIndex)
    skipped: dict[Component, ValueError] = field(default_factory=dict)
    sample: Batch = field(init=False)
    """The first few training rows, to see what kind of data this is."""
    val: Batch = field(init=False)
    """ID data that no `update` has seen. It is there in `finish`, for parts that need it."""

    @property
    def class_count(self) -> int:
        return len(self.class_index.numbers)


@contextmanager
def fitting_arithmetic() -> Iterator[None]:
    """Undoes the caller's inference mode, no_grad, autocast and TF32. Read their data outside: it may run a model."""
    with torch.inference_mode(False), torch.enable_grad(), full_precision():
        yield


def val_hold_out(seed: int) -> HoldOut:
    """Holds out part of the training data, to stand in for `val`."""

    def size(rows: int) -> int:
        return max(round(VAL_SHARE * rows), min(10, rows // 3))

    return HoldOut(size, MAX_VAL_ROWS, (seed, SeedStream.VAL_FROM_TRAIN))


def fit_parts(roots: Sequence[ComponentType], train: Data, val: Data | None, fitting: Fitting) -> list[ComponentType]:
    """Fit fresh parts, equal ones once, and return what stands for each root. `val` is read after `train`."""
    roots = share(roots)
    parts = walk(roots)
    first, train = peek(train, "train")
    for part in parts:
        part.adapt(first)
    needs = {need for part in parts for need in part.requirements()}
    if "head" in needs and fitting.head is None:
        raise MissingInputError("this detector needs the model's head: pass head=(W, b)")

    val_needs = needs - {"labels"} | ({"labels"} if "val_labels" in needs else set())
    if "val" in needs and val is None:
        hold_out = val_hold_out(fitting.seed)
        _stream(parts, hold_out.rest(checked_chunks(train, "train", needs | val_needs)), needs, fitting)
        val = hold_out.held
    else:
        # A perturbation costs further passes, so no detector asks for it on every training row.
        perturbed = {
            reading.key for part in parts for reading in part.own_readings() if isinstance(reading, Perturbation)
        }
        chunks = checked_chunks(train, "train", needs - perturbed)
        _stream(parts, chunks if any(part.learns for part in parts) else islice(chunks, 1), needs, fitting)
    if "val" in needs:
        try:
            fitting.val = Batch(_read_val(val, val_needs, fitting))
        except TooLittleDataError as error:
            if not fitting.may_skip:
                raise
            fitting.skipped |= {part: error for part in parts if "val" in part.requirements()}

    for part in parts:
        _attempt(part, part.simplify, fitting, fitting)
    roots = share(roots)
    with fitting_arithmetic():
        for part in sorted(walk(roots), key=height):  # so that equals announce before anything evaluates one of them
            _finish(part, fitting)
    for part in parts:
        for scratch in [name for name in vars(part) if name.startswith("_")]:
            delattr(part, scratch)
    return roots


def _attempt(part: Component, step: Callable[[Any], None], argument: Any, fitting: Fitting) -> None:
    """Take one of the part's steps. In a search, a part that the data does not suit is skipped, with its users."""
    if errors := [fitting.skipped[each] for each in (part, *part.used.values()) if each in fitting.skipped]:
        fitting.skipped[part] = errors[0]
        return
    try:
        step(argument)
    except (TooLittleDataError, MissingInputError) as error:
        if not fitting.may_skip:
            raise
        fitting.skipped[part] = error


def _finish(part: Component, fitting: Fitting) -> None:
    _attempt(part, part.finish, fitting, fitting)
    if part in fitting.skipped:
        return
    part.__dict__["device"] = fitting.device
    if hasattr(fitting, "val"):
        part.announce(fitting.val)


def _stream(parts: list[Component], chunks: Iterator[Activations], needs: set[str], fitting: Fitting) -> None:
    learners = [part for part in parts if part.learns]
    with progress_bar("Fitting", " rows", fitting.progress) as bar:
        for chunk in chunks:
            with fitting_arithmetic():
                if fitting.rows == 0:
                    _start(parts, chunk, needs, fitting)
                fitting.rows += len(chunk)
                if learners:
                    batch = Batch(
                        chunk.to(fitting.device), torch.from_numpy(fitting.class_index(chunk)).to(fitting.device)
                    )
                    for part in learners:
                        _attempt(part, part.update, batch, fitting)
            bar.update(len(chunk))


def _start(parts: list[Component], chunk: Activations, needs: set[str], fitting: Fitting) -> None:
    fitting.layout = layout_of(chunk, needs)
    fitting.device = fitting.chosen_device or tensors_of(chunk, next(iter(fitting.layout)))[0].device
    fitting.sample = Batch(chunk[:_SAMPLE_ROWS].to(fitting.device))
    if fitting.head is not None:
        taken = fitting.head[0].shape[1]
        if "head" in needs and fitting.layout.get("features", [taken]) != [taken]:
            raise ValueError(f"the head takes {taken} features, but these have {fitting.layout['features'][0]}")
        fitting.head = (fitting.head[0].to(fitting.device), fitting.head[1].to(fitting.device))
    for part in parts:
        _attempt(part, part.start, fitting, fitting)


def _read_val(val: Any, needs: set[str], fitting: Fitting) -> Activations:
    rows = checked_whole(val, "val", needs)
    if len(rows) < _MIN_VAL_ROWS:
        raise TooLittleDataError(
            f"this detector is fitted on at least {_MIN_VAL_ROWS} held-out ID rows, but there are {len(rows)}: "
            "pass a larger val, or more training rows for each class"
        )
    check_layout(rows, fitting.layout)
    fitting.layout = layout_of(rows, needs)
    return rows.to(fitting.device)
