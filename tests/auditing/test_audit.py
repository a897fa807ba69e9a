"""`trajkern.audit` on data whose faults are known."""

import warnings

import numpy as np
import pytest
import torch

import trajkern
from trajkern import Activations, audit
from trajkern.auditing.evidence import Evidence
from trajkern.auditing.graph import build_graph
from trajkern.auditing.points import Points
from trajkern.errors import MissingInputError, SmallDataWarning, UnsuitableDataWarning

WIDTHS = pytest.mark.parametrize("width", [2, 8, 64])


@pytest.fixture(autouse=True)
def seeded_and_strict():
    torch.manual_seed(0)
    warnings.simplefilter("error", UserWarning)  # pytest restores the filters


def blobs(count, width=64, classes=4, spread=1.0):
    """Returns rows and their labels. The classes' centres are the same in each call, and about 10 apart."""
    labels = torch.arange(count) % classes
    centres = torch.randn(classes, width, generator=torch.Generator().manual_seed(1)) * 7 / width**0.5
    if width < 32:
        centres = 8 * torch.stack([labels[:classes] % 2, labels[:classes] // 2], 1) @ torch.eye(2, width).long()
    return centres[labels] + spread * torch.randn(count, width) * (0.6 if width >= 32 else 1), labels


def where(flags):
    return flags.nonzero()[:, 0].tolist()


def first_of(sources):
    first = {}
    return [-1 if (at := first.setdefault(source, row)) == row else at for row, source in enumerate(sources.tolist())]


@WIDTHS
def test_each_kind_of_fault_is_found_and_little_else(width):
    rows, truth = blobs(800, width)
    labels = truth.clone()
    rows[[5, 300]] = 30 * torch.randn(2, width).sign() + torch.randn(2, width) - 20 * torch.eye(2, width)
    rows[[400, 401]], labels[[400, 401]] = rows[8] + 1e-6 * torch.randn(2, width), labels[8].clone()
    labels[[20, 21, 22]] = (truth[[20, 21, 22]] + 1) % 4
    before = rows.clone()

    found = audit(Activations(rows, labels=labels))
    assert sorted(found.score.argsort()[:2].tolist()) == [5, 300]
    assert found.is_outlier[[5, 300]].all()
    assert found.is_outlier.sum() <= 2 + 8
    assert torch.equal(found.is_outlier, found.score < found.threshold)
    assert [group.tolist() for group in found.duplicate_groups] == [[8, 400, 401]]
    assert where(found.is_mislabelled) == [20, 21, 22]
    assert torch.equal(found.suggested_label, truth.where(found.is_mislabelled, labels))
    assert torch.equal(rows, before)
    assert "Duplicates of an earlier row: 2 (groups: 1)\nLikely wrong labels: 3" in str(found)


def test_the_neighbours_are_the_nearest_rows_of_other_groups():
    rows = blobs(300)[0]
    rows[100:150] = rows[:50] + 0.01 * torch.randn(50, 64)
    units = torch.nn.functional.normalize(rows.double())
    distances = torch.cdist(units, units).fill_diagonal_(9)
    distances[:, 100:150] = 9
    distances[100:150] = distances[:50].clone()
    assert torch.equal(audit(rows).neighbours, distances.topk(5, largest=False).indices)


@pytest.mark.parametrize(
    ("sizes", "noise"),
    [
        ([150] + 400 * [1], 0),
        ([150] + 400 * [1], 0.1),
        (300 * [2], 0),
        (300 * [2], 0.1),
        (100 * [7], 0.1),
        (60 * [50], 0.1),
        (20 * [50], 0.01),
        ([600] + 300 * [1], 0.01),
        ([2000] + 100 * [1], 0),
    ],
)
def test_groups_larger_than_k_and_sets_of_mostly_duplicates(sizes, noise):
    sources = torch.arange(len(sizes) + 1).repeat_interleave(torch.tensor([*sizes, 40]))
    sources = sources[torch.randperm(len(sources))]
    originals = torch.cat([blobs(len(sizes))[0], 3 * torch.randn(1, 64)])  # the last is a stray with many copies
    found = audit(originals[sources] + noise * torch.randn(len(sources), 64))
    assert found.duplicate_of.tolist() == first_of(sources)
    assert found.is_outlier[sources == len(sizes)].all()
    assert len(sources[found.is_outlier].unique()) <= 2 + len(sizes) // 50


@pytest.mark.parametrize("width", [1, 2, 3, 8])
def test_few_columns_give_few_chance_findings(width):
    rows = torch.cat([torch.randn(2000, width), 20 + 0.05 * torch.randn(1000, width)]).double() + 1e6
    rows[:300], rows[500] = rows[300:600].clone(), 1e6 - 40
    found = audit(rows)
    assert found.duplicate_of[300:500].tolist() == list(range(200))
    assert (found.duplicate_of >= 0).sum() <= 300 + 10
    assert (int(found.score.argmin()), bool(found.is_outlier[500])) == (500, True)
    assert not audit(torch.rand(2000, width)).is_outlier.sum() > 4
    assert not audit(torch.randn(2000, width)).is_outlier.sum() > 30
    assert not found.is_outlier.sum() > 60


def test_a_grid_has_no_findings():
    found = audit(torch.cartesian_prod(*3 * [torch.arange(8)]))
    assert (where(found.is_outlier), found.duplicate_groups) == ([], [])


@pytest.mark.parametrize("count", [3, 15])
@WIDTHS
def test_similar_strays_do_not_hide_each_other(count, width):
    rows = blobs(600, width)[0]
    rows[:count] = -15 + 0.5 * torch.randn(count, width) if width < 32 else blobs(count, 64, 1)[0].roll(1, 1)
    assert audit(rows).is_outlier[:count].all()


def test_a_tight_cluster_of_strays_in_a_small_set():
    rows = blobs(200)[0]
    rows[:15] = blobs(15, 64, 1, spread=0.7)[0].roll(1, 1)
    assert audit(rows).is_outlier[:15].all()


@pytest.mark.parametrize("labelled", [False, True])
def test_tight_classes_are_not_duplicates(labelled):
    rows, labels = blobs(400, spread=0.01 if labelled else 0.2)
    labels[:12] = (labels[:12] + 1) % 4
    found = audit(rows, labels if labelled else None)
    assert (found.duplicate_groups, where(found.is_mislabelled)) == ([], list(range(12 * labelled)))


def test_small_classes_are_neither_outliers_nor_outvoted():
    rows, labels = blobs(1600, classes=8)
    keep = (labels < 4) | (torch.arange(1600) < 32)  # the last four classes have four rows each
    rows, labels = rows[keep], np.array(list("abcdefgh"))[labels[keep]]
    labels[[4, 8]] = labels[int((rows[:4] - rows[4]).norm(dim=1).argmax())], "z"
    with pytest.warns(SmallDataWarning, match="the class 'z' has fewer than 3 rows"):
        found = audit(rows.numpy(), labels)
    assert (where(found.is_mislabelled), found.suggested_label[4]) == ([4], "e")
    assert not found.is_outlier[:32].any()


def test_duplicates_with_two_labels():
    rows, labels = blobs(400)
    rows[1], rows[[5, 6, 7]], labels[[5, 6]] = rows[0], rows[4].clone(), 0
    found = audit(rows, labels)
    assert where(found.is_mislabelled) == [1, 7]
    assert found.suggested_label[[1, 7]].tolist() == [0, 0]


def test_features_that_know_nothing_of_the_labels_are_named():
    with pytest.warns(UnsuitableDataWarning, match="do not tell the classes apart"):
        assert audit(blobs(400)[0], torch.randint(20, (400,))).is_mislabelled.sum() < 8


def test_the_linear_classifier_is_that_of_the_other_rows():
    rows, labels = blobs(60, 8)
    points, every = Points.of(rows, "l2"), torch.arange(60)
    evidence = Evidence(points, build_graph(points, every, labels, 32), labels, 4, every != 1)
    values = points[every].double()
    penalty = 0.1 * values[every != 1].var(0).mean() * 58 * torch.eye(8)
    for row in range(3):  # row 1 is an outlier, which no fit has
        others = (every != row) & (every != 1)
        known, targets = values[others], torch.eye(4).double()[labels[others]]
        centred = known - known.mean(0)
        slopes = torch.linalg.solve(centred.T @ centred + penalty, centred.T @ targets)
        expected = (values[row] - known.mean(0)) @ slopes + targets.mean(0)
        torch.testing.assert_close(evidence._linear(every)[row].double(), expected, atol=1e-4, rtol=0)


def test_labels_that_only_a_linear_classifier_can_check():
    rows, truth = torch.randn(1000, 64), torch.arange(1000) % 4
    rows[:, :4] = 0.6 * torch.eye(4)[truth] + 0.1 * torch.randn(1000, 4)  # too slight to decide what is near
    labels = torch.cat([(truth[:20] + 1) % 4, truth[20:]])
    found = audit(rows, labels)
    assert (found.suggested_label[:20] == truth[:20]).sum() >= 17
    assert found.is_mislabelled[20:].sum() <= 10


def test_labels_that_no_linear_classifier_can_follow():
    rows, truth = blobs(1200, 2)
    truth = (truth % 3 == 0).long()  # opposite corners share a class
    labels = torch.cat([1 - truth[:5], truth[5:]])
    assert where(audit(rows, labels).is_mislabelled) == list(range(5))


def test_a_small_cluster_on_the_wrong_side_keeps_its_label():
    rows, labels = blobs(1500, classes=2)
    rows[:60:2] = rows[1:60:2].roll(1, 0) + 0.6 * torch.randn(30, 64) + 12 * torch.eye(64)[0]
    assert audit(rows, labels).is_mislabelled.sum() <= 2


def test_very_noisy_labels_are_still_corrected():
    rows, truth = blobs(1000, classes=10)
    labels = truth.where(torch.rand(1000) > 0.3, torch.randint(10, (1000,)))
    with pytest.warns(UnsuitableDataWarning):
        assert (audit(rows, labels).suggested_label == truth).float().mean() > 0.93


def test_rows_that_cannot_be_compared():
    rows = blobs(200)[0].double()
    rows[[3, 9]], rows[4, 0], rows[5, 1], rows[6], rows[7] = 0, torch.nan, torch.inf, 1e300 * rows[6], 1e-300 * rows[7]
    with pytest.warns(UnsuitableDataWarning) as caught:
        found = audit(rows, torch.arange(200) % 4)
    assert [str(each.message)[:28] for each in caught] == [
        "row 4 of the data has a NaN ",
        "row 3 of the data is all zer",
    ]
    assert where(found.score == -torch.inf) == [3, 4, 5, 9]
    assert found.is_outlier[[3, 4, 5, 6, 7, 9]].all()
    assert (found.is_outlier.sum() < 10, where(found.duplicate_of >= 0), where(found.is_mislabelled)) == (True, [9], [])
    with pytest.warns(UnsuitableDataWarning):
        assert audit(torch.full((20, 3), torch.nan), torch.zeros(20).long()).is_outlier.all()


def test_a_column_in_other_units_is_named():
    with pytest.warns(UnsuitableDataWarning, match="column 2 varies"):
        audit(torch.randn(100, 5) * torch.tensor([1, 1, 500, 1, 1]))


@pytest.mark.parametrize("width", [1, 40])
@pytest.mark.parametrize("count", [1, 2, 3, 5, 11])
def test_tiny_sets_say_what_they_cannot_show(count, width):
    with pytest.warns(SmallDataWarning):
        found = audit(torch.randn(count, width).repeat(2, 1), 2 * count * ["a"])
    assert f"there are {count}: every score is 0" in found.cautions[0]
    assert found.duplicate_of.tolist() == count * [-1] + list(range(count))
    assert (found.score.tolist(), found.is_mislabelled.any()) == (2 * count * [0], False)


@WIDTHS
@pytest.mark.parametrize("count", [3, 2000])
def test_overlap(width, count):
    rows, other = blobs(200, width)[0], blobs(count, width)[0]
    rows[[10, 11]], rows[12] = other[1], other[2] + (0.05 if width == 64 else 1e-6) * torch.randn(width)
    found = audit(rows, other=other)
    assert {row: int(found.duplicate_in_other[row]) for row in where(found.duplicate_in_other >= 0)} == {
        10: 1,
        11: 1,
        12: 2,
    }
    assert torch.equal(found.score, audit(rows).score)


@pytest.mark.parametrize("seed", range(40))
def test_properties(seed):
    warnings.simplefilter("ignore", UserWarning)
    random = np.random.default_rng(seed)
    count, width, k = random.integers(1, 150), random.choice([1, 3, 40]), int(random.choice([1, 2, 5, 32]))
    sources = random.integers(random.integers(1, 2 * count + 1), size=count)
    values = random.normal(size=(2 * count + 1, width)) * 10.0 ** random.integers(-30, 30)
    rows = (values if seed % 3 else np.sign(values))[sources]
    rows *= 1 + (seed % 2) * 10.0 ** random.integers(-8, -1) * random.normal(size=rows.shape)
    labels = torch.from_numpy(random.integers(random.integers(1, 9), size=count))
    found = audit(rows, labels, other=rows[::-1].copy(), k=k, metric=random.choice([None, "l2", "cosine"]))

    own = torch.arange(count)
    first = found.duplicate_of.where(found.duplicate_of >= 0, own)
    assert ((found.duplicate_of < own) & (found.duplicate_of[first] == -1)).all()
    equal = torch.from_numpy((rows[:, None] == rows).all(2))
    assert (first[:, None] == first)[equal].all()
    assert found.score.isfinite().all()
    assert torch.equal(found.score, found.score[first])
    assert torch.equal(found.suggested_label, found.suggested_label[first])
    assert torch.equal(found.is_mislabelled, found.suggested_label != labels)
    assert (found.neighbours != first[:, None]).all()
    assert (found.duplicate_in_other >= 0).all()


def test_every_form_of_input_gives_the_same():
    pandas = pytest.importorskip("pandas")
    rows, labels = blobs(100, 8)
    labels[0] = 1
    frame = pandas.DataFrame(rows.numpy(), columns=list("abcdefgh"))
    expected = audit(Activations(rows, labels=labels))
    for given in [(rows.numpy(), labels.tolist()), ((rows, labels),), (frame, pandas.Series(labels.numpy()))]:
        found = audit(*given)
        assert (torch.equal(found.score, expected.score), where(found.is_mislabelled)) == (True, [0])
    assert audit(frame, other=frame[frame.columns[::-1]]).duplicate_in_other.tolist() == list(range(100))
    assert audit(rows).suggested_label is None
    with pytest.raises(ValueError, match="a label is NaN"):
        audit(frame, pandas.Series(99 * ["a"] + [None], dtype="string"))
    with pytest.warns(UnsuitableDataWarning, match="the column 'label' is compared like the others"):
        audit(frame.assign(label=labels.numpy()))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda rows: audit(rows[:0]), ValueError, "has no rows"),
        (lambda rows: audit(rows, other=rows[:0]), ValueError, "other has no rows"),
        (lambda rows: audit(rows[0]), ValueError, r"shape \(N, D\)"),
        (lambda rows: audit(rows, [1, 2]), ValueError, "30 vectors but 2 labels"),
        (lambda rows: audit(rows, 30 * [float("nan")]), ValueError, "a label is NaN"),
        (lambda rows: audit(rows, 29 * ["a"] + [None]), ValueError, "row 29 has no label"),
        (lambda rows: audit(rows, other=rows[:, :3]), ValueError, "other has 3 columns, but the data has 4"),
        (lambda rows: audit(rows, k=0), ValueError, "k must"),
        (lambda rows: audit(rows, metric="ip"), ValueError, "metric must be"),
        (lambda rows: audit(Activations(logits=rows)), MissingInputError, "compares features"),
        (lambda rows: audit("folder"), TypeError, "For a folder, run `trajkern audit`"),
        (lambda rows: audit(30 * ["a text"]), TypeError, "pass their embeddings"),
        (lambda rows: audit(rows[:, None, None]), TypeError, "pass their embeddings"),
        (lambda rows: audit([rows, rows]), TypeError, "one set of rows, not batches"),
        (lambda rows: audit([(rows, 30 * [0])]), TypeError, "one set of rows, not batches"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(torch.randn(30, 4))


@pytest.mark.gpu
def test_on_a_gpu():
    rows, labels = blobs(120)
    rows[60:100], labels[60:100], labels[3] = rows[0] + 0.01 * torch.randn(40, 64), 0, 0
    expected, found = (audit(rows.to(on), labels.to(on), other=rows[:20]) for on in ("cpu", "cuda"))
    torch.testing.assert_close(found.score, expected.score, atol=1e-3, rtol=1e-3)
    for field in ("duplicate_of", "suggested_label", "duplicate_in_other"):
        assert torch.equal(getattr(found, field), getattr(expected, field))


@pytest.mark.parametrize("batch", [1, 300])
def test_a_scorer_warns_once_of_its_own_training_rows(batch):
    rows, labels = blobs(700)
    scorer = trajkern.Scorer(None).fit((rows[:400], labels[:400]))
    scorer(rows[400:])
    with pytest.warns(trajkern.errors.FittedInputWarning, match="use `trajkern audit`") as caught:
        list(map(scorer, rows[:300].split(batch)))
    assert [each.filename for each in caught] == [__file__]
