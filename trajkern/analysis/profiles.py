"""Takes the trajectory paper's four measurements of each transition from one block to the next."""

import math
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from trajkern.analysis.paths import class_means, labelled_states
from trajkern.analysis.updates import Update, updates_of
from trajkern.core.checks import check_seed
from trajkern.detectors.framework.chunks import Data

_GEOMETRY_ROWS = 1000


@dataclass(frozen=True, eq=False)
class Profile:
    """Holds the measurements. Each but `prototype_accuracy` has an entry for each of the L − 1 transitions.

    Attributes:
        movement: The RMS length of the update, divided by that of the state before it.
        deformation: One minus the correlation between the pairwise distances before and after.
        residual_share: The innovation's share of the update's mean square. The rest is transport.
        prototype_accuracy: The accuracy of the nearest class mean at each of the L states, with each row left out of
            its own mean. It is NaN for one class.
        projected: Whether the width changes. Where it does, `movement` and `residual_share` compare unrelated
            coordinates.
    """

    movement: Tensor
    deformation: Tensor
    residual_share: Tensor
    prototype_accuracy: Tensor
    projected: Tensor

    @property
    def prototype_gain(self) -> Tensor:
        """This is the change in `prototype_accuracy` at each transition."""
        return self.prototype_accuracy.diff()


def profile(acts: Data, *, seed: int = 0) -> Profile:
    """Measures what each block does to the states.

    Args:
        acts: `Activations` with states, or an iterable of them. Without labels, all rows are one class.
        seed: The seed that picks the rows whose distances are compared, and the projections.

    Returns:
        The measurements of every transition.

    Raises:
        MissingInputError: There are no states, or only those of one block.
        TooLittleDataError: There are fewer than three rows.
        ValueError: The seed is out of range, or a state holds a NaN or an infinity.

    Examples:
        >>> from trajkern import Activations
        >>> state = torch.randn(20, 4)
        >>> profile(Activations(states=[state, 2 * state, 3 * state])).movement
        tensor([1.0000, 0.5000])
    """
    check_seed(seed)
    _, states, classes = labelled_states(acts)
    sample = torch.randperm(len(classes), generator=torch.Generator().manual_seed(seed))[:_GEOMETRY_ROWS]
    distances = (torch.pdist(state[sample].double()) for state in states)
    movement, share, projected = zip(*map(_sizes, updates_of(states, classes, seed)), strict=True)
    return Profile(
        movement=torch.tensor(movement),
        deformation=torch.tensor([1 - float(torch.stack(pair).corrcoef()[0, 1]) for pair in pairwise(distances)]),
        residual_share=torch.tensor(share),
        prototype_accuracy=torch.tensor([_prototype_accuracy(state.double(), classes) for state in states]),
        projected=torch.tensor(projected),
    )


def _sizes(update: Update) -> tuple[float, float, bool]:
    state, step, innovation = (
        torch.linalg.vector_norm(part, dtype=torch.float64)
        for part in (update.before, update.after - update.before, update.innovation)
    )
    if not step:
        return 0, 0, update.projected
    # The class means were fitted to these rows, and would pass off part of the noise as transport.
    rows, freedom = len(update.classes), len(update.classes) - len(update.transport)
    share = min(1, float(innovation / step) ** 2 * rows / freedom) if freedom else math.nan
    return float(step / state), share, update.projected


def _prototype_accuracy(state: Tensor, classes: Tensor) -> float:
    if not classes.any():
        return math.nan
    distances = torch.cdist(state, class_means(state, classes))
    sizes, own = classes.bincount()[classes, None], classes[:, None]
    # Leaving a row out moves its class's mean straight away from it.
    left_out = (distances.gather(1, own) * sizes / (sizes - 1)).where(sizes > 1, torch.inf)
    return float((distances.scatter_(1, own, left_out).argmin(1) == classes).double().mean())
