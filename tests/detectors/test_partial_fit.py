"""`Detector.partial_fit`: the statistics of one fit, fair held-out rows, and a bank that grows in segments."""

import pickle
from itertools import pairwise

import numpy as np
import pytest
import torch
from synthetic_paths import assert_close, classified, create, head, sample

from trajkern import Activations, create_detector
from trajkern.detectors import Detector, accumulated, fit_together, stored
from trajkern.errors import MissingInputError, NotUpdatableError, UnsuitableDataWarning
from trajkern.ops import KnnBank
from trajkern.ops.knn import segments
from trajkern.splitting.held_rows import HeldRows

pytestmark = pytest.mark.filterwarnings("ignore::trajkern.errors.SmallDataWarning")

WIDTHS = (12, 12, 40)
TRAIN, VAL, TEST = (classified(count, seed, widths=WIDTHS) for seed, count in enumerate([600, 120, 40]))
HEAD = head(40)


def halves(acts):
    return acts[acts.labels < 2], acts[acts.labels >= 2]


@pytest.mark.parametrize("name", ["default", "knn", "mds", "mdspp", "rmds", "rmdspp", "ebo", "nci", "knn+msp"])
def test_new_classes_give_the_scores_of_one_fit(name):
    (old, new), (old_val, new_val) = halves(TRAIN), halves(VAL)
    detector = create_detector(name).fit(old, old_val, HEAD).partial_fit(new, new_val, HEAD)
    assert_close(detector.score(TEST), create_detector(name).fit(TRAIN, VAL, HEAD).score(TEST))


@pytest.mark.parametrize("seed", range(3))
def test_any_division_of_rows_with_any_labels_gives_one_fit(seed):
    random = np.random.default_rng(seed)
    names = np.array([["oak", "elm", "ash", "yew"], [0.5, -1.0, 3.0, 2.0], [b"a", b"b", b"\xff", b"d"]][seed])
    rows = TRAIN.replace(labels=names[TRAIN.labels.numpy()])
    cuts = [0, 100, 101, *sorted(random.choice(np.arange(102, 600), 4, replace=False)), 600]
    detector = create_detector("rmdspp")
    for start, end in pairwise(cuts):
        detector = pickle.loads(pickle.dumps(detector.partial_fit(rows[start:end])))
    assert_close(detector.score(TEST), create_detector("rmdspp").fit(rows).score(TEST), 1e-5)


def test_a_detector_that_shared_its_components_keeps_its_scores():
    detectors = [create_detector(name) for name in ("default", "knn", "mdspp", "default")]
    fit_together(detectors, halves(TRAIN)[0], halves(VAL)[0])
    before = [detector.score(TEST) for detector in detectors]
    detectors[0].partial_fit(halves(TRAIN)[1], halves(VAL)[1])
    assert not torch.equal(detectors[0].score(TEST), before[0])
    for detector, scores in zip(detectors[1:], before[1:], strict=True):
        assert torch.equal(detector.score(TEST), scores)
    assert torch.equal(detectors[3].partial_fit(halves(TRAIN)[1], halves(VAL)[1]).score(TEST), detectors[0].score(TEST))


@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [
        (TRAIN.replace(features=TRAIN.features * torch.nan), ValueError, "NaN"),
        (TRAIN.replace(features=TRAIN.features[:, 1:]), ValueError, "widths"),
        (TRAIN.replace(logits=None), MissingInputError, "no logits"),
        (TRAIN.replace(labels=None), ValueError, "had labels of type int, but these have no labels"),
        (TRAIN.replace(labels=TRAIN.labels.numpy().astype(str)), ValueError, "type str"),
        (TRAIN[:0], ValueError, "empty"),
        (KeyboardInterrupt, KeyboardInterrupt, None),
    ],
)
def test_a_failed_call_changes_nothing(bad, error, message):
    def interrupted():
        yield from 4 * [TRAIN]
        raise KeyboardInterrupt

    detector, untouched = (create_detector("default").fit(TRAIN[:300], VAL[:60]) for _ in range(2))
    with pytest.raises(error, match=message):
        detector.partial_fit(interrupted() if bad is KeyboardInterrupt else bad, VAL[60:])
    assert torch.equal(detector.score(TEST), untouched.score(TEST))
    assert torch.equal(*(each.partial_fit(TRAIN[300:]).score(TEST) for each in (detector, untouched)))


@pytest.mark.parametrize("name", ["trajectory", "gated-shortfall", "vim", "odin", "tempscale", "knn+trajectory"])
def test_a_detector_that_cannot_says_so_before_it_reads(name):
    with pytest.raises(NotUpdatableError, match=r"cannot go on learning, because .*call fit once"):
        create(name).partial_fit(1 / 0 for _ in range(1))


class DistanceToMean(Detector):
    needs = ("features",)

    total: torch.Tensor = accumulated(lambda _, fitting: torch.zeros(fitting.layout["features"], device=fitting.device))
    largest_class: int = accumulated(lambda *_: 0)
    mean: torch.Tensor = stored()

    def update(self, batch):
        self.total += batch.features.sum(0)
        self.largest_class += int((batch.acts.labels == 3).sum())

    def finish(self, fitting):
        self.mean = self.total / fitting.rows + self.largest_class

    def evaluate(self, batch):
        return -(batch.features - self.mean).norm(dim=1)


def test_a_users_detector_learns_on_only_if_it_declares_all_that_it_accumulates():
    class WithPrivateState(DistanceToMean):
        def update(self, batch):
            super().update(batch)
            self._last = batch.features[-1]

    detector = DistanceToMean().fit(TRAIN[:100]).partial_fit(TRAIN[100:])
    assert_close(detector.score(TEST), DistanceToMean().fit(TRAIN).score(TEST))
    with pytest.raises(NotUpdatableError):
        WithPrivateState().fit(TRAIN).partial_fit(TRAIN)


def test_duplicates_of_held_out_rows_are_never_learned():
    detector = create_detector("default").fit(TRAIN, VAL)
    with pytest.warns(UnsuitableDataWarning, match="120 of 160 new samples were not learned"):
        detector.partial_fit([VAL.replace(features=VAL.features * 1.00001), TEST])
    held = detector._fit_state.val.rows
    assert detector.bank.op.kth_distance(torch.nn.functional.normalize(held.features), 1).min() > 0.01
    assert held.states is None


def test_duplicates_of_learned_rows_are_never_held_out():
    detector = create_detector("default").fit(TRAIN, VAL).partial_fit(TRAIN[:300])
    assert len(detector.bank.op) == 900


@pytest.mark.parametrize("width", [1, 2, 3])
def test_narrow_rows_are_not_taken_for_duplicates(width):
    rows = Activations(torch.randn(3400, width, generator=torch.Generator().manual_seed(width)))
    detector = create_detector("default").fit(rows[:1500], rows[3000:3200]).partial_fit(rows[1500:3000], rows[3200:])
    assert len(detector.bank.op) == 3000


@pytest.mark.parametrize("seed", range(5))
def test_held_rows_stay_bounded_and_in_proportion(seed):
    random = np.random.default_rng(seed)
    totals, shares = random.integers(2000, 20_000, 6).tolist(), random.uniform(0.02, 0.5, 6)
    parts = [
        HeldRows.of([Activations(labels=torch.full((round(total * share),), part))], total)
        for part, (total, share) in enumerate(zip(totals, shares, strict=True))
    ]
    held = parts[0]
    for part in parts[1:]:
        held = held.joined(part, 1000, 0, random)
    assert 800 <= len(held.rows) <= 1000
    expected = len(held.rows) * torch.tensor(totals) / sum(totals)
    assert (held.rows.labels.bincount() - expected).abs().max() < 4


@pytest.mark.parametrize("seed", range(3))
def test_a_grown_bank_answers_as_one_bank(seed, monkeypatch):
    monkeypatch.setattr(segments, "_SHORTEST", 4)
    generator = torch.Generator().manual_seed(seed)
    rows = torch.randint(4, (700, 5), generator=generator).float()  # with many ties
    bank = first = KnnBank(rows[:640])
    for start in range(640, 700, 3):
        bank = segments.extended(bank, rows[start : start + 3])
        assert len(segments.segments_of(bank)) <= 3
    assert bank.segments[0] is first
    queries = torch.cat([rows[::17] + 0.25, torch.full((1, 5), torch.nan)])
    restored, whole = segments.SegmentedBank.from_state_dict(bank.state_dict()), KnnBank(rows)
    for k in (1, 7, 700):
        torch.testing.assert_close(restored.topk(queries, k), whole.topk(queries, k), rtol=0, atol=0, equal_nan=True)
        torch.testing.assert_close(bank.kth_distance(queries, k), whole.kth_distance(queries, k), equal_nan=True)
    assert torch.equal(segments.rows_at(bank, torch.tensor([699, 0, 650])), rows[[699, 0, 650]])


def test_a_small_update_leaves_a_large_bank_as_it_is():
    rows = sample(1300, 0)
    detector = create_detector("knn").fit(rows[:1250])
    packed = detector.bank.op
    assert detector.partial_fit(rows[1250:]).bank.op.segments[0] is packed
    assert torch.equal(detector.score(rows[::9]), create_detector("knn").fit(rows).score(rows[::9]))
