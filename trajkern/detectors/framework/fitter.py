"""Fits any number of components in one pass over the training data."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import islice
from typing import Any

import torch

from trajkern.core.activations import Activations
from trajkern.core.errors import MissingInputError, TooLittleDataError
from trajkern.core.progress import progress_bar
from trajkern.detectors.framework.batch import Batch, check_layout, layout_of, refusing_writes, tensors_of
from trajkern.detectors.framework.chunks import Data, checked_chunks, checked_whole, peek
from trajkern.detectors.framework.component import Component, ComponentType
from trajkern.detectors.framework.fit_state import (
    FitState,
    build_statistics,
    compacted,
    keeping_random,
    obstacle_to_updating,
    statistics_of,
)
from trajkern.detectors.framework.fitting import MAX_VAL_ROWS, Fitting, fitting_arithmetic, val_hold_out
from trajkern.detectors.framework.graph import all_components, deduplicate, dependency_depth
from trajkern.detectors.framework.optional_logits import OptionalLogits
from trajkern.models.readings import FurtherPass
from trajkern.splitting.held_rows import HeldRows

SAMPLE_ROWS = 256
_MIN_VAL_ROWS = 2
_NO_HEAD = "this detector needs the model's head: pass head=(W, b)"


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
    optional = {field for component in components for field in component.optional}
    if "head" in needs and fitting.head is None:
        raise MissingInputError(_NO_HEAD)

    logits = OptionalLogits("logits" in optional - needs)
    train, val = logits.mended(train), None if val is None else logits.mended(val)

    has_val = val is not None
    val_needs = needs - {"labels"} | ({"labels"} if "val_labels" in needs else set())
    if "val" in needs and val is None:
        hold_out = val_hold_out(fitting.seed)
        chunks = checked_chunks(train, "train", needs | val_needs, optional)
        _update_all(components, map(logits.if_usable, hold_out.rest(chunks)), needs, fitting)
        val = hold_out.held
    else:
        # Further passes are costly, so no detector asks for them on every training row.
        readings = (reading for component in components for reading in component.own_readings())
        perturbed = {reading.key for reading in readings if isinstance(reading, FurtherPass)}
        chunks = map(logits.if_usable, checked_chunks(train, "train", needs - perturbed, optional))
        _update_all(
            components, chunks if any(each.learns for each in components) else islice(chunks, 1), needs, fitting
        )
    if "val" in needs:
        try:
            fitting.val = Batch(logits.if_usable(_read_val(val, val_needs, optional, fitting)))
        except TooLittleDataError as error:
            if not fitting.may_skip:
                raise
            fitting.skipped |= {component: error for component in components if "val" in component.requirements()}

    for component in components:
        _attempt(component, component.simplify, fitting, fitting)
    roots = deduplicate(roots)
    finish_all(roots, fitting)
    states = _fit_states(roots, fitting, has_val, counted=not has_val or any(each.learns for each in components))
    for component in components:
        component.drop_working_values()
    for root, state in states.items():
        vars(root)["_fit_state"] = state
    return roots


def finish_all(roots: Sequence[Component], fitting: Fitting) -> None:
    with fitting_arithmetic():
        # In this order, all the users of a component announce their requests before a deeper one evaluates them.
        for component in sorted(all_components(roots), key=dependency_depth):
            _finish(component, fitting)


def check_head(needs: set[str], fitting: Fitting) -> None:
    """Checks that the head suits the layout, and moves it to the fit's device."""
    if fitting.head is None:
        if "head" in needs:
            raise MissingInputError(_NO_HEAD)
        return
    taken = fitting.head[0].shape[1]
    if "head" in needs and fitting.layout.get("features", [taken]) != [taken]:
        raise ValueError(f"the head takes {taken} features, but these have {fitting.layout['features'][0]}")
    fitting.head = (fitting.head[0].to(fitting.device), fitting.head[1].to(fitting.device))


def _fit_states(
    roots: Sequence[Component], fitting: Fitting, has_val: bool, counted: bool
) -> dict[Component, FitState | None]:
    """Returns what each root keeps in order to go on learning. What the roots share is kept once."""
    states: dict[Component, FitState | None] = dict.fromkeys(roots)
    statistics, held = cache(statistics_of), {}
    for root in roots:
        if root in fitting.skipped or obstacle_to_updating(root):
            continue
        components, val = all_components([root]), None
        if any("val" in component.requirements() for component in components):
            fields = frozenset(
                name for each in components for name, kept in each.held_out_fields(fitting.val).items() if kept
            )
            if fields not in held:
                rows = fitting.val.acts
                total = fitting.rows + len(rows) * (not has_val) if counted else len(rows)
                whole = HeldRows.of([compacted(root, rows)], total)
                held[fields] = whole.at_most(MAX_VAL_ROWS, keeping_random(fitting.seed))
            val = held[fields]
        labels = list(fitting.class_index.numbers) if any(component.learns for component in components) else []
        saved = [statistics(component) for component in components]
        states[root] = FitState(saved, labels, fitting.rows, fitting.seed, fitting.head_is_fitted, val, not counted)
    return states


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
                        with refusing_writes(batch, [] if component is learners[-1] else [component]):
                            _attempt(component, component.update, batch, fitting)
            bar.update(len(chunk))


def _start_all(components: list[Component], chunk: Activations, needs: set[str], fitting: Fitting) -> None:
    fitting.layout = layout_of(chunk, needs)
    fitting.device = fitting.chosen_device or tensors_of(chunk, next(iter(fitting.layout)))[0].device
    fitting.sample = Batch(chunk[:SAMPLE_ROWS].to(fitting.device))
    check_head(needs, fitting)
    for component in components:
        vars(component).update(build_statistics(component, fitting))
        _attempt(component, component.start, fitting, fitting)


def _read_val(val: Any, needs: set[str], optional: set[str], fitting: Fitting) -> Activations:
    rows = checked_whole(val, "val", needs, optional=optional)
    if len(rows) < _MIN_VAL_ROWS:
        raise TooLittleDataError(
            f"this detector is fitted on at least {_MIN_VAL_ROWS} held-out ID rows, but there are {len(rows)}: "
            "pass a larger val, or more training rows for each class"
        )
    check_layout(rows, fitting.layout)
    fitting.layout = layout_of(rows, needs)
    return rows.to(fitting.device)
