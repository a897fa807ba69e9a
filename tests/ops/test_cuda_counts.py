"""The work that the CUDA kernels do, as the emulator counts it: launches, bytes read and overflowed queries."""

import threading
from typing import NamedTuple

import pytest
import torch
from emulated_gpu import emulated_gpu
from oracles import assert_relative, draw, gaussian, linear_predictor, predictor, squared_distances, surprise_on
from torch.nn.functional import normalize

from trajkern import ops

pytestmark = pytest.mark.only("emulated")

ROWS, WIDTH, K, COPIES = 4096, 64, 10, 1100
# The segments end after 256, 1,024 and 4,096 rows. Each takes four launches, and the search four more.
LAUNCHES = 3 * 4 + 4


def id_rows(count, seed):
    """Unit rows that vary mostly along four directions."""
    return normalize(draw(count, WIDTH, seed=seed) * torch.where(torch.arange(WIDTH) < 4, 1, 0.02))


def far_queries(count):
    """They avoid those directions, so their distances spread no more than the int8 bound, as in a wide real bank."""
    return normalize(draw(count, WIDTH, seed=2) * (torch.arange(WIDTH) >= 4))


class Work(NamedTuple):
    launches: int
    overflowed: int
    passes_over_codes: float
    rows_measured: float
    most_rows_by_one_block: float


@pytest.fixture(scope="module")
def banks():
    return {}


@pytest.fixture
def search(device, banks, monkeypatch):
    """Checks a search's answers, and returns its work. Lists have the least room that a real search gives them."""
    from trajkern.ops.knn import cuda as knn_cuda

    def run(queries, copies=0):
        if copies not in banks:
            rows = id_rows(ROWS, 0)
            rows[torch.arange(copies) * 3] = id_rows(1, 3)
            banks[copies] = ops.KnnBank(rows)
        bank = banks[copies]
        kernel = bank._kernel(device)
        capacity = knn_cuda.SEGMENT_GROWTH * knn_cuda.FIRST_SEGMENT
        monkeypatch.setattr(knn_cuda, "CANDIDATE_BUDGET", capacity * len(queries))
        assert kernel.plan(len(queries), K) == (len(queries), capacity)
        kernel.overflowed = torch.zeros(1, dtype=torch.int32)
        (packed,) = [tensor for tensor in kernel._held.tensors if tensor.dtype is torch.int8]
        rows, codes = emulated_gpu().count_reads(bank.rows, packed)
        assert_relative(bank.kth_distance(queries, K), squared_distances(bank.rows, queries).kthvalue(K).values, 2e-5)
        return Work(
            *(emulated_gpu().launches, int(kernel.overflowed), codes.bytes / packed.nbytes),
            *(rows.bytes / (4 * WIDTH), rows.most_by_one_block / (4 * WIDTH)),
        )

    return run


@pytest.mark.parametrize("count", [1, 4, 20, 40])
def test_id_queries_read_the_codes_once_and_few_rows(search, count):
    work = search(id_rows(count, 1))
    assert (work.launches, work.overflowed, work.passes_over_codes) == (LAUNCHES, 0, 1)
    assert K <= work.rows_measured / count <= 5 * K


@pytest.mark.parametrize("queries", [id_rows(1, 1), id_rows(32, 1), far_queries(5)], ids=["one", "many", "far"])
def test_few_queries_search_a_bank_of_two_segments_in_three_launches(device, queries):
    bank = ops.KnnBank(id_rows(1000, 0)).pack()
    emulated_gpu().count_reads()
    distances, indices = bank.topk(queries, K)
    assert emulated_gpu().launches == 3
    exact = squared_distances(bank.rows, queries)
    assert_relative(distances, exact.topk(K, largest=False).values, 2e-5)
    assert_relative(distances, exact.gather(1, indices), 2e-5)


def test_far_queries_do_not_overflow(search):
    work = search(far_queries(20))
    assert (work.launches, work.overflowed, work.passes_over_codes) == (LAUNCHES, 0, 1)
    assert work.rows_measured / 20 <= ROWS / 10


@pytest.mark.parametrize("zeros", [1, 4])
def test_zero_queries_share_one_scan_by_the_whole_grid(search, zeros):
    queries = id_rows(8, 1)
    queries[:zeros] = 0
    work = search(queries)
    assert (work.launches, work.overflowed) == (LAUNCHES, zeros)
    assert ROWS <= work.rows_measured <= 1.1 * ROWS
    assert work.most_rows_by_one_block <= 0.4 * ROWS  # of three


def test_equal_queries_cost_no_more_than_one_each(search):
    once, repeated = search(far_queries(1)), search(far_queries(1).repeat(6, 1))
    assert repeated.overflowed == 0
    assert repeated.rows_measured == 6 * once.rows_measured


def test_only_a_query_among_more_equal_rows_than_fit_overflows(search):
    work = search(torch.cat([id_rows(1, 3), -id_rows(1, 3)]), copies=COPIES)
    assert (work.launches, work.overflowed) == (LAUNCHES, 1)
    assert work.rows_measured <= 1.1 * ROWS


@pytest.mark.parametrize("batch", [1, 32])
def test_a_small_batch_of_mahalanobis_reads_each_matrix_once_in_one_launch(device, batch):
    op = ops.Mahalanobis(*gaussian(draw(1500, 512), 128))
    held = op._kernel(device)._held.tensors
    (weights,) = [tensor for tensor in held if tensor.shape == (128, 512) and tensor.dtype is torch.float32][1:2]
    (factor,) = [tensor for tensor in held if tensor.shape == (512, 512)]
    weights_read, factor_read = emulated_gpu().count_reads(weights, factor)
    op.nearest(draw(batch, 512, seed=1))
    assert emulated_gpu().launches == 1
    assert weights_read.bytes == weights.nbytes
    assert factor_read.bytes == 0.75 * factor.nbytes  # the last quarter is below the diagonal


def test_surprise_takes_one_launch(device):
    op = surprise_on(device, predictor(3, 4, 40, 20))
    emulated_gpu().count_reads()
    op(draw(32, 4, 40), torch.zeros(32, dtype=torch.int64))
    assert emulated_gpu().launches == 1


def test_linear_surprise_reads_each_matrix_once_in_one_launch(device):
    op = ops.LinearSurprise(**linear_predictor(3, [32, 80, 16, 48]))
    (weights,) = [
        tensor for tensor in op._kernel(device)._held.tensors if tensor.shape == (32 * 80 + 80 * 16 + 16 * 48,)
    ]
    (read,) = emulated_gpu().count_reads(weights)
    op(draw(16, 176), torch.zeros(16, dtype=torch.int64))
    assert (emulated_gpu().launches, read.bytes) == (1, weights.nbytes)


def test_work_on_gpu_1_makes_no_context_on_gpu_0(device, monkeypatch):
    from trajkern.ops import cuda

    def work():
        ops.KnnBank(draw(9, 4)).topk(draw(1, 4), 2)
        ops.Mahalanobis(draw(3, 4), torch.eye(4)).nearest(draw(1, 4))
        surprise_on(device, predictor(1, 2, 4, 4))(draw(1, 2, 4), torch.zeros(1, dtype=torch.int64))
        ops.LinearSurprise(**linear_predictor(1, [2, 2]))(draw(1, 4), [0])

    monkeypatch.setattr(cuda, "device_index", lambda tensor: 1)
    selections = emulated_gpu().selections
    selections[:] = 0, 0
    thread = threading.Thread(target=work)  # a new thread's device is 0
    thread.start()
    thread.join()
    assert selections[0] == 0
    assert selections[1] >= 8
