"""Turns blocks' outputs into a path. On a CPU the steps are native, since at batch 1 they would show beside a model."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from trajkern.ops import backend
from trajkern.ops.inputs import as_floats


def unit(x: Tensor) -> Tensor:
    """Scales vectors to length 1.

    Args:
        x: The vectors, along the last dimension.

    Returns:
        A tensor like `x`, in which a zero vector stays zero.
    """
    # In float32 the squares can overflow, which would turn a huge vector into an innocent zero.
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float64)
    divisor = length.clamp_min_(1e-37).to(torch.promote_types(x.dtype, torch.float32))  # float16 would make it 0
    return (x / divisor).to(x.dtype)


class MeanOver:
    """Takes the float32 mean over `axes`. It runs in hooks, when the caches are cold and every Python call counts."""

    def __init__(self, axes: tuple[int, ...]) -> None:
        self._axes, self._pool = axes, None
        fit_a_mask = len(set(axes)) == len(axes) and all(0 <= axis < 64 for axis in axes)
        if (target := backend.cpu_target()) and fit_a_mask:
            from trajkern.ops import cpu

            self._pool = cpu.pool(target, axes)

    def __call__(self, x: Tensor) -> Tensor:
        means = self._pool(x.numpy(), torch.get_num_threads()) if self._pool and _is_plain(x) else None
        return x.mean(self._axes, dtype=torch.float32) if means is None else torch.from_numpy(means)

    def __reduce__(self) -> tuple[Any, ...]:
        return MeanOver, (self._axes,)


def project_path(states: Sequence[Tensor], projections: Sequence[Tensor], *, unit_states: bool) -> Tensor:
    """Brings the states of a network's blocks to one width.

    Args:
        states: An (N, width) tensor for each of the L blocks.
        projections: A (width, D) matrix for each run of states of one width. With only one width, it may be empty.
        unit_states: Whether to scale each state to length 1 before it is projected.

    Returns:
        The float32 (N, L, D) path.

    Raises:
        ValueError: If there is no state, or the projections do not match the runs.
    """
    runs = [torch.stack(run, 1).float() for run in _runs(states)]
    if unit_states:
        runs = [unit(run) for run in runs]
    if not projections:
        if len(runs) > 1:
            raise ValueError("states of different widths need projections, to make one path")
        return runs[0]
    return torch.cat([run @ matrix for run, matrix in zip(runs, projections, strict=True)], 1)


class PathProjector:
    """Computes `project_path` for calls that always bring the same matrices, which it packs for the CPU once."""

    def __init__(self) -> None:
        self._target = backend.cpu_target()
        self._packed: Any = None

    def __call__(self, states: Sequence[Tensor], projections: Sequence[Tensor], *, unit_states: bool) -> Tensor:
        """Returns what `project_path` returns.

        Args:
            states: An (N, width) tensor for each block.
            projections: The same matrices as in every other call.
            unit_states: Whether to scale each state to length 1 before it is projected.
        """
        states = [state.float().contiguous() for state in states]
        if not (projections and self._target and all(map(_is_plain, states))):
            return project_path(states, projections, unit_states=unit_states)
        if self._packed is None:
            from trajkern.ops import cpu

            matrices = [as_floats(matrix, "a projection", ("D", "P")) for matrix in projections]
            self._packed = cpu.projection(self._target, matrices)
        return self._packed(_runs(states), unit_states)

    def __reduce__(self) -> tuple[Any, ...]:
        return PathProjector, ()


def _runs(states: Sequence[Tensor]) -> list[list[Tensor]]:
    if len(states) == 0 or any(state.ndim < 2 for state in states):
        raise ValueError("a path needs at least one state, each of shape (N, D)")
    return [list(run) for _, run in groupby(states, key=lambda state: state.shape[1])]


def _is_plain(x: Tensor) -> bool:
    return type(x) is Tensor and x.is_cpu and x.dtype is torch.float32 and not (x.requires_grad or x.is_neg())
