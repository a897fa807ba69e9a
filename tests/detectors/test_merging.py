"""Merging the statistics of any split of the rows gives the statistic of all of them."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from trajkern import Activations
from trajkern.core.sampling import ClassIndex
from trajkern.detectors.statistics.bank import BankRows
from trajkern.detectors.statistics.moments import ClassMeans, ClassMoments, RowMean
from trajkern.io import storage

CPU, PATH = torch.device("cpu"), (3, 2)
quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)
# The labels of each share of the rows. A share may be empty, lack classes, and meet them in any order.
splits = st.lists(st.lists(st.sampled_from("abcde"), max_size=12), min_size=1, max_size=5).filter(any)
seeds = st.integers(0, 99)


def draw(split, seed, *shape):
    """The rows of each share. They are far from zero, where sums of raw squares would cancel."""
    generator = torch.Generator().manual_seed(seed)
    offsets = 1e4 + torch.tensor([float(ord(label)) for share in split for label in share], dtype=torch.float64)
    noise = torch.randn(len(offsets), *shape, generator=generator, dtype=torch.float64)
    return (noise + offsets.view(-1, *[1] * len(shape))).split([len(share) for share in split])


def merged(statistics, seed):
    """Merges neighbours, in a random order."""
    statistics, random = list(statistics), np.random.default_rng(seed)
    while len(statistics) > 1:
        first = random.integers(len(statistics) - 1)
        statistics[first].merge(statistics.pop(first + 1))
    return statistics[0]


def fed(statistic, *tensors):
    for chunks in zip(*(tensor.tensor_split(2) for tensor in tensors), strict=True):
        statistic.add(*chunks)
    return statistic


def numbered(index, labels):
    return torch.from_numpy(index(Activations(labels=np.array(labels)))) if labels else torch.zeros(0).long()


def expected_means(rows, classes):
    return torch.stack([rows[classes == number].mean(0) for number in range(classes.max() + 1)])


@quick
@given(splits, seeds)
def test_routes_and_moments_merge_by_label_and_keep_one_numbering(split, seed):
    shares, routes, moments = draw(split, seed, *PATH), [], []
    for labels, paths in zip(split, shares, strict=True):
        classes = numbered(index := ClassIndex(), labels)
        routes.append(fed(ClassMeans(PATH, CPU, index), paths, classes))
        moments.append(fed(ClassMoments(6, CPU, index), paths.flatten(1), classes))
    route, moment = merged(routes, seed), merged(moments, seed + 1)

    paths, classes = torch.cat(shares), numbered(index := ClassIndex(), [label for each in split for label in each])
    rows, means = paths.flatten(1), expected_means(paths, classes)
    assert route.class_index.numbers == index.numbers
    assert route.counts.tolist() == classes.bincount().tolist()
    assert_close(route.finish(), means, rtol=0, atol=1e-9)
    covariance = (rows - means.flatten(1)[classes]).T.cov(correction=0)
    assert_close(moment.finish(), (means.flatten(1), covariance), rtol=0, atol=1e-9)
    assert_close(moment.background(), (rows.mean(0), rows.T.cov(correction=0)), rtol=0, atol=1e-9)


@quick
@given(splits, seeds, st.sampled_from([1, 300]))
def test_without_an_index_classes_merge_by_number(split, seed, width):
    shares = draw(split, seed, width)
    classes = [torch.tensor(["abcde".index(label) for label in labels], dtype=torch.int64) for labels in split]
    moments = merged((fed(ClassMoments(width, CPU), *share) for share in zip(shares, classes, strict=True)), seed)
    whole = fed(ClassMoments(width, CPU), torch.cat(shares), torch.cat(classes))
    assert_close(moments.finish(), whole.finish(), rtol=0, atol=1e-9)


def test_labels_do_not_merge_with_bare_numbers():
    with pytest.raises(ValueError, match="only one of the two"):
        ClassMeans(PATH, CPU).merge(ClassMeans(PATH, CPU, ClassIndex()))


@quick
@given(splits, seeds)
def test_means_merge(split, seed):
    shares = draw(split, seed, *PATH)
    mean = merged((fed(RowMean(PATH, CPU), rows) for rows in shares), seed)
    assert_close(mean.finish(), torch.cat(shares).mean(0), rtol=0, atol=1e-9)


@pytest.mark.parametrize("mapped_bytes", [100, 1 << 30], ids=["in a file", "in memory"])
@quick
@given(splits, seeds)
def test_a_bank_merges_to_the_same_rows_in_the_same_order(mapped_bytes, split, seed):
    shares = draw(split, seed, 4)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(storage, "MAPPED_BYTES", mapped_bytes)
        bank = merged((fed(BankRows(), rows) for rows in shares), seed).finish()
    assert torch.equal(bank.state_dict()["rows"], torch.cat(shares).float())


@pytest.mark.parametrize(
    ("make", "by_class", "mapped_bytes"),
    [
        (lambda: RowMean((4,), CPU), False, 1 << 30),
        (lambda: ClassMeans((4,), CPU), True, 1 << 30),
        (lambda: ClassMoments(4, CPU), True, 1 << 30),
        (BankRows, False, 1 << 30),
        (BankRows, False, 100),
    ],
    ids=["mean", "class means", "class moments", "bank", "bank in a file"],
)
def test_more_rows_change_neither_an_earlier_result_nor_a_merged_statistic(make, by_class, mapped_bytes, monkeypatch):
    def of(rows, statistic=None):
        return fed(statistic or make(), rows, *[torch.arange(len(rows)) % 2] * by_class)

    def result(statistic):
        value = statistic.finish()
        return value.state_dict()["rows"] if isinstance(statistic, BankRows) else value

    monkeypatch.setattr(storage, "MAPPED_BYTES", mapped_bytes)
    first, second, third = draw(3 * ["abcdeabcde"], 0, 4)
    statistic, other = of(first), of(second)
    earlier = result(statistic)
    statistic.merge(other)
    assert_close(result(of(third, statistic)), result(of(torch.cat([first, second, third]))))
    assert_close(earlier, result(of(first)), rtol=0, atol=0)
    assert_close(result(other), result(of(second)), rtol=0, atol=0)
