"""Packs each op for the CUDA kernels, and gives them memory from torch's allocator and torch's current stream."""

from typing import Any

import torch
from torch import Tensor, empty, float32, float64, int64, uint8
from torch.nn.functional import pad

from trajkern.ops import _cuda
from trajkern.ops.folding import first_bias_and_scale
from trajkern.ops.precision import full_precision
from trajkern.ops.streams import HeldTensors, current_stream
from trajkern.ops.whitening import discriminants

# A search holds at most this many candidates, of 12 bytes each, unless one query alone needs more.
CANDIDATE_BUDGET = 80 << 20
# Rows scanned before the first threshold. Fewer would not fill the GPU.
FIRST_SEGMENT = 1 << 14
# How many times more rows have been scanned after each further segment. Lists of candidates grow in proportion.
SEGMENT_GROWTH = 4
QUERY_TILE = 128
MAX_QUERIES = 1 << 14
# Beyond this many transitions in a batch, multiplies outweigh launches, and cuBLAS does them.
MAX_FUSED_ROWS = 2048
# Up to this many samples, Mahalanobis takes the kernel with one grid barrier. It holds at most 32.
MAX_SMALL_BATCH = 32


def device_index(tensor: Tensor) -> int:
    return tensor.device.index


def _padded(matrix: Tensor) -> Tensor:
    return pad(matrix.float(), (0, -matrix.shape[1] % (_cuda.SLICE_BYTES // 4))).contiguous()


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


class _Kernel:
    def __init__(self, like: Tensor) -> None:
        self._device, self._index = like.device, device_index(like)
        self._held = HeldTensors()
        # Tests and benchmarks set `tile` to one of `tiles`, to force that shape.
        self.tile, self.tiles = _cuda.CHOOSE_TILE, range(_cuda.TILE_COUNT)

    def _hold(self, *tensors: Tensor) -> list[int]:
        """Keep the tensors alive for the launcher, which only has their addresses."""
        self._held.tensors += tensors
        return [tensor.data_ptr() for tensor in tensors]

    def _stream(self) -> int:
        return self._held.use_on(current_stream(self._index))


class surprise(_Kernel):
    def __init__(
        self, routes: Tensor, depth: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor, variance: Tensor
    ) -> None:
        super().__init__(routes)
        self._transitions = len(depth)
        bias1, scale = first_bias_and_scale(depth, w1, b1, variance)
        self._w1, padded_w2 = _padded(w1), _padded(w2)
        self._w2 = padded_w2[:, : len(w1)]
        predictor = self._hold(self._w1, bias1, padded_w2, b2, scale)
        self._native = _cuda.Surprise(
            self._index, *routes.shape, len(w1), *self._hold(routes), routes.dtype is float64, *predictor
        )

    def __call__(self, states: Tensor, classes: Tensor) -> Tensor:
        batch, native, device = states.shape[0], self._native, self._device
        terms = empty(batch, self._transitions, dtype=float32, device=device)
        if batch * self._transitions > MAX_FUSED_ROWS:
            with full_precision():
                for part in zip(
                    *(tensor.split(native.max_batch()) for tensor in (states, classes, terms)), strict=True
                ):
                    self._run_in_stages(*part)
            return terms
        workspace = empty(native.workspace_bytes(batch), dtype=uint8, device=device)
        native.run(
            *(states.data_ptr(), states.dtype is float64, classes.data_ptr(), batch, terms.data_ptr()),
            *(workspace.data_ptr(), self.tile, self._stream()),
        )
        return terms

    def _run_in_stages(self, states: Tensor, classes: Tensor, terms: Tensor) -> None:
        batch, native, stream = len(states), self._native, self._stream()
        residuals = empty(batch * states.shape[1], self._w1.shape[1], dtype=float32, device=self._device)
        native.subtract(
            states.data_ptr(), states.dtype is float64, classes.data_ptr(), batch, residuals.data_ptr(), stream
        )
        hidden = residuals[:-batch] @ self._w1.T
        native.activate(batch, hidden.data_ptr(), stream)
        products = hidden @ self._w2.T
        native.add_errors(batch, residuals.data_ptr(), products.data_ptr(), terms.data_ptr(), stream)


class mahalanobis(_Kernel):
    def __init__(
        self,
        means: Tensor,
        factor: Tensor,
        background_mean: Tensor | None = None,
        background_factor: Tensor | None = None,
    ) -> None:
        super().__init__(means)
        if background_factor is None:
            background_factor = factor[:0]
        centre, weights, offsets = discriminants(means, factor, background_mean)
        centred_means, column_norms = means.double() - centre, factor.double().norm(dim=0)
        self._native = _cuda.Mahalanobis(
            *(self._index, *means.shape, len(factor), len(background_factor)),
            *(*self._hold(means), means.dtype is float64),
            *self._hold(centre, weights, offsets, _padded(weights), offsets.float(), weights.norm(dim=1).float()),
            *self._hold(_padded(factor), _padded(background_factor)),
            *self._hold((centred_means @ factor.double().T).float(), column_norms.float()),
        )
        # The small-batch kernel whitens a sample again, slowly, where taking away the whitened mean cancels too much.
        terms = (centred_means * column_norms).square().sum(1)
        often_cancels = torch.maximum(offsets / 50**2, terms / 500**2).median() > len(factor)
        self._max_small_batch = 0 if often_cancels else self._native.max_small_batch()

    def __call__(self, x: Tensor, with_background: bool) -> tuple[Any, ...]:
        batch, native, device = x.shape[0], self._native, self._device
        distances = empty(batch, dtype=float32, device=device)
        classes = empty(batch, dtype=int64, device=device)
        background = empty(batch, dtype=float32, device=device) if with_background else None
        workspace = empty(native.workspace_bytes(batch), dtype=uint8, device=device)
        arguments = (
            *(x.data_ptr(), x.dtype is float64, batch, distances.data_ptr(), classes.data_ptr(), _address(background)),
            workspace.data_ptr(),
        )
        if batch <= MAX_SMALL_BATCH and batch <= self._max_small_batch and self.tile == _cuda.CHOOSE_TILE:
            native.run_small(*arguments, self._stream())
        else:
            native.run(*arguments, self.tile, self._stream())
        return (distances, classes, background) if with_background else (distances, classes)


class knn(_Kernel):
    overflowed: Tensor | None = None
    """If set to one int32 on the device, it counts the queries that need the full scan."""

    def __init__(self, rows: Tensor) -> None:
        super().__init__(rows)
        self.tiles = range(_cuda.FILTER_TILE_COUNT)
        self._count, width = rows.shape
        codes = rows.new_empty(self._count, width + -width % _cuda.SLICE_BYTES, dtype=torch.int8)
        stats = rows.new_empty(self._count, 4, dtype=float32)
        self._native = _cuda.Knn(
            *(self._index, self._count, width, *self._hold(rows), rows.dtype is float64),
            *(*self._hold(rows.mean(0), codes, stats), self._stream()),
        )

    def plan(self, queries: int, k: int) -> tuple[int, int]:
        """How many queries to search together, and how many candidates each may hold."""
        # A far query's list can reach a twentieth of a large bank, and running out of room costs a full scan.
        least_capacity = min(self._count, max(self._count // 16, SEGMENT_GROWTH * max(8 * k, FIRST_SEGMENT)))
        together = max(1, min(CANDIDATE_BUDGET // least_capacity, MAX_QUERIES))
        if together > QUERY_TILE:
            together -= together % QUERY_TILE
        together = max(1, min(together, queries))
        # Few queries get more room, but not without end: one block works on a list, and the whole grid on a full scan.
        return together, min(self._count, max(least_capacity, CANDIDATE_BUDGET // together), 4 * least_capacity)

    def __call__(self, queries: Tensor, k: int, kth_only: bool) -> tuple[Tensor, Tensor | None]:
        count, device = queries.shape[0], self._device
        together, capacity = self.plan(count, k)
        found = (
            empty(count, 1, dtype=float32, device=device) if kth_only else empty(count, k, dtype=int64, device=device)
        )
        workspace = empty(self._native.workspace_bytes(together, capacity), dtype=uint8, device=device)
        for first in range(0, count, together):
            output = found.data_ptr() + first * found.shape[1] * found.element_size()
            self._native.run(
                queries.data_ptr() + first * queries.shape[1] * queries.element_size(),
                *(queries.dtype is float64, min(together, count - first), k, capacity, max(FIRST_SEGMENT, 4 * k)),
                *(SEGMENT_GROWTH, self.tile, _address(self.overflowed)),
                *((output, 0) if kth_only else (0, output)),
                *(workspace.data_ptr(), self._stream()),
            )
        if kth_only:
            return found, None
        halves = found.sort().values.view(torch.int32)
        return halves[:, 1::2].contiguous().view(float32), halves[:, ::2].long()
