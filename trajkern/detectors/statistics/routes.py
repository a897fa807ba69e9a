"""Fits the route of each class, which is its mean path, and the surprise of a path's steps around it."""

from functools import cached_property

import torch
from torch import Tensor

from trajkern.core.activations import Activations
from trajkern.core.checks import check_count, check_depth
from trajkern.core.sampling import Reservoir
from trajkern.core.seeds import SeedStream
from trajkern.detectors.framework import Batch, Component, Fitting, stored, uses
from trajkern.detectors.statistics.gaussians import Gaussians
from trajkern.detectors.statistics.moments import ClassMeans
from trajkern.ops import Surprise
from trajkern.trajectory import PathProjector, fit_surprise
from trajkern.trajectory.projections import path_shape, random_projections

_MAX_TRAINING_PATHS = 20_000


class Transitions(Component, kind="transitions"):
    """This component evaluates to the (N, L−1) terms of the surprise, one for each step from a block to the next.

    The class routes come from every training row, and the predictor is trained on a sample.
    """

    needs = ("states",)

    unit_states: bool
    width: int
    hidden: int
    epochs: int
    roots: bool = False
    """If set, each entry's signed square root is taken first, which evens out channels of very different sizes."""
    prior: float = 0
    """This is the prior of the Gaussians that pick the class. If it is 0, they use shrinkage instead."""

    gaussians: Gaussians = uses(lambda self: Gaussians(unit=True, shrink=not self.prior, prior=self.prior))
    projections: list[Tensor] = stored()
    scale: Tensor = stored()
    op: Surprise = stored()

    def check_settings(self) -> None:
        for name in ("width", "hidden", "epochs"):
            check_count(name, getattr(self, name))

    def start(self, fitting: Fitting) -> None:
        widths = fitting.layout["states"]
        check_depth(len(widths))
        self.projections = [p.to(fitting.device) for p in random_projections(widths, self.width, fitting.seed)]
        self._path_shape = path_shape(widths, self.projections)
        self._routes = ClassMeans(self._path_shape, fitting.device, fitting.class_index)
        self._sample = Reservoir(_MAX_TRAINING_PATHS, (fitting.seed, SeedStream.SURPRISE_SAMPLE), cover=True)

    def update(self, batch: Batch) -> None:
        path = self._path(batch)
        self._routes.add(path, batch.classes)
        self._sample.add(Activations(features=path.flatten(1), labels=batch.classes))

    def finish(self, fitting: Fitting) -> None:
        sample = Batch(self._sample.split()[0])
        self.scale, self.op = fit_surprise(
            sample.features.unflatten(1, self._path_shape),
            torch.as_tensor(sample.acts.labels, device=fitting.device),
            self._routes.finish().float(),
            hidden=self.hidden,
            epochs=self.epochs,
            seed=fitting.seed,
            progress=fitting.progress,
        )

    def evaluate(self, batch: Batch) -> Tensor:
        return self.op(self._path(batch) * self.scale, batch[self.gaussians].classes)

    def _path(self, batch: Batch) -> Tensor:
        states = batch.states
        if self.roots:
            joined = torch.cat(states, 1).float()  # a few calls in all, not a few for each block
            states = list((joined.abs().sqrt() * joined.sign()).split([state.shape[1] for state in states], 1))
        return self._project(states, self.projections, unit_states=self.unit_states)

    @cached_property
    def _project(self) -> PathProjector:
        return PathProjector()


class NoTransitions(Component, kind="no-transitions"):
    """This component stands in for `Transitions` where a recipe can do without them. It evaluates to (N, 0) terms."""

    needs = ("features",)

    def evaluate(self, batch: Batch) -> Tensor:
        return batch.features[:, :0].float()


def optional_transitions(transitions: Component, first: Activations) -> Component:
    """Returns what a recipe should use after `adapt`: `transitions`, unless there are fewer than two states."""
    return transitions if len(first.states or ()) > 1 else NoTransitions()
