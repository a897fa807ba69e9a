"""The temporary store gives back what was put in, and its file grows only with what is kept."""

import pytest
import torch

from trajkern import Activations
from trajkern.io.store import ActivationStore, TensorStore


@pytest.mark.parametrize("bytes_in_memory", [0, 30, 1000])
def test_tensors_come_back_in_any_order(bytes_in_memory):
    tensors = [torch.rand(3, 2).T, torch.arange(5), torch.empty(0, 4), torch.tensor(1.5, dtype=torch.float64)]
    store = TensorStore(bytes_in_memory)
    slots = [store.put(tensor) for tensor in tensors]
    torch.testing.assert_close([store.get(slot) for slot in reversed(slots)], tensors[::-1], rtol=0, atol=0)


def test_a_removed_slot_is_used_again_by_a_tensor_that_fits():
    store = TensorStore()
    removed, kept = store.put(torch.zeros(10)), store.put(torch.ones(3))
    store.remove(removed)
    large = store.put(torch.full((11,), 2.0))
    for size in (4, 10, 7):
        slot = store.put(torch.full((size,), 3.0))
        assert store.get(slot).tolist() == size * [3]
        store.remove(slot)
    assert len(store.mapped(torch.float32)) == 10 + 3 + 11
    assert (store.get(kept).tolist(), store.get(large).tolist()) == (3 * [1], 11 * [2])


def test_a_mapped_file_outlives_its_store_and_has_no_name(tmp_path):
    store = TensorStore(directory=tmp_path)
    for chunk in torch.arange(6.0).split(4):
        store.put(chunk)
    mapped = store.mapped(torch.float32)
    store.close()
    assert mapped.tolist() == list(range(6))
    assert not list(tmp_path.iterdir())


def test_ids_and_readings_are_stored_and_a_reused_buffer_is_copied():
    acts = Activations(labels=[0, 1], readings={"sums": [torch.ones(2, 3)]}, ids=[7, -1])
    store = ActivationStore([acts])
    acts.readings["sums"][0].zero_()
    (again,) = store
    assert (store.rows, again.ids.tolist(), again.labels.tolist()) == (2, [7, -1], [0, 1])
    assert torch.equal(again.readings["sums"][0], torch.ones(2, 3))
