"""Fits any number of components in one pass over the training data."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

import torch

from trajkern.core.activations import Activations
from trajkern.core.errors import MissingInputError, TooLittleDataError
from trajkern.core.progress import progress_bar
from trajkern.detectors.framework.batch import Batch, check_layout, layout_of, tensors_of
from trajkern.detectors.framework.chunks import Data, checked_chunks, checked_whole, peek
from trajkern.detectors.framework.component import Component, ComponentType
from trajkern.detectors.framework.fitting import Fitting, fitting_arithmetic, val_hold_out
from trajkern.detectors.framework.graph import all_components, deduplicate, dependency_depth
from trajkern.models.readings import Perturbation

_SAMPLE_ROWS = 256
_MIN_VAL_ROWS = 2


def fit_components(
    roots: Sequence[ComponentType], train: Data, val: Data | None, fitting: Fitting
) -> list[ComponentType]:
    """Fits new components, equal ones once, and returns the fitted object for each root. It reads `train` first."""
    roots = deduplicate(roots)
    first, train = peek(train, "train")
    for component in all_components(roots):
        component.adapt(first)
    components = all_components(roots)  # one may have exchanged what it uses
    needs = {need for component in components for need in component.requirements()}
    if "head" in needs and fitting.head is None:
        raise MissingInputError("this detector needs the model's head: pass head=(W, b)")

    val_needs = needs - {"labels"} | ({"labels"} if "val_labels" in needs else set())
    if "val" in needs and val is None:
        hold_out = val_hold_out(fitting.seed)
        _update_all(components, hold_out.rest(checked_chunks(train, "train", needs | val_needs)), needs, fitting)
        val = hold_out.held
    else:
        # A perturbation costs further passes, so no detector asks for it on every training row.
        readings = (reading for component in components for reading in component.own_readings())
        perturbed = {reading.key for reading in readings if isinstance(reading, Perturbation)}
        chunks = checked_chunks(train, "train", needs - perturbed)
        _update_all(
            components, chunks if any(each.learns for each in components) else islice(chunks, 1), needs, fitting
        )
    if "val" in needs:
        try:
            fitting.val = Batch(_read_val(val, val_needs, fitting))
        except TooLittleDataError as error:
            if not fitting.may_skip:
                raise
            fitting.skipped |= {component: error for component in components if "val" in component.requirements()}

    for component in components:
        _attempt(component, component.simplify, fitting, fitting)
    roots = deduplicate(roots)
    with fitting_arithmetic():
        # In this order, all the users of a component announce their requests before a deeper one evaluates them.
        for component in sorted(all_components(roots), key=dependency_depth):
            _finish(component, fitting)
    for component in components:
        for temporary in [name for name in vars(component) if name.startswith("_")]:
            delattr(component, temporary)
    return roots


def _attempt(component: Component, step: Callable[[Any], None], argument: Any, fitting: Fitting) -> None:
    """Runs one step of a component. A search skips a component that the data does not suit, and its users."""
    if errors := [fitting.skipped[each] for each in (component, *component.used.values()) if each in fitting.skipped]:
        fitting.skipped[component] = errors[0]
        return
    try:
        step(argument)
    except (TooLittleDataError, MissingInputError) as error:
        if not fitting.may_skip:
            raise
        fitting.skipped[component] = error


def _finish(component: Component, fitting: Fitting) -> None:
    _attempt(component, component.finish, fitting, fitting)
    if component in fitting.skipped:
        return
    component.__dict__["device"] = fitting.device
    if hasattr(fitting, "val"):
        component.announce(fitting.val)


def _update_all(components: list[Component], chunks: Iterator[Activations], needs: set[str], fitting: Fitting) -> None:
    learners = [component for component in components if component.learns]
    with progress_bar("Fitting", " rows", fitting.progress) as bar:
        for chunk in chunks:
            with fitting_arithmetic():
                if fitting.rows == 0:
                    _start_all(components, chunk, needs, fitting)
                fitting.rows += len(chunk)
                if learners:
                    classes = torch.from_numpy(fitting.class_index(chunk)).to(fitting.device)
                    batch = Batch(chunk.to(fitting.device), classes)
                    for component in learners:
                        _attempt(component, component.update, batch, fitting)
            bar.update(len(chunk))


def _start_all(components: list[Component], chunk: Activations, needs: set[str], fitting: Fitting) -> None:
    fitting.layout = layout_of(chunk, needs)
    fitting.device = fitting.chosen_device or tensors_of(chunk, next(iter(fitting.layout)))[0].device
    fitting.sample = Batch(chunk[:_SAMPLE_ROWS].to(fitting.device))
    if fitting.head is not None:
        taken = fitting.head[0].shape[1]
        if "head" in needs and fitting.layout.get("features", [taken]) != [taken]:
            raise ValueError(f"the head takes {taken} features, but these have {fitting.layout['features'][0]}")
        fitting.head = (fitting.head[0].to(fitting.device), fitting.head[1].to(fitting.device))
    for component in components:
        _attempt(component, component.start, fitting, fitting)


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
