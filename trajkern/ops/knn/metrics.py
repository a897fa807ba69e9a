"""Searches by cosine and by inner product, through searches by Euclidean distance on transformed rows."""

import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.nn.functional import linear, pad

from trajkern.core.errors import hint
from trajkern.ops.knn import twin
from trajkern.ops.knn.merging import Found, Search, answer, best_of, finish_packing, renumbered
from trajkern.ops.knn.radius import clipped
from trajkern.ops.precision import in_chunks, wide
from trajkern.ops.rows import collected
from trajkern.ops.streams import reading

METRICS = ("l2", "cosine", "ip")
"""A saved bank names its metric by its place here."""
_OTHER_NAMES = {"euclidean": "l2", "sqeuclidean": "l2", "cos": "cosine", "dot": "ip", "inner_product": "ip"}

PackRows = Callable[[Tensor], Search]

# The lengths in a group differ by at most this factor, or float32 could not tell its short rows' products apart.
_LENGTH_RATIO = 16
# Twice the kernels' relative error in a distance, and twice what rounding unit vectors to float32 can add.
_RELATIVE_ERROR, _ABSOLUTE_ERROR = 4e-5, 1e-6
_MORE_CANDIDATES = 8


def checked_metric(metric: str) -> str:
    if metric not in METRICS:
        close = hint(_OTHER_NAMES.get(str(metric).lower(), metric), METRICS, "")
        choices = ", ".join(map(repr, METRICS))
        raise ValueError(f"metric must be one of {choices}, not {metric!r}" + (close and f"; {close}"))
    return metric


def pack(metric: str, rows: Tensor, pack_rows: PackRows) -> Search:
    """Returns the search by `metric`, given the function that packs rows for a Euclidean one."""
    if metric == "l2":
        return pack_rows(rows)
    return (CosineSearch if metric == "cosine" else ProductSearch)(rows, pack_rows)


def pack_for_export(metric: str, rows: Tensor) -> Search:
    if metric == "l2":
        return twin.pack_for_export(rows)
    weights = _polar(rows)[0].to(rows.dtype) if metric == "cosine" else rows

    def search(queries: Tensor, k: int, kth_only: bool, at_most: float = math.inf) -> tuple[Tensor, Tensor | None]:
        products, indices = linear(queries, weights).topk(k)
        if metric == "ip":
            return answer(-products, indices, kth_only)
        lengths = vector_norm(queries, dim=1, keepdim=True).clamp_min(torch.finfo(queries.dtype).tiny)
        return answer(*clipped((1 - products / lengths).relu(), indices, at_most), kth_only)

    return search


def _rows_at_once(rows: Tensor) -> int:
    """A CPU wants its temporaries in the cache, and a GPU wants few launches."""
    return max(1, (1 << 17 if rows.is_cpu else 1 << 23) // rows.shape[1])


def _polar(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the rows at unit length and their (N, 1) lengths, in float64. A zero row becomes NaN, of length 0."""
    largest = wide(rows.abs().amax(1, keepdim=True))
    scaled = rows / largest  # so that no square overflows or underflows
    lengths = vector_norm(scaled, dim=1, keepdim=True)
    return scaled.div_(lengths), (lengths * largest).masked_fill_(largest == 0, 0)


class _SearchByDirection:
    """The part that both metrics share: a zero row or query has no direction, and has the same cost with anything."""

    zero_cost: float

    def __init__(self, rows: Tensor, pack_rows: PackRows) -> None:
        step = _rows_at_once(rows)
        lengths = torch.cat([_polar(chunk)[1] for chunk in rows.split(step)])[:, 0]
        self._rows, self._zeros = rows, (lengths == 0).nonzero()[:, 0]
        self._groups: list[tuple[Tensor, float, Search]] = []
        for places in self._grouped(lengths):
            longest = float(lengths[places].max())
            chunks = (self._transformed(rows[part], longest) for part in places.split(step))
            self._groups.append((places, longest, pack_rows(collected(chunks))))
        self._hold = reading(lambda queries: None, rows, self._zeros, *(places for places, _, _ in self._groups))

    def pack(self) -> None:
        for _, _, search in self._groups:
            finish_packing(search)

    def __call__(
        self, queries: Tensor, k: int, kth_only: bool, at_most: float = math.inf
    ) -> tuple[Tensor, Tensor | None]:
        self._hold(queries)
        units, lengths = _polar(queries)
        zeros = self._zeros[:k].expand(len(queries), -1)
        costs, places = self._search(queries, units, lengths, k, at_most, (self._zero_costs(zeros), zeros))
        is_zero, is_bad = lengths == 0, ~queries.isfinite().all(1, keepdim=True)
        costs = costs.masked_fill(is_zero, self.zero_cost).masked_fill_(is_bad, math.nan)
        places = torch.arange(k, device=places.device).where(is_zero, places).masked_fill_(is_bad, -1)
        return answer(*clipped(costs, places, at_most), kth_only)

    def _zero_costs(self, places: Tensor) -> Tensor:
        return torch.full_like(places, self.zero_cost, dtype=torch.float32)

    def _grouped(self, lengths: Tensor) -> Iterable[Tensor]:
        """Returns the places of the rows that are not zero, in the groups that are searched apart."""
        raise NotImplementedError

    def _transformed(self, rows: Tensor, longest: float) -> Tensor:
        raise NotImplementedError

    def _search(self, queries: Tensor, units: Tensor, lengths: Tensor, k: int, at_most: float, zeros: Found) -> Found:
        """Returns the k best of the groups' rows and of `zeros`, for each query that has a direction."""
        raise NotImplementedError


class CosineSearch(_SearchByDirection):
    """The cost 1 − cos is half the squared distance between unit vectors. In float64, they keep small angles exact."""

    zero_cost = 1.0

    def _grouped(self, lengths: Tensor) -> Iterable[Tensor]:
        places = lengths.nonzero()[:, 0]
        return [places] if len(places) else []

    def _transformed(self, rows: Tensor, longest: float) -> Tensor:
        return _polar(rows)[0]

    def _search(self, queries: Tensor, units: Tensor, lengths: Tensor, k: int, at_most: float, zeros: Found) -> Found:
        if not self._groups:
            return zeros
        ((places, _, search),) = self._groups
        squares, nearest = search(units, min(k, len(places)), False, 2 * at_most if at_most < 2 else math.inf)
        found = squares / 2, renumbered(nearest, places)
        return best_of([found, zeros], k) if len(self._zeros) else found


class ProductSearch(_SearchByDirection):
    """The cost is minus the inner product, in float64.

    With M the greatest length in a group, a row r is searched as the unit vector (r / M, √(1 − |r / M|²)), and a query
    q as (q / |q|, 0). Their squared distance is 2 − 2 q·r / (|q| M). That only names candidates, whose products are
    then computed directly. A query gets more of them until no other row can be as good, so this waits for the device.
    """

    zero_cost = 0.0

    def _grouped(self, lengths: Tensor) -> Iterable[Tensor]:
        levels = ((lengths.max().log() - lengths.log()) / math.log(_LENGTH_RATIO)).floor()
        return [(levels == level).nonzero()[:, 0] for level in levels[lengths > 0].unique().tolist()]

    def _transformed(self, rows: Tensor, longest: float) -> Tensor:
        scaled = wide(rows) / longest
        rest = (1 - scaled.square().sum(1, keepdim=True)).relu_().sqrt_()
        return self._padded(torch.cat([scaled, rest], 1))

    def _padded(self, vectors: Tensor) -> Tensor:
        """Leaves room for the further entry, at a width that the CUDA kernels can read four at a time."""
        return pad(vectors.float(), (0, self._rows.shape[1] // 4 * 4 + 4 - vectors.shape[1]))

    def _search(self, queries: Tensor, units: Tensor, lengths: Tensor, k: int, at_most: float, zeros: Found) -> Found:
        if queries.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("a search by inner product waits for the GPU, so a CUDA graph cannot capture it")
        nothing = units.new_full((len(units), k), math.inf), zeros[1].new_full((len(units), k), -1)
        costs, places = best_of([zeros, nothing], k)
        asked, units = (~units[:, 0].isnan()).nonzero()[:, 0], self._padded(units)
        for members, longest, search in self._groups:  # from the longest rows down
            reach = lengths[:, 0] * longest
            asked = left = asked[~(costs[asked, -1] < -(1 + _ABSOLUTE_ERROR) * reach[asked])]
            count = k + k // 16 + _MORE_CANDIDATES
            while len(left):
                count, unproven = min(count, len(members)), []
                for part in in_chunks(left, count):
                    squares, nearest = search(units[part], count, False, math.inf)
                    found = self._costs(queries[part], members[nearest]), members[nearest]
                    best = best_of([(costs[part], places[part]), found], k)
                    others = (wide(squares[:, -1]) * (1 - _RELATIVE_ERROR) / 2 - 1 - _ABSOLUTE_ERROR) * reach[part]
                    proven = (best[0][:, -1] < others) | (count == len(members))
                    costs[part[proven]], places[part[proven]] = best[0][proven], best[1][proven]
                    unproven.append(part[~proven])
                left, count = torch.cat(unproven), _MORE_CANDIDATES * count
        return costs, places

    def _costs(self, queries: Tensor, places: Tensor) -> Tensor:
        """A matrix product would round by a row's position, and equal rows would no longer tie."""
        owners = torch.arange(len(queries), device=queries.device).repeat_interleave(places.shape[1])
        step = _rows_at_once(queries)
        queries = wide(queries)
        sums = [
            queries.index_select(0, some).mul_(self._rows.index_select(0, rows)).sum(1)
            for some, rows in zip(owners.split(step), places.flatten().split(step), strict=True)
        ]
        return torch.cat(sums).view(places.shape).neg_().nan_to_num_(math.inf, math.inf, -math.inf)
