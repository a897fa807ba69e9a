"""Turns blocks' outputs into a path. On a CPU the steps are native, since at batch 1 they would show beside a model."""

from collections.abc import Sequence
from itertools import accumulate, groupby
from typing import Any

import torch
from torch import Tensor

from trajkern.core.devices import on_scoring_device
from trajkern.ops import backend
from trajkern.ops.inputs import as_floats


def unit(x: Tensor) -> Tensor:
    """Scales vectors to length 1.

    Args:
        x: The vectors, along the last dimension.

    Returns:
        A tensor like `x`, in which a zero vector stays zero.
    """
    x = on_scoring_device(x) if isinstance(x, Tensor) else x  # a formula that is being traced passes no tensor
    # In float32 the squares can overflow, which would turn a huge vector into an innocent zero.
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float64)
    divisor = length.clamp_min_(1e-37).to(torch.promote_types(x.dtype, torch.float32))  # float16 would make it 0
    return (x / divisor).to(x.dtype)


class StateBuffer:
    """Holds the states of one pass side by side, in one float32 (N, Σ widths) tensor."""

    def __init__(self, rows: int, widths: Sequence[int], device: torch.device) -> None:
        self.tensor = torch.empty(rows, sum(widths), dtype=torch.float32, device=device)
        self.states = self.tensor.split_with_sizes(widths, 1)
        self._array = self.tensor.numpy() if _is_plain(self.tensor) else None
        self._widths, self._starts, self._threads = widths, [0, *accumulate(widths)], torch.get_num_threads()

    def pool_natively(self, mean: "MeanOver", x: Any, block: int) -> bool:
        """Writes the mean of `x` as that block's state if the CPU kernel can, and tells whether it did."""
        if mean.native_into is None or self._array is None or type(x) is not Tensor:
            return False
        try:
            maps = x.numpy()
        except (RuntimeError, TypeError):  # such as bfloat16, or a gradient; asking first takes as long
            return False
        return mean.native_into(maps, self._array, self._starts[block], self._widths[block], self._threads)


def joined(states: Sequence[Tensor]) -> Tensor:
    """Returns the (N, width) states side by side. For those of a `StateBuffer`, that is its tensor and not a copy."""
    whole = None if torch.compiler.is_compiling() else states[0]._base
    if whole is not None and whole.ndim == 2 and whole.is_contiguous() and whole.dtype is states[0].dtype:
        start = end = whole.storage_offset()
        rows, strides = whole.shape[0], whole.stride()
        for state in states:
            shape = state.shape
            if (
                state._base is not whole
                or state.storage_offset() != end
                or state.stride() != strides
                or shape[0] != rows
            ):
                break
            end += shape[1]
        else:
            if end - start == whole.shape[1]:
                return whole
    return torch.cat(tuple(states), 1)


class MeanOver:
    """Takes the float32 mean over `axes`. It runs in hooks, when the caches are cold and every Python call counts."""

    def __init__(self, axes: tuple[int, ...]) -> None:
        self._axes, self._pool, self.native_into = axes, None, None
        fit_a_mask = len(set(axes)) == len(axes) and all(0 <= axis < 64 for axis in axes)
        if (target := backend.cpu_target()) and fit_a_mask:
            from trajkern.ops import cpu

            self._pool, self.native_into = cpu.pool(target, axes), cpu.pool_into(target, axes)

    def __call__(self, x: Tensor) -> Tensor:
        means = self._pool(x.numpy(), torch.get_num_threads()) if self._pool and _is_plain(x) else None
        return x.mean(self._axes, dtype=torch.float32) if means is None else torch.from_numpy(means)

    def into(self, x: Tensor, buffer: StateBuffer, block: int) -> Tensor:
        """Returns the mean as that block's state in `buffer`, or as a new tensor if it has another shape or device."""
        state = buffer.states[block]
        if buffer.pool_natively(self, x, block):
            return state
        shape = tuple(size for axis, size in enumerate(x.shape) if axis not in self._axes)
        if shape != state.shape or x.device != state.device:
            return self(x)
        if x.is_cpu:  # where the order of torch's sum could depend on the result's strides
            return state.copy_(self(x))
        return torch.mean(x, self._axes, dtype=torch.float32, out=state)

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
