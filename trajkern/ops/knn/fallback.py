"""The kNN search for a device on which no kernel runs.

It multiplies in the bank's own precision, and measures directly the rows that rounding leaves in doubt.
"""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.linalg import vector_norm

from trajkern.ops.knn import twin
from trajkern.ops.knn.centre import centre_of
from trajkern.ops.knn.radius import clipped
from trajkern.ops.precision import full_precision, wide
from trajkern.ops.streams import HeldTensors, current_stream

# The pairs of query and row in one product, and the queries in it: enough that arithmetic outweighs reading the bank.
TILE_PAIRS = 1 << 26
MAX_QUERIES = 512
# The candidates that a group of queries holds, unless one query alone needs more.
MAX_CANDIDATES = 1 << 21
# The differences taken at once. A CPU wants them in its cache, and a GPU wants few launches.
CPU_DIFFERENCES, GPU_DIFFERENCES = 1 << 17, 1 << 23

# Measuring every row directly for this many queries costs about as much as one search by the twin.
_FEW_QUERIES = 4
# Added to each length in the error bound, so that the bound also covers products that underflow.
_LEAST_LENGTH = 1e-15
# Below this, no square or sum of products overflows float32.
_GREATEST_LENGTH = 1e19
# Distances that round to one float32 are ties. They differ by less than this share of |q − c|² + |r − c|².
_TIE_MARGIN = 4 * torch.finfo(torch.float32).eps


class FallbackKnn:
    """An exact search by matrix products.

    With c the bank's centre, the squared distance from q to r is the score |r − c|² − 2(q − c)·r plus a constant of the
    query. In any order of summation, rounding moves a score by less than γ(|r − c|² + 2|q − c||r|), where γ is the
    error of about D roundings. The work that is left depends on the data, so a search waits for the device.
    """

    def __init__(self, rows: Tensor) -> None:
        width = rows.shape[1]
        self._rows, self._centre = rows, centre_of(rows)
        self._step = max(1, (CPU_DIFFERENCES if rows.is_cpu else GPU_DIFFERENCES) // width)
        # The 16 further roundings are for the centring, the lengths and the bound itself.
        self._gamma = math.expm1((width + 16) * torch.finfo(rows.dtype).eps / 2)
        self._lengths, radii = rows.new_empty(2, len(rows))
        for part, lengths, radius in zip(*(x.split(self._step) for x in (rows, self._lengths, radii)), strict=True):
            lengths.copy_(vector_norm(wide(part), dim=1) + _LEAST_LENGTH)
            radius.copy_(vector_norm(wide(part) - self._centre, dim=1))
        # Float64 radii have a summation error of their own, as large as the product's.
        error = self._gamma * (2 if rows.dtype is torch.float64 else 1)
        self._offsets = radii.square() * (1 - error)
        self._margins = radii.square() * (2 * error + _TIE_MARGIN)
        self._longest_query = _GREATEST_LENGTH - torch.maximum(self._lengths, radii).max()
        self._held = HeldTensors(rows, self._centre, self._lengths, self._offsets, self._margins, self._longest_query)

    def __call__(
        self, queries: Tensor, k: int, kth_only: bool, at_most: float = math.inf
    ) -> tuple[Tensor, Tensor | None]:
        if queries.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "kNN cannot be captured in a CUDA graph here, because it runs on the torch fallback, which waits for "
                "the GPU. Score outside the graph, or run `trajkern info` to see why the CUDA kernels do not run"
            )
        if queries.is_cuda:
            self._held.use_on(current_stream(queries.device.index))
        count, width = self._rows.shape
        # The bound grows with the width, and so does the number of rows that it cannot tell from the k-th.
        candidates = min(count, k + (k + 64) * (width + 512) // 4096)
        distances, indices, unsettled = self._search(queries, k, kth_only, candidates)
        # For many queries with much of the bank in doubt, float64 products are cheaper than direct differences.
        more_candidates = count if len(unsettled) <= _FEW_QUERIES else min(32 * candidates, count // 16)
        if len(unsettled) and more_candidates > candidates:
            found, places, left = self._search(queries[unsettled], k, kth_only, more_candidates)
            distances[unsettled], indices[unsettled] = found, places
            unsettled = unsettled[left]
        if len(unsettled):
            distances[unsettled], indices[unsettled] = self._twin(queries[unsettled], k, kth_only)
        distances, indices = clipped(distances, indices, at_most)
        return distances, None if kth_only else indices

    def _search(self, queries: Tensor, k: int, kth_only: bool, candidates: int) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the distances and indices, and the numbers of the queries for which they are not yet right."""
        distances = queries.new_empty(len(queries), 1 if kth_only else k, dtype=torch.float32)
        indices = torch.empty_like(distances, dtype=torch.int64)
        unsettled = queries.new_empty(len(queries), 1, dtype=torch.bool)
        if groups := -(-len(queries) // max(1, min(MAX_QUERIES, MAX_CANDIDATES // candidates))):
            for part, *outputs in zip(
                *(tensor.tensor_split(groups) for tensor in (queries, distances, indices, unsettled)), strict=True
            ):
                self._search_group(part, k, kth_only, candidates, *outputs)
        return distances, indices, unsettled.nonzero()[:, 0]

    def _search_group(
        self,
        queries: Tensor,
        k: int,
        kth_only: bool,
        candidates: int,
        distances: Tensor,
        indices: Tensor,
        unsettled: Tensor,
    ) -> None:
        """Writes into its last three arguments. With `kth_only`, it leaves `indices` as it is."""
        queries = wide(queries)
        centred = queries - self._centre
        lengths = vector_norm(centred, dim=1, keepdim=True).to(self._rows.dtype) + _LEAST_LENGTH
        lower, nearest = self._lowest_bounds(centred.to(self._rows.dtype), lengths, candidates)
        upper = torch.addcmul(lower + self._margins[nearest], lengths, self._lengths[nearest], value=4 * self._gamma)
        upper.addcmul_(lengths, lengths, value=_TIE_MARGIN)
        in_doubt = lower <= upper[:, :k].amax(1, keepdim=True)
        settled = lengths < self._longest_query
        if candidates < len(self._rows):  # if the last candidate is in doubt, so may be rows that were left out
            settled &= ~in_doubt[:, -1:]
        in_doubt &= settled
        finite = queries.isfinite().all(1, keepdim=True)
        unsettled.copy_(finite & ~settled)
        found = torch.full_like(lower, math.inf, dtype=torch.float32).masked_fill_(~finite, math.nan)
        if kth_only:  # a row that is surely nearer than the k-th only needs counting
            nearer = (upper < lower[:, k - 1 : k]) & settled
            found.masked_fill_(nearer, -math.inf)
            in_doubt &= ~nearer
        query_numbers, places = in_doubt.nonzero().T
        found[query_numbers, places] = self._measure(queries, query_numbers, nearest[query_numbers, places])
        if kth_only:
            distances.copy_(found.sort().values[:, k - 1 : k])
        else:
            nearest, by_index = nearest.sort()
            found, order = found.gather(1, by_index).sort(stable=True)
            distances.copy_(found[:, :k])
            indices.copy_(nearest.gather(1, order[:, :k])).masked_fill_(~finite, -1)

    def _lowest_bounds(self, centred: Tensor, lengths: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Returns each query's `count` lowest lower bounds on a score, ascending, and the rows that have them."""
        tiles = -(-len(self._rows) // max(count, TILE_PAIRS // len(centred)))
        step = -(-len(self._rows) // tiles)
        buffer = centred.new_empty(len(centred) * step)
        with full_precision():
            for first in range(0, len(self._rows), step):
                tile = slice(first, first + step)
                rows = self._rows[tile]
                bounds = buffer[: len(centred) * len(rows)].view(len(centred), -1)
                torch.addcmul(self._offsets[tile], lengths, self._lengths[tile], value=-2 * self._gamma, out=bounds)
                bounds.addmm_(centred, rows.T, alpha=-2)
                values, places = bounds.topk(min(count, len(rows)), largest=False, sorted=tiles == 1)
                if first == 0:
                    lower, nearest = values, places
                else:
                    merged = torch.cat([lower, values], 1)
                    lower, kept = merged.topk(min(count, merged.shape[1]), largest=False)
                    nearest = torch.cat([nearest, places + first], 1).gather(1, kept)
        return lower, nearest

    def _measure(self, queries: Tensor, query_numbers: Tensor, row_numbers: Tensor) -> Tensor:
        """Returns the squared distance of each pair of query and row, by direct differences as in the twin."""
        sums, step = queries.new_empty(len(row_numbers)), min(self._step, len(row_numbers))
        # The buffers are reused, since on a CPU fresh ones of this size can cost more than the arithmetic.
        buffers = self._rows.new_empty(step, queries.shape[1]), *queries.new_empty(2, step, queries.shape[1])
        for q, r, part in zip(*(x.split(self._step) for x in (query_numbers, row_numbers, sums)), strict=True):
            rows, wide_rows, differences = buffers if len(part) == step else (x[: len(part)] for x in buffers)
            wide_rows.copy_(torch.index_select(self._rows, 0, r, out=rows))
            torch.index_select(queries, 0, q, out=differences)
            torch.sum(differences.sub_(wide_rows).square_(), 1, out=part)
        return sums.float()

    @cached_property
    def _twin(self) -> Callable[..., Any]:
        """The float64 search, for queries with more rows in doubt than candidates, or with squares that overflow."""
        return twin.pack(self._rows)


pack = FallbackKnn
