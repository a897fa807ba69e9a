"""Duplicates stay on one side of every split, and data without them is split as it always was."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from trajkern import Activations, create_detector
from trajkern.core.sampling import Reservoir
from trajkern.io.store import ActivationStore
from trajkern.pipeline.split import Splits
from trajkern.splitting.hold_out import HoldOut
from trajkern.splitting.overlap import Overlap
from trajkern.tuning.search import _halves

ORDERS = ("in runs", "shuffled", "in epochs")


def frames(groups, copies, noise=0.0, order="in runs", seed=0, width=12):
    """Noisy copies of independent rows. A row's id is its group."""
    random = np.random.default_rng(seed)
    ids = np.tile(np.arange(groups), copies) if order == "in epochs" else np.arange(groups).repeat(copies)
    ids = random.permutation(ids) if order == "shuffled" else ids
    rows = random.normal(size=(groups, width))[ids] + noise * random.normal(size=(len(ids), width))
    return Activations(rows.astype(np.float32), labels=ids % 3, ids=ids)


def chunks(rows, size):
    return (rows[start : start + size] for start in range(0, len(rows), size))


def groups_of(*parts):
    return set(Activations.concatenate(parts).ids.tolist())


@settings(max_examples=12, derandomize=True, deadline=None, database=None)
@given(st.integers(2, 5), st.sampled_from([0, 0.03]), st.sampled_from(ORDERS), st.sampled_from([150, 2000]))
def test_no_group_is_on_both_sides_and_hardly_another_row_is_left_out(copies, noise, order, capacity):
    rows, hold_out = frames(400, copies, noise, order, seed=copies), HoldOut(lambda count: count // 5, capacity, 0)
    rest = Activations.concatenate(hold_out.rest(chunks(rows, 200)))
    held = hold_out.held
    assert not groups_of(rest) & groups_of(held)
    assert 75 <= len(groups_of(held)) <= len(held) <= 1.1 * len(groups_of(held))
    assert hold_out.left_out == len(rows) - len(rest) - len(held)
    assert hold_out.left_out + len(held) <= 1.1 * copies * len(groups_of(held))  # a few are false matches


def test_held_rows_are_distributed_as_the_stream_where_values_repeat_by_chance():
    """Central values repeat most. With one row of each, the share below would be about 0.3."""
    shares = []
    for seed in range(10):
        values = np.random.default_rng(seed).normal(0, 4, (2000, 2)).round()
        hold_out = HoldOut(lambda count: count // 5, 2500, seed)
        list(hold_out.rest([Activations(values)]))
        shares.append(float((hold_out.held.features.norm(dim=1) < 5.5).float().mean()))
    assert np.mean(shares) == pytest.approx(0.61, abs=0.07)


def test_a_long_stream_is_passed_on_as_it_is_read():
    hold_out, passed = HoldOut(lambda _: 100, 100, 0), 0
    for number, chunk in enumerate(chunks(frames(1000, 4), 200), 1):
        passed += sum(map(len, hold_out.add(chunk)))
        assert passed >= 200 * number - 1500
    assert passed + sum(map(len, hold_out.finish())) == 3600


def test_rows_that_waited_come_back_in_their_own_precision():
    rows = frames(200, 3)
    rows = rows.replace(features=rows.features.bfloat16(), labels=np.array(["oak", "elm", "yew"])[rows.labels])
    hold_out = HoldOut(lambda _: 40, 40, 0)
    assert {chunk.features.dtype for chunk in hold_out.rest(chunks(rows, 200))} == {torch.bfloat16}
    assert hold_out.left_out == 80


def clusters(random, count, rows, width, spread=1e-3):
    labels = np.sort(random.integers(count, size=rows))
    return random.normal(size=(count, width))[labels] + spread * random.normal(size=(rows, width)), labels


INDEPENDENT = {
    "one dimension": lambda random: (random.normal(size=(900, 1)), None),
    "two dimensions": lambda random: (random.random((900, 2)), None),
    "heavy tails": lambda random: (random.lognormal(0, 2, (900, 3)), None),
    "a line in a cloud": lambda random: (
        random.normal(size=(900, 8)) * (random.random((900, 1)) > 0.3 * np.arange(8).clip(0, 1)),
        None,
    ),
    "tight clusters": lambda random: (clusters(random, 20, 900, 16)[0], None),
    "many tight classes": lambda random: clusters(random, 100, 900, 16),
    "a frequent blank": lambda random: (random.normal(size=(900, 8)) * (random.random((900, 1)) > 0.3), None),
}


@pytest.mark.parametrize("capacity", [400, 2500])
@pytest.mark.parametrize("name", INDEPENDENT)
def test_without_duplicates_the_split_and_its_order_are_the_reservoirs(name, capacity):
    features, labels = INDEPENDENT[name](np.random.default_rng(0))
    rows = Activations(features, labels=labels, ids=np.arange(900))
    hold_out, reservoir = HoldOut(lambda _: 180, capacity, 1), Reservoir(capacity, 1)
    rest = Activations.concatenate(hold_out.rest(chunks(rows, 350)))
    pushed_out = [part for part in map(reservoir.add, chunks(rows, 350)) if part is not None]
    held, last = reservoir.split(180)
    assert torch.equal(hold_out.held.ids, held.ids)
    assert torch.equal(rest.ids, Activations.concatenate([*pushed_out, last]).ids)
    assert not hold_out.too_few_groups

    overlap = Overlap([held], len(held))
    overlap.add(rest)
    assert overlap.share() == 0


@pytest.mark.parametrize("with_val", [False, True])
def test_the_three_parts_of_a_fit_share_no_group(with_val):
    rows, splits = frames(400, 4, 0.02, "shuffled"), Splits(0.05, True, 0)
    if with_val:
        splits.divide_val(ActivationStore([rows[rows.ids < 100]]))
        rows = rows[rows.ids >= 100]
    parts = groups_of(*splits.add(rows), *splits.finish()), groups_of(*splits.val), groups_of(*splits.calibration)
    assert sum(map(len, parts)) == len(set.union(*parts)) == 400
    assert min(map(len, parts)) >= 40


def test_the_halves_of_a_ranking_share_no_group():
    val, judged = _halves(frames(100, 4, 0.02, "shuffled"), 0)
    assert (len(groups_of(val)), len(groups_of(judged)), len(groups_of(val, judged))) == (50, 50, 100)


def test_a_detectors_own_hold_out_standardises_new_rows():
    detector = create_detector("knn+mds", k=1, weight=0).fit(frames(600, 4, 0.01, "shuffled"))
    scores = detector.score(frames(1000, 1, seed=1))
    assert (float(scores.mean()), float(scores.std())) == pytest.approx((0, 1), abs=0.35)


def test_the_scikit_learn_estimator_keeps_its_rate():
    pytest.importorskip("sklearn")
    from trajkern.integrations.sklearn import OutlierDetector

    estimator = OutlierDetector("knn", settings={"k": 2}).fit(frames(1000, 3, 0.01, "shuffled").features.numpy())
    assert 0.01 < (estimator.predict(frames(2000, 1, seed=1).features.numpy()) < 0).mean() < 0.1
