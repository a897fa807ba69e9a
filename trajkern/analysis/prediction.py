"""Runs the continuity test, which asks how well an input's residual predicts its residual at the next block."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from trajkern.analysis.paths import class_means, labelled_states
from trajkern.core.checks import check_count, check_seed
from trajkern.core.errors import TooLittleDataError
from trajkern.core.progress import progress_bar
from trajkern.core.sampling import split_by_label
from trajkern.core.seeds import SeedStream
from trajkern.detectors.framework.chunks import Data
from trajkern.detectors.framework.fitting import fitting_arithmetic
from trajkern.trajectory import project_path, random_projections
from trajkern.trajectory.predictor import fit_mlp, train, unit_rms_scale

_HELD_OUT_SHARE = 0.25
_FEWEST_HELD_OUT = 4
_FARTHEST = 4
_ORDERS_DRAWN = 50


@dataclass(frozen=True)
class Continuity:
    """Holds the held-out R² of predicting residuals in each condition, averaged over the transitions.

    The residual r[l] is an input's state at block l minus its class's mean. The predictor is an MLP, unless the field's
    name says GRU.

    Attributes:
        matched: The R² of r[l+1] from the same input's r[l].
        shuffled: The R² of r[l+1] from another input's r[l].
        history: The R² of r[l+1] from r[l] and r[l−1].
        shuffled_history: The same with another input's r[l−1]. What `history` gains over this comes from information,
            and not from a larger predictor.
        reverse: The R² of r[l] from r[l+1].
        permuted: The same as `matched`, with the layers in the order `permutation`. It is NaN for two layers.
        gru: The R² of r[l+1] from all the residuals up to r[l].
        gru_reverse: The R² of r[l] from all the later residuals.
        by_distance: The R² of r[l+d] from r[l], for d = 1, 2 and so on.
        permutation: An order of the layers that separates neighbours as far as it can.
    """

    matched: float
    shuffled: float
    history: float
    shuffled_history: float
    reverse: float
    permuted: float
    gru: float
    gru_reverse: float
    by_distance: list[float]
    permutation: list[int]


def continuity(
    acts: Data,
    *,
    width: int = 128,
    hidden: int = 256,
    epochs: int = 12,
    max_rows: int = 4000,
    seed: int = 0,
    progress: bool = True,
) -> Continuity:
    """Trains a predictor of residuals for each condition, and measures it on a held-out quarter of the rows.

    Args:
        acts: `Activations` with states, or an iterable of them. Without labels, all rows are one class. The class means
            come from the training rows alone.
        width: The most channels that a state keeps. Wider states are projected at random.
        hidden: The number of hidden units in each predictor.
        epochs: How many epochs each predictor is trained for.
        max_rows: The most rows to use, held-out ones included.
        seed: The seed of the splits, the projections and the training.
        progress: Whether to show a progress bar on a terminal.

    Returns:
        The R² of every condition.

    Raises:
        MissingInputError: There are no states, or only those of one block.
        TooLittleDataError: Fewer than four rows can be held out.
        ValueError: A setting is out of range, or a state holds a NaN or an infinity.

    Examples:
        >>> from trajkern import Activations
        >>> first = torch.randn(200, 4, generator=torch.Generator().manual_seed(0))
        >>> result = continuity(Activations(states=[first, -first]), epochs=30)
        >>> result.matched > result.shuffled
        True
    """
    for name, value in {"width": width, "hidden": hidden, "epochs": epochs, "max_rows": max_rows}.items():
        check_count(name, value)
    check_seed(seed)
    _, states, classes = labelled_states(acts)
    generator = torch.Generator().manual_seed(seed)
    with fitting_arithmetic(), progress_bar("Testing continuity", " predictors", progress) as bar:
        paths, count = _residuals(states, classes, width, max_rows, seed)
        mlp = partial(fit_mlp, hidden=hidden, epochs=epochs, seed=seed, progress=False)
        gru = partial(_fit_gru, hidden=hidden, epochs=epochs, seed=seed)

        def r2(fit: Callable[..., Any], inputs: Tensor, targets: Tensor) -> float:
            predictor = fit(inputs[:count], targets[:count])
            bar.update()
            with torch.no_grad():
                return _r2(predictor(inputs[count:]), targets[count:])

        def ahead(fit: Callable[..., Any], ordered: Tensor, distance: int = 1) -> float:
            return r2(fit, ordered[:, :-distance], ordered[:, distance:])

        layers = paths.shape[1]
        orders = (torch.randperm(layers, generator=generator) for _ in range(_ORDERS_DRAWN))
        permutation = min(orders, key=lambda order: int((order.diff().abs() == 1).sum())).tolist()
        others = torch.cat([_others(count, generator), count + _others(len(paths) - count, generator)])
        earlier = torch.cat([torch.zeros_like(paths[:, :1]), paths[:, :-2]], 1)
        by_distance = [ahead(mlp, paths, distance) for distance in range(1, min(_FARTHEST + 1, layers))]
        return Continuity(
            matched=by_distance[0],
            shuffled=r2(mlp, paths[others, :-1], paths[:, 1:]),
            history=r2(mlp, torch.cat([paths[:, :-1], earlier], 2), paths[:, 1:]),
            shuffled_history=r2(mlp, torch.cat([paths[:, :-1], earlier[others]], 2), paths[:, 1:]),
            reverse=ahead(mlp, paths.flip(1)),
            permuted=ahead(mlp, paths[:, permutation]) if layers > 2 else math.nan,
            gru=ahead(gru, paths),
            gru_reverse=ahead(gru, paths.flip(1)),
            by_distance=by_distance,
            permutation=permutation,
        )


def _residuals(states: list[Tensor], classes: Tensor, width: int, max_rows: int, seed: int) -> tuple[Tensor, int]:
    """Returns the (N, L, D) residuals, and how many of the first rows are for training."""
    surplus = max(0, len(classes) - max_rows)
    sample, _ = split_by_label(classes, surplus, (seed, SeedStream.CONTINUITY_SAMPLE))
    size = round(_HELD_OUT_SHARE * len(sample))
    kept, held = split_by_label(classes[sample], size, (seed, SeedStream.CONTINUITY_SPLIT))
    if len(held) < _FEWEST_HELD_OUT:
        raise TooLittleDataError(
            f"the continuity test holds out a quarter of the rows, never a class's last, and needs "
            f"{_FEWEST_HELD_OUT}, but these {len(sample)} give {len(held)}: use more images or rows"
        )
    rows, count = torch.tensor(sample)[kept + held], len(kept)
    matrices = random_projections([state.shape[1] for state in states], width, seed, narrow=True)
    paths = project_path([state[rows] for state in states], [m.to(classes.device) for m in matrices], unit_states=False)
    residuals = paths - class_means(paths[:count], classes[rows[:count]])[classes[rows]]
    return residuals * unit_rms_scale(residuals[:count]), count


def _others(count: int, generator: torch.Generator) -> Tensor:
    """Returns a random partner for each row, which is never the row itself."""
    cycle = torch.randperm(count, generator=generator)
    return cycle.roll(1)[cycle.argsort()]


def _r2(predictions: Tensor, targets: Tensor) -> float:
    error = (targets - predictions).square().sum((0, 2))
    spread = (targets - targets.mean(0)).square().sum((0, 2))
    return float((1 - error / spread)[spread > 0].mean())


def _fit_gru(inputs: Tensor, targets: Tensor, hidden: int, epochs: int, seed: int) -> Callable[[Tensor], Tensor]:
    generator = torch.Generator().manual_seed(seed)
    # Built without values, which would come from torch's global generator.
    gru = nn.GRU(inputs.shape[2], hidden, batch_first=True, device="meta", dtype=inputs.dtype).to_empty(device="cpu")
    output = nn.Linear(hidden, targets.shape[2], device="meta", dtype=inputs.dtype).to_empty(device="cpu")
    layers = nn.ModuleList([gru, output])
    for parameter in layers.parameters():
        nn.init.uniform_(parameter, -(hidden**-0.5), hidden**-0.5, generator)
    layers.to(inputs.device)
    depth = torch.zeros_like(inputs[0], requires_grad=True)

    def predict(batch: Tensor) -> Tensor:
        return output(gru(batch + depth)[0])

    train(predict, [depth, *layers.parameters()], inputs, targets, epochs, generator, progress=False)
    return predict
