"""The device memory that building a bank takes, and the fallback on CUDA tensors."""

import pytest
import torch
from oracles import check_knn, draw
from torch.nn.functional import normalize

import trajkern
from trajkern.detectors.framework import chunks
from trajkern.io import storage
from trajkern.ops import KnnBank

pytestmark = pytest.mark.only("cuda")

ROWS = normalize(draw(1024, 256))
CHUNK = 32


def from_chunks(device):
    return KnnBank.from_chunks(part.to(device) for part in ROWS.split(CHUNK))


def fitted(device):
    train = (trajkern.Activations(part.to(device)) for part in ROWS.split(CHUNK))
    return trajkern.create_detector("knn").fit(train, progress=False).bank.op


def with_peak(build, device):
    """Returns what `build` does, and the most memory that it held, as a multiple of the rows' size."""
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    return build(device), (torch.cuda.max_memory_allocated(device) - before) / ROWS.nbytes


@pytest.mark.parametrize("build", [from_chunks, fitted])
def test_a_large_bank_is_never_on_the_device_twice(device, monkeypatch, build):
    monkeypatch.setattr(storage, "MAPPED_BYTES", ROWS.nbytes // 10)
    monkeypatch.setattr(chunks, "CHUNK_ROWS", CHUNK)
    KnnBank(ROWS[:2].to(device))  # so that the self-check's memory is not counted
    # Packing adds the int8 codes, and on a real GPU a buffer for the mean that is large beside so small a bank.
    _, packing_alone = with_peak(lambda device: KnnBank.from_state_dict({"rows": ROWS.to(device)}), device)
    bank, peak = with_peak(build, device)
    assert 1 < peak < packing_alone + 0.25
    assert bank.device == device
    torch.testing.assert_close(bank.rows.cpu(), ROWS)


def test_the_fallback_is_exact_on_the_device(device, monkeypatch):
    monkeypatch.setenv("TRAJKERN_BACKEND", "fallback")
    queries = torch.cat([ROWS[:2], normalize(draw(2, 256, seed=1)), torch.zeros(1, 256)])
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cuda", torch.float16):
            check_knn(ROWS, queries, [1, 50], device)
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_the_fallback_says_why_it_cannot_be_captured(device, monkeypatch):
    monkeypatch.setenv("TRAJKERN_BACKEND", "fallback")
    rows = ROWS[:100].to(device)
    bank = KnnBank(rows)
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="runs on the torch fallback"):
        bank.topk(rows, 3)
