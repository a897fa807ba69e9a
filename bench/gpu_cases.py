"""The ops and inputs that the GPU benchmarks and the sweeps share."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import peers
import pytest
import torch
import workloads
from gpu_sizes import Sizes
from torch import Tensor

from trajkern import ops

# How long each measurement runs, in seconds.
BUDGET = 0.2
# A search takes milliseconds, so fewer calls than for the other ops hide the wait at the end.
_MAX_SEARCHES = 16
# Room for the peer's 1,024 × N distances and for the candidates.
_RESERVED_BYTES = 8 << 30

Calls = list[tuple[Tensor, ...]]


class Case(NamedTuple):
    work: str
    kernel: Any
    run: Callable[..., Tensor]
    calls: Calls
    eager: Callable[..., Tensor] | None = None
    """The same work in plain torch, for the ops other than kNN."""


class Cases:
    def __init__(self, sizes: Sizes) -> None:
        self._sizes = sizes

    def knn(self, k: int, count: int, kind: str) -> Case:
        """`kind` is "half far", "ID", "far" or "one all-zero", which is ID but for its first query."""
        bank, queries = self.bank, self._queries[kind]
        searches = 1 if kind == "one all-zero" else min(self._sizes.calls, _MAX_SEARCHES)
        work = (
            f"kNN, {len(bank):,} × {self._sizes.width:,}, k = {k:,}, {count:,} {'query' if count == 1 else 'queries'}"
        )
        calls: Calls = [(part,) for part in queries.split(count)[:searches]]
        return Case(
            f"{work}, {kind}",
            bank._kernel(bank.device),
            lambda part: bank.kth_distance(part, k),
            calls,
        )

    def mahalanobis(self, batch: int) -> Case:
        op, sizes = self._mahalanobis, self._sizes
        return Case(
            f"Mahalanobis, {sizes.classes:,} classes, D = {sizes.width:,}, batch {batch:,}",
            op._kernel(op.device),
            lambda x: op.nearest(x)[0],
            sizes.calls * [(self._queries["half far"][:batch],)],
            self._eager_mahalanobis,
        )

    def surprise(self, batch: int) -> Case:
        op = ops.Surprise(**self._predictor)
        return Case(
            "Surprise, L = {layers}, D = {width}, H = {hidden}, batch {0:,}".format(batch, **self._sizes.predictor),
            op._kernel(op.device),
            op,
            self._sizes.calls * [workloads.paths(self._predictor, batch)],
            peers.torch_surprise(self._predictor),
        )

    def linear_surprise(self, batch: int) -> Case:
        model = workloads.linear_predictor("cuda", self._sizes.classes, **self._sizes.linear_predictor)
        op = ops.LinearSurprise(**model)
        return Case(
            "Linear surprise, L = {layers}, D = {width}, batch {0:,}".format(batch, **self._sizes.linear_predictor),
            op._kernel(op.device),
            op,
            self._sizes.calls * [workloads.paths(model, batch)],
            peers.torch_linear_surprise(model),
        )

    @cached_property
    def bank(self) -> ops.KnnBank:
        """It is smaller on a GPU that cannot hold it."""
        room = (torch.cuda.mem_get_info()[0] - _RESERVED_BYTES) // (6 * self._sizes.width)
        if room < max(self._sizes.ks.values()):
            pytest.skip("too little free GPU memory")
        return ops.KnnBank.from_state_dict({"rows": self._features().rows(min(self._sizes.bank_rows, room))})

    def _features(self) -> workloads.Features:
        return workloads.Features(self._sizes.width, "cuda", self._sizes.classes)

    @cached_property
    def _queries(self) -> dict[str, Tensor]:
        features, count = self._features().reseeded(1), max(self._sizes.batches.values())
        inside = features.rows(count)
        with_zero = torch.cat([torch.zeros_like(inside[:1]), inside[1:]])
        return {
            "half far": features.queries(count),
            "ID": inside,
            "far": features.far(count),
            "one all-zero": with_zero,
        }

    @cached_property
    def _gaussian(self) -> tuple[Tensor, Tensor]:
        return self._features().gaussian(self._sizes.gaussian_rows)

    @cached_property
    def _mahalanobis(self) -> ops.Mahalanobis:
        return ops.Mahalanobis(*self._gaussian)

    @cached_property
    def _eager_mahalanobis(self) -> Callable[..., Tensor]:
        return peers.torch_mahalanobis(*self._gaussian)

    @cached_property
    def _predictor(self) -> dict[str, Tensor]:
        return workloads.predictor("cuda", self._sizes.classes, **self._sizes.predictor)


def run_once(case: Case) -> tuple[Tensor, str]:
    """Makes each call once. Returns the first answer, and for kNN how many of the queries needed the full scan."""
    if not hasattr(case.kernel, "overflowed"):
        return case.run(*case.calls[0]), ""
    case.kernel.overflowed = counter = torch.zeros(1, dtype=torch.int32, device="cuda")
    try:
        answers = [case.run(*arguments) for arguments in case.calls]
    finally:
        case.kernel.overflowed = None
    return answers[0], f"{int(counter):,} of {sum(map(len, answers)):,}"
