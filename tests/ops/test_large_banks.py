"""Banks built from a stream, saved, and left in their files. The size from which that happens is lowered to 1 MiB."""

import math
from pathlib import Path

import pytest
import torch
from editing import rewrite
from oracles import DATA, draw

import trajkern
from trajkern.errors import FileFormatError
from trajkern.io import storage
from trajkern.ops import KnnBank, backend
from trajkern.ops.knn import cpu

ROWS = DATA["clustered"](4500, 130)
QUERIES = torch.cat([1.01 * ROWS[:5], draw(3, 130)])


@pytest.fixture(autouse=True)
def small_limit(monkeypatch):
    monkeypatch.setattr(storage, "MAPPED_BYTES", 1 << 20)
    monkeypatch.delenv(backend.VARIABLE, raising=False)


def assert_answers_like(bank, rows):
    torch.testing.assert_close(bank.topk(QUERIES, 7), KnnBank(rows).topk(QUERIES, 7), rtol=0, atol=0)


def mapped_file(tensor):
    if not (maps := Path("/proc/self/maps")).exists():
        pytest.skip("needs /proc")
    for line in maps.read_text().splitlines():
        span, *_, name = line.split(maxsplit=5)
        start, end = (int(address, 16) for address in span.split("-"))
        if start <= tensor.data_ptr() < end:
            return name


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("count", [100, 4500])
def test_a_stream_gives_the_same_bank(count, dtype):
    rows = ROWS[:count].to(dtype)

    def through_one_buffer():
        buffer = torch.empty(77, 130, dtype=dtype)
        yield buffer[:0]
        for chunk in rows.split(77):
            yield buffer[: len(chunk)].copy_(chunk).numpy()
        yield buffer[:0]

    assert_answers_like(KnnBank.from_chunks(through_one_buffer()), rows)


def test_large_rows_stay_in_a_file_that_has_no_name(tmp_path):
    assert mapped_file(KnnBank.from_chunks(ROWS.split(500), directory=tmp_path).rows).startswith(str(tmp_path))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("chunks", "message"),
    [
        ([], "empty"),
        ([ROWS[:0]], "empty"),
        ([ROWS[:3], ROWS[:3, :9]], r"shape \(N, 130\), not \(3, 9\)"),
        ([ROWS[:3], torch.full((1, 130), math.nan)], "infinity in row 3"),
    ],
)
def test_bad_chunks(chunks, message):
    with pytest.raises(ValueError, match=message):
        KnnBank.from_chunks(chunks)


def test_a_small_bank_does_not_depend_on_its_file(tmp_path):
    KnnBank(ROWS[:100]).save(path := tmp_path / "bank")
    bank = KnnBank.load(path)
    path.write_bytes(b"")
    assert_answers_like(bank, ROWS[:100])


@pytest.mark.parametrize("target", backend.cpu_targets())
def test_a_large_bank_opens_without_packing_on_any_instruction_set(tmp_path, monkeypatch, target):
    KnnBank(ROWS).save(path := tmp_path / "bank")
    monkeypatch.setenv(backend.VARIABLE, target)
    with monkeypatch.context() as patch:
        patch.delattr(cpu, "build_index")
        bank = KnnBank.load(path)
    assert mapped_file(bank.rows) == str(path)
    bank.save(path)
    assert_answers_like(bank, ROWS)
    assert_answers_like(KnnBank.load(path), ROWS)


@pytest.mark.parametrize("damage", [lambda order: order + 1, lambda order: order[1:], lambda order: order.float()])
def test_a_damaged_index_is_refused(tmp_path, damage):
    KnnBank(ROWS).save(path := tmp_path / "bank")
    rewrite(path, lambda _, tensors: tensors.update({"index.order": damage(tensors["index.order"])}), reseal=True)
    with pytest.raises(FileFormatError, match="is damaged"):
        KnnBank.load(path)


def test_a_scorer_keeps_its_large_bank_in_its_file(tmp_path):
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(130, 130), torch.nn.ReLU(), torch.nn.Linear(130, 2))
    scorer = trajkern.Scorer(model, "knn", fit_head=False).fit(ROWS.split(500))
    scorer.save(path := tmp_path / "scorer")
    loaded = trajkern.Scorer.load(path, model)
    assert mapped_file(loaded.detector.bank.op.rows) == str(path)
    assert torch.equal(loaded(QUERIES).score, scorer(QUERIES).score)
    with pytest.raises(FileFormatError, match="not a saved trajkern bank"):
        KnnBank.load(path)
