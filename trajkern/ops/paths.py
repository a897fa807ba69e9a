"""From a block's output to a path. On a CPU these steps are native, since at batch 1 they would show beside a model."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from trajkern.ops import backend
from trajkern.ops.inputs import as_floats


def unit(x: Tensor) -> Tensor:
    """Scale the last dimension to length 1. A zero vector stays zero."""
    # In float32 the squares can overflow, which would turn a huge vector into an innocent zero.
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float64)
    divisor = length.clamp_min_(1e-37).to(torch.promote_types(x.dtype, torch.float32))  # float16 would make it 0
    return (x / divisor).to(x.dtype)


class MeanOver:
    """The float32 mean over `axes`. It runs in hooks, when the caches are cold and every Python call counts."""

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
    """The float32 (N, L, D) path, with a matrix for each run of states of one width, or with none.

    Each state is scaled to unit length before its projection if `unit_states`.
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
    """`project_path`, for calls that always bring the same matrices, which it packs for the CPU once."""

    def __init__(self) -> None:
        self._target = backend.cpu_target()
        self._packed: Any = None

    def __call__(self, states: Sequence[Tensor], projections: Sequence[Tensor], *, unit_states: bool) -> Tensor:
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
