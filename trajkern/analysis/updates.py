"""Splits each update into the part that its class shares and the part that is its own (the paper's Eq. 4)."""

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
    """Describes one transition, in which `after − before` equals `transport[classes] + innovation`.

    Attributes:
        before: The (N, D) states before the block.
        after: The (N, D) states after it.
        transport: The (C, D) mean update of each class, with the classes in sorted order.
        classes: The (N,) position of each row's class in that order.
        projected: Whether the block changes the width. If so, both states were projected at random, and they share no
            coordinates.
    """

    before: Tensor
    after: Tensor
    transport: Tensor
    classes: Tensor
    projected: bool

    @property
    def innovation(self) -> Tensor:
        """This is each row's update minus the mean update of its class, of shape (N, D)."""
        return self.after - self.before - self.transport[self.classes]


def decompose(acts: Data, *, seed: int = 0) -> list[Update]:
    """Splits the update that each block makes into transport and innovation.

    Args:
        acts: `Activations` with states, or an iterable of them. Without labels, all rows are one class.
        seed: The seed of the projections, which are used where a block changes the width.

    Returns:
        The L − 1 updates between L states.

    Raises:
        MissingInputError: There are no states, or only those of one block.
        TooLittleDataError: There are fewer than three rows.
        ValueError: The seed is out of range, or a state holds a NaN or an infinity.

    Examples:
        >>> from trajkern import Activations
        >>> (update,) = decompose(Activations(states=[[[0], [0], [0]], [[1], [3], [5]]], labels=["a", "a", "b"]))
        >>> update.transport.tolist(), update.innovation.tolist()
        ([[2.0], [5.0]], [[-1.0], [1.0], [0.0]])
    """
    check_seed(seed)
    return list(updates_of(*labelled_states(acts)[1:], seed))


def updates_of(states: list[Tensor], classes: Tensor, seed: int) -> Iterator[Update]:
    for pair in pairwise(states):
        widths = [state.shape[1] for state in pair]
        matrices = [matrix.to(classes.device) for matrix in random_projections(widths, min(widths), seed)]
        with full_precision():
            before, after = map(Tensor.matmul, pair, matrices) if matrices else pair
        yield Update(before, after, class_means(after - before, classes), classes, bool(matrices))
