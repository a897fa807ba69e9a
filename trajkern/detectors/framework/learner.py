"""Adds rows, and the statistics of other processes, to a copy of a detector, and then finishes that copy."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any, Generic

import torch
from torch import Tensor

from trajkern.core.activations import Activations
from trajkern.core.errors import MissingInputError
from trajkern.detectors.framework.batch import Batch, Layout, check_layout, layout_of
from trajkern.detectors.framework.component import Component, ComponentType
from trajkern.detectors.framework.fit_state import (
    FitState,
    activations_of,
    build_statistics,
    class_index_of,
    compacted,
    fields_of,
    loaded_statistics,
    statistics_of,
)
from trajkern.detectors.framework.fitter import SAMPLE_ROWS, check_head, finish_all
from trajkern.detectors.framework.fitting import Fitting, fitting_arithmetic
from trajkern.detectors.framework.graph import all_components, deduplicate


class Learner(Generic[ComponentType]):
    """A learner works on new components, so that the detector, and any that shares with it, stays as it is.

    Args:
        detector: The detector, which `obstacle_to_updating` accepts.
        earlier: What the detector has learned, or None to start afresh from its settings.
        first: Some training rows, which give the widths.
        fitting: The conditions of the fit, with its device. The head may come later, unless `update` needs it.
    """

    def __init__(self, detector: ComponentType, earlier: FitState | None, first: Activations, fitting: Fitting) -> None:
        self._fitting = fitting
        self._root = _adapted(detector, first) if earlier is None else _unfitted_copy(detector, first)
        self._components = all_components([self._root])
        self._learners = [component for component in self._components if component.learns]
        self._needs = {need for component in self._components for need in component.requirements()}
        fitting.layout, fitting.sample = layout_of(first, self._needs), Batch(first[:SAMPLE_ROWS].to(fitting.device))
        self._layout = layout_of(first, {need for component in self._learners for need in component.requirements()})
        if earlier is not None:
            fitting.class_index, fitting.rows = class_index_of(earlier.labels), earlier.rows
        with fitting_arithmetic():
            for number, component in enumerate(self._components):
                if earlier is None:
                    vars(component).update(build_statistics(component, fitting))
                else:
                    vars(component).update(loaded_statistics(component, earlier.statistics[number], fitting))
            if earlier is not None:
                for component, fitted in zip(self._components, all_components([detector]), strict=True):
                    component.resume_from(fitted)
            for component in self._learners:
                component.start(fitting)

    @property
    def root(self) -> ComponentType:
        """Returns the new detector, which is not finished until `finish`."""
        return self._root

    @property
    def layout(self) -> Layout:
        return self._fitting.layout

    def add(self, rows: Activations) -> None:
        """Takes checked training rows."""
        fitting = self._fitting
        check_layout(rows, self._layout)
        fitting.rows += len(rows)
        if self._learners:
            with fitting_arithmetic():
                batch = Batch(rows.to(fitting.device), torch.from_numpy(fitting.class_index(rows)).to(fitting.device))
                for component in self._learners:
                    component.update(batch)

    def merge(self, other: FitState) -> None:
        """Takes the `state` of a learner of an equal detector."""
        fitting = self._fitting
        theirs = replace(fitting, class_index=class_index_of(other.labels))
        for label in other.labels:
            fitting.class_index.numbers.setdefault(label, fitting.class_count)
        fitting.rows += other.rows
        with fitting_arithmetic():
            for component, saved in zip(self._components, other.statistics, strict=True):
                for name, statistic in loaded_statistics(component, saved, theirs).items():
                    if hasattr(own := getattr(component, name), "merge"):
                        own.merge(statistic)
                    else:
                        setattr(component, name, own + statistic)

    def state(self) -> FitState:
        """Returns what has been learned so far, without the held-out rows."""
        fitting = self._fitting
        statistics = [statistics_of(component) for component in self._components]
        labels = list(fitting.class_index.numbers)
        return FitState(statistics, labels, fitting.rows, fitting.seed, fitting.head_is_fitted)

    def finish(self, val: Activations | None, sample: Activations | None = None) -> FitState:
        """Finishes every component, and returns the state to go on from. Call it once.

        `sample` takes the place of the first rows, if the head and so the logits have changed since.
        """
        fitting = self._fitting
        if sample is not None:
            fitting.layout, fitting.sample = layout_of(sample, self._needs), Batch(sample.to(fitting.device))
        check_head(self._needs, fitting)
        if val is not None:
            fitting.val = Batch(val.replace(labels=None).to(fitting.device))
        with fitting_arithmetic():
            for component in self._components:
                if not component.learns:
                    component.start(fitting)
            for component in self._components:
                component.simplify(fitting)
        finish_all([self._root], fitting)
        state = self.state()
        for component in self._components:
            component.drop_working_values()
        return state


def compacted_like(root: Component, kept: Activations, rows: Activations, also: Sequence[str] = ()) -> Activations:
    """Returns `rows` compacted to the fields of `kept`, so that the two can be joined."""
    fields, wanted = fields_of(compact := compacted(root, rows, also)), fields_of(kept)
    for name, tensors in wanted.items():
        if name not in fields:
            raise MissingInputError(f"these rows have no {name}, but those of the earlier fit had: pass them too")
        if (widths := [x.shape[1] for x in fields[name]]) != (expected := [x.shape[1] for x in tensors]):
            raise ValueError(f"these {name} have widths {widths}, but the detector is fitted on {expected}")
    return activations_of({name: fields[name] for name in wanted}, compact.labels)


def nearest_learned(root: Component, rows: Activations) -> Tensor | None:
    """Returns the training features that are nearest to each row, if a fitted component keeps them."""
    answers = (each.nearest_learned(Batch(rows.to(vars(each)["device"]))) for each in all_components([root]))
    return next((answer for answer in answers if answer is not None), None)


def check_label_types(known: Collection[Any], labels: Iterable[Any]) -> None:
    """Refuses labels that cannot be meant as more of the known ones, such as "3" after 3."""
    before, now = {type(label) for label in known}, {type(label) for label in labels}
    if before and now and not before & now:
        earlier, new = ("no labels" if kinds == {type(None)} else _described(kinds) for kinds in (before, now))
        raise ValueError(f"the earlier rows had {earlier}, but these have {new}: label all the rows in the same way")


def _described(kinds: set[type]) -> str:
    return f"labels of type {' and '.join(sorted(kind.__name__ for kind in kinds))}"


def _adapted(detector: ComponentType, first: Activations) -> ComponentType:
    (root,) = deduplicate([detector.with_settings()])
    for component in all_components([root]):
        component.adapt(first)
    return root


def _unfitted_copy(detector: ComponentType, first: Activations) -> ComponentType:
    """Returns new components with the same settings, which use one another as the fitted ones do."""
    copies: dict[Component, Any] = {}
    for component in all_components([detector]):
        copies[component] = copy = replace(component)
        copy.adapt(first)
        vars(copy).update({name: copies[used] for name, used in component.used.items()})
    return copies[detector]
