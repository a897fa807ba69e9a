"""Reduces a block's output to one vector per input."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from trajkern.ops.paths import MeanOver, StateBuffer


@dataclass(frozen=True)
class Pooling:
    """Pools an output by its class token or by its mean. It holds axes and no sizes, so it serves any input size."""

    spatial_axes: tuple[int, ...] = ()
    class_token: bool = False
    first_patch: int = 0  # register tokens come before it, and stay out of the mean

    def __call__(self, output: Tensor) -> Tensor:
        """Returns a new (N, width) float32 tensor, which later in-place operations cannot change."""
        output = self._read_part(output)
        if self.class_token or not self.spatial_axes:
            return output.to(torch.float32, copy=True)
        if torch.compiler.is_dynamo_compiling():
            return output.mean(self.spatial_axes, dtype=torch.float32)
        return self.mean(output)

    def into(self, output: Tensor, buffer: StateBuffer, block: int) -> Tensor:
        """Pools into that block's state in `buffer`, with one launch on a GPU. What does not fit there is new."""
        if self.spatial_axes and not self.class_token:
            return self.mean.into(self._read_part(output) if self.first_patch else output, buffer, block)
        part, state = self._read_part(output), buffer.states[block]
        return state.copy_(part) if part.shape == state.shape and part.device == state.device else self(output)

    def width(self, shape: tuple[int, ...]) -> int:
        """Returns the width of the state that an output of this shape gives."""
        return [size for axis, size in enumerate(shape) if axis not in self.spatial_axes][-1]

    def positions(self, output: Tensor) -> tuple[int, ...]:
        return tuple(output.shape[axis] for axis in self.spatial_axes)

    def of_real(self, output: Tensor, real: Tensor | None, *, last: bool = False) -> Tensor:
        """Pools the positions where the (N, *positions) mask is True, or with `last` takes the last of them."""
        maps = self.as_maps(output)
        real = torch.ones_like(maps[:, 0], dtype=torch.bool) if real is None else real.flatten(1)
        if self.first_patch:
            maps, real = maps[:, :, self.first_patch :], real[:, self.first_patch :]
        if last or self.class_token:
            counts = real.cumsum(1)
            real = real & (counts == (counts[:, -1:] if last else 1))
        # A model may leave NaNs at padded positions, which a product with the mask would keep.
        return torch.where(real[:, None], maps, 0).sum(2) / real.sum(1, keepdim=True).clamp_min(1)

    def as_maps(self, output: Tensor) -> Tensor:
        """Returns `output` in float32 as (N, channels, positions), with every token as a position."""
        if not self.spatial_axes:
            return output.float()[:, :, None]
        return output.float().movedim(self.spatial_axes, tuple(range(2, output.ndim))).flatten(2)

    def _read_part(self, output: Tensor) -> Tensor:
        if not self.spatial_axes:
            return output
        token_axis = self.spatial_axes[0]
        if self.class_token:
            return output.select(token_axis, 0)
        if self.first_patch:
            return output.narrow(token_axis, self.first_patch, output.shape[token_axis] - self.first_patch)
        return output

    @cached_property
    def mean(self) -> MeanOver:
        return MeanOver(self.spatial_axes)
