"""The next batch is decoded while the caller works on this one, and nothing else changes."""

import threading

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from trajkern.data import ImageBatches, UnreadableImageError


def test_exactly_one_batch_is_read_ahead():
    read, arrived = [], threading.Semaphore(0)

    def note(row):
        read.append(row)
        arrived.release()
        return row

    threads = threading.active_count()
    batches = iter(ImageBatches(range(10), torch.tensor, batch_size=2, read=note, prefetch=True))
    assert next(batches).paths == [0, 1]
    assert all(arrived.acquire(timeout=60) for _ in range(4))
    batches.close()
    assert sorted(read) == [0, 1, 2, 3]
    assert threading.active_count() <= threads


@settings(derandomize=True, deadline=None, database=None, max_examples=25)
@given(st.lists(st.booleans(), max_size=12), st.integers(1, 5), st.booleans())
def test_rows_labels_and_errors_keep_their_order(readable, size, prefetch):
    def read(row):
        if not readable[row]:
            raise UnreadableImageError(row)
        return row

    rows, errors = range(len(readable)), []
    batches = list(ImageBatches(rows, torch.tensor, rows, size, errors.append, read=read, prefetch=prefetch))
    assert all(batch.inputs.tolist() == batch.labels == batch.paths for batch in batches)
    assert [row for batch in batches for row in batch.paths] == [row for row in rows if readable[row]]
    assert [error.args[0] for error in errors] == [row for row in rows if not readable[row]]


def test_an_error_waits_for_its_own_batch():
    batches = iter(ImageBatches([1, 0], torch.tensor, batch_size=1, read=lambda row: 1 / row, prefetch=True))
    assert next(batches).paths == [1]
    with pytest.raises(ZeroDivisionError):
        next(batches)
