"""The kNN search in plain torch: exactly in float64, and in a float32 form that can be exported."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from trajkern.ops.knn.centre import centre_of
from trajkern.ops.knn.radius import clipped
from trajkern.ops.precision import in_chunks, wide
from trajkern.ops.streams import reading

_FLOAT32 = torch.finfo(torch.float32)


def pack(rows: Tensor) -> Callable[..., Any]:
    width = rows.shape[1]
    tiles = in_chunks(rows, width)
    centre = torch.stack([wide(tile).sum(0) for tile in tiles]).sum(0) / len(rows)
    norms = torch.cat([(wide(tile) - centre).square().sum(1) for tile in tiles])

    def shortlist_for(queries: Tensor, k: int) -> Tensor:
        centred = queries - centre
        sizes = centred.square().sum(1, keepdim=True)
        estimate = torch.cat([centred @ (wide(tile) - centre).T for tile in tiles], 1).mul_(-2).add_(norms).add_(sizes)
        slack = (norms + sizes).mul_(2 * (width + 8) * torch.finfo(norms.dtype).eps)
        # Where the squares overflow, the estimate says nothing.
        limit = (estimate + slack).nan_to_num_(math.inf, math.inf, math.inf).kthvalue(k, keepdim=True).values
        lower = estimate.sub_(slack).nan_to_num_(-math.inf, -math.inf, -math.inf)
        # Distances that round to one float32 are ties, so each of them must be on the list.
        limit = (limit * (1 + _FLOAT32.eps) + _FLOAT32.tiny).where(limit < _FLOAT32.max, math.inf)
        length = max([k, *(lower <= limit).sum(1).tolist()])
        return lower.topk(length, largest=False, sorted=False).indices

    def nearest(queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
        # The expanded form only shortlists; the distances come from direct differences.
        shortlist = shortlist_for(queries, k).sort().values
        columns = in_chunks(shortlist.T, queries.numel())
        exact = torch.cat([(wide(rows[part]) - queries).square().sum(2).T.float() for part in columns], 1)
        distances, order = exact.nan_to_num_(math.inf, math.inf).sort(stable=True)
        return distances[:, :k], shortlist.gather(1, order[:, :k])

    def search(queries: Tensor, k: int, kth_only: bool, at_most: float = math.inf) -> tuple[Tensor, Tensor]:
        finite = queries.isfinite().all(1, keepdim=True)
        found = (nearest(part, k) for part in in_chunks(wide(queries).where(finite, 0), len(rows) // 8))
        first = k - 1 if kth_only else 0
        distances, indices = zip(*((d[:, first:].clone(), i[:, first:].clone()) for d, i in found), strict=True)
        return clipped(torch.cat(distances).where(finite, math.nan), torch.cat(indices).where(finite, -1), at_most)

    return reading(search, rows, centre, norms)


def pack_for_export(rows: Tensor) -> Callable[..., Any]:
    """Returns a search by the expanded form alone, which is less exact for nearly equal rows."""
    centre = centre_of(rows)
    centred = rows - centre
    norms = centred.square().sum(1)

    def search(queries: Tensor, k: int, kth_only: bool, at_most: float = math.inf) -> tuple[Tensor, Tensor]:
        queries = queries - centre
        distances, indices = linear(-2 * queries, centred, norms).topk(k, largest=False)
        distances, indices = clipped((distances + queries.square().sum(1, keepdim=True)).relu(), indices, at_most)
        return distances[:, -1:] if kth_only else distances, indices

    return search
