"""Fitting reads a stream once in bounded memory, and its samples cover the classes."""

import gc

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from synthetic_paths import assert_close, classified, create, head, pieces, sample, with_readings
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import trajkern
from trajkern import Activations
from trajkern.core.sampling import Reservoir
from trajkern.detectors.framework import chunks
from trajkern.detectors.statistics import routes
from trajkern.io import store
from trajkern.splitting.hold_out import HoldOut

quick = settings(max_examples=40, derandomize=True, deadline=None, database=None)
class_sizes = st.lists(st.integers(1, 60), min_size=1, max_size=8)


def live_tensor_bytes():
    tensors = [value for value in gc.get_objects() if type(value) is torch.Tensor]
    storages = [tensor.untyped_storage() for tensor in tensors if tensor.layout is torch.strided]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def sorted_by_class(sizes):
    """Each row's feature is its number."""
    return Activations(torch.arange(sum(sizes))[:, None], labels=np.repeat(np.arange(len(sizes)), sizes))


def test_a_million_rows_stream_in_constant_memory_to_the_one_shot_fit():
    labels = torch.arange(1_000_000) // 250_000
    rows = 100 + labels[:, None] + torch.randn(len(labels), 6, generator=torch.Generator().manual_seed(0))
    train, held = Activations(rows, labels=labels), []

    def stream():
        for number, piece in enumerate(pieces(train, 9999)):
            if number in (10, 100):
                held.append(live_tensor_bytes())
            yield piece

    scores = create("mds").fit(stream()).score(train[:50])
    assert held[1] - held[0] < rows.nbytes / 100
    assert torch.equal(scores, create("mds").fit(train).score(train[:50]))
    centred = (by_class := rows.double().view(4, -1, 6)).sub(by_class.mean(1, keepdim=True)).flatten(0, 1)
    offsets = rows[:50, None] - by_class.mean(1)
    assert_close(scores, -(offsets @ centred.T.cov(correction=0).inverse() * offsets).sum(2).amin(1))


@pytest.mark.parametrize("name", ["mdspp+trajectory", "xmds"])
def test_states_are_never_all_in_memory(name, monkeypatch):
    monkeypatch.setattr(routes, "_MAX_TRAINING_PATHS", 500)
    monkeypatch.setattr(store, "_BYTES_IN_MEMORY", 1000)
    held = []

    def stream():
        for number in range(30):
            if number in (4, 29):
                held.append(live_tensor_bytes())
            yield sample(chunks.CHUNK_ROWS, number)

    detector = create(name).fit(stream())
    assert held[1] - held[0] < 25 * chunks.CHUNK_ROWS * 16  # room for labels; a row of states has 176 bytes
    assert trajkern.metrics.evaluate(*(detector.score(sample(99, 99, ood=ood)) for ood in (False, True))).auroc > 0.95


@pytest.fixture(scope="module")
def large_batch():
    return classified(50_000, 1, widths=(4, 40), classes=40)


@pytest.mark.filterwarnings("ignore::trajkern.errors.SmallDataWarning")
@pytest.mark.parametrize("name", trajkern.list_detectors())
def test_a_large_batch_makes_no_quadratic_temporary(name, large_batch):
    class Largest(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            self.elements = max([self.elements, *(t.numel() for t in tree_leaves(result) if torch.is_tensor(t))])
            return result

    detector = create(name)
    test = with_readings(large_batch, detector.readings)
    detector.fit(test[:320], test[320:440], head(40, 40))
    with Largest() as largest:
        assert detector.score(test).isfinite().all()
    assert largest.elements < 50_000 * 40 * 40 / 4  # well under B×C×D, let alone B×B


@quick
@given(class_sizes, st.integers(1, 50), st.integers(1, 70), st.integers(0, 99))
def test_a_hold_out_loses_no_row_and_leaves_every_class(sizes, wanted, chunk_size, seed):
    hold_out = HoldOut(lambda _: wanted, wanted, seed)
    rest = Activations.concatenate(hold_out.rest(pieces(sorted_by_class(sizes), chunk_size)))
    assert torch.cat([rest.features, hold_out.held.features])[:, 0].sort().values.tolist() == list(range(sum(sizes)))
    assert len(rest.labels.unique()) == len(sizes)
    assert len(hold_out.held) == min(wanted, sum(sizes) - len(sizes))


def test_a_hold_out_that_may_take_lone_rows_takes_their_share():
    sizes = [200] + 50 * [2] + 100 * [1]
    for seed in range(5):
        hold_out = HoldOut(lambda _: 200, 200, seed, take_lone=True)
        rest = Activations.concatenate(hold_out.rest(pieces(sorted_by_class(sizes), 64)))
        assert (len(hold_out.held), len(rest), hold_out.lone_share) == (200, 200, 0.25)
        assert 35 < (rest.labels > 50).sum() < 65
        assert set(rest.labels.tolist()) > set(range(51))


@quick
@given(class_sizes, st.integers(8, 50), st.integers(1, 70), st.integers(0, 99))
def test_a_subsample_covers_every_class(sizes, capacity, chunk_size, seed):
    reservoir = Reservoir(capacity, seed, cover=True)
    for chunk in pieces(sorted_by_class(sizes), chunk_size):
        reservoir.add(chunk)
    kept = reservoir.split()[0]
    assert len(kept) == min(capacity, sum(sizes))
    assert len(kept.labels.unique()) == len(sizes)


def test_a_hold_out_gives_each_class_its_share_and_favours_no_part_of_the_stream():
    sizes, picks = np.array([500, 100, 400]), []
    for seed in range(40):
        hold_out = HoldOut(lambda _: 100, 100, seed)
        list(hold_out.rest(pieces(sorted_by_class(sizes), 64)))
        assert np.abs(np.bincount(hold_out.held.labels) - sizes / 10).max() <= 1
        picks.append(hold_out.held.features[:, 0].long())
    assert np.abs(np.bincount(torch.cat(picks) // 100) - 400).max() < 70  # about 4 standard deviations


def test_a_store_returns_its_chunks_from_disk_any_number_of_times(monkeypatch):
    monkeypatch.setattr(store, "_BYTES_IN_MEMORY", 1000)
    acts = sample(100, 0)
    acts.labels = np.array(["a", None], dtype=object)[acts.labels % 2]
    waiting = store.ActivationStore(pieces(acts, 30))
    for _ in range(2):
        again = Activations.concatenate(waiting)
        assert torch.equal(*(torch.cat([a.features, a.logits, *a.states], 1) for a in (again, acts)))
        assert list(again.labels) == list(acts.labels)
