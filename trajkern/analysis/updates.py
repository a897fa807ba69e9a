"""Eq. 4: each update as what its class shares plus what is its own."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from torch import Tensor

from trajkern.analysis.paths import class_means, labelled_states
from trajkern.core.checks import check_seed
from trajkern.detectors.framework.chunks import Data
from trajkern.ops import full_precision
from trajkern.trajectory import random_projections


@dataclass(frozen=True, eq=False)
class Update:
    """One transition. `after − before` = `transport[classes]` + `innovation`."""

    before: Tensor
    after: Tensor
    transport: Tensor
    """(C, D): the step of each class's route, with the classes in sorted order."""
    classes: Tensor
    projected: bool
    """The block changes the width, so its two states were projected at random, and share no coordinates."""

    @property
    def innovation(self) -> Tensor:
        """(N, D): the step of each row's residual."""
        return self.after - self.before - self.transport[self.classes]


def decompose(acts: Data, *, seed: int = 0) -> list[Update]:
    """The L − 1 updates of states and labels. Without labels, all rows are one class."""
    check_seed(seed)
    return list(updates_of(*labelled_states(acts)[1:], seed))


def updates_of(states: list[Tensor], classes: Tensor, seed: int) -> Iterator[Update]:
    for pair in pairwise(states):
        widths = [state.shape[1] for state in pair]
        matrices = [matrix.to(classes.device) for matrix in random_projections(widths, min(widths), seed)]
        with full_precision():
            before, after = map(Tensor.matmul, pair, matrices) if matrices else pair
        yield Update(before, after, class_means(after - before, classes), classes, bool(matrices))
