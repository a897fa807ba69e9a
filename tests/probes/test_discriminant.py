"""The closed-form head, and the head for many classes that starts from it."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from torch.nn.functional import cross_entropy, linear

from trajkern.core.errors import TooLittleDataError
from trajkern.core.sampling import ClassIndex
from trajkern.detectors.statistics.moments import ClassMoments
from trajkern.probes import logistic
from trajkern.probes.discriminant import fit_discriminant
from trajkern.probes.logistic import fit_linear

CPU = torch.device("cpu")


def blobs(classes, rows, width, gap, seed=0, modes=1):
    random = torch.Generator().manual_seed(seed)
    centres, columns = gap * torch.randn(classes, modes, width, generator=random), torch.arange(rows) % classes
    mode = torch.randint(modes, (rows,), generator=random)
    return 3 + centres[columns, mode] + torch.randn(rows, width, generator=random), columns


def discriminant(features, columns):
    moments = ClassMoments(features.shape[1], CPU)
    moments.add(features, columns)
    return fit_discriminant(moments)


def accuracy(head, features, columns):
    return float((linear(features, *head).argmax(1) == columns).float().mean())


def test_with_many_rows_it_is_scikit_learns_discriminant_and_is_calibrated():
    features, columns = blobs(4, 8000, 6, 0.4)
    features = features @ (torch.eye(6) + 0.3)
    probabilities = linear(features, *discriminant(features, columns)).softmax(1)
    expected = LinearDiscriminantAnalysis().fit(features, columns).predict_proba(features)
    assert abs(probabilities.numpy() - expected).max() < 0.05


@settings(max_examples=12, deadline=None, derandomize=True)
@given(st.integers(0, 99), st.sampled_from([2, 7, 300]), st.integers(1, 40), st.integers(1, 3))
def test_merged_shares_give_the_head_of_one_fit(seed, classes, width, each):
    features, columns = blobs(classes, each * classes + 1, width, 1, seed)
    whole = discriminant(features, columns)
    merged = ClassMoments(width, CPU, index := ClassIndex())
    for share in torch.randperm(len(columns), generator=torch.Generator().manual_seed(seed)).chunk(3):
        part = ClassMoments(width, CPU, own := ClassIndex())
        numbers = [own.numbers.setdefault(label, len(own.numbers)) for label in columns[share].tolist()]
        part.add(features[share], torch.tensor(numbers))
        merged.merge(part)
    order = [index.numbers[label] for label in range(classes)]
    torch.testing.assert_close([part[order] for part in fit_discriminant(merged)], whole, atol=1e-4, rtol=1e-4)
    assert whole[0].sum(0).abs().max() <= 1e-5 * whole[0].abs().sum(0).max()


@pytest.mark.parametrize("scale", [1e-8, 1e8])
def test_the_unit_of_the_features_does_not_matter(scale):
    features, columns = blobs(5, 60, 20, 1)
    scaled = linear(scale * features, *discriminant(scale * features, columns))
    torch.testing.assert_close(scaled, linear(features, *discriminant(features, columns)), atol=1e-3, rtol=0)


@pytest.mark.parametrize("copies", [1, 3])
def test_classes_with_no_spread_go_to_the_nearest_mean(copies):
    features, columns = blobs(6, 6, 10, 3)
    logits = linear(features, *discriminant(features.repeat(copies, 1), columns.repeat(copies)))
    assert cross_entropy(logits, columns) < 0.05
    assert logits.abs().max() < 100


def test_constant_features_give_the_class_shares_and_one_class_is_certain():
    features = torch.full((8, 3), 0.1)
    shares = linear(features[0], *discriminant(features, torch.tensor([0, 0, 1, 1, 1, 1, 1, 1]))).softmax(0)
    assert shares.tolist() == pytest.approx([0.25, 0.75])
    assert linear(features[0], *discriminant(*blobs(1, 5, 3, 1))).tolist() == [0]


def test_a_class_number_with_no_rows_is_never_predicted_and_no_rows_are_refused():
    features, columns = blobs(3, 30, 50, 0.3)
    head = discriminant(features, 2 * columns)
    assert set(linear(blobs(3, 300, 50, 1, seed=1)[0], *head).argmax(1).tolist()) == {0, 2, 4}
    with pytest.raises(TooLittleDataError, match="needs labelled rows"):
        fit_discriminant(ClassMoments(3, CPU))


def test_a_small_class_is_still_found():
    features, columns = blobs(5, 2000, 100, 0.6)
    kept = ((columns > 0) | (torch.arange(2000) < 10))[:1000]
    head = discriminant(features[:1000][kept], columns[:1000][kept])
    assert accuracy(head, features[1000::5], columns[1000::5]) > 0.8


@pytest.mark.parametrize(
    ("each", "gap", "modes", "dominant"), [(2, 2, 1, 0), (2, 0.9, 1, 0), (10, 1.2, 2, 0), (10, 0.8, 1, 1500)]
)
def test_the_head_for_many_classes_is_as_accurate_as_the_minimum(monkeypatch, each, gap, modes, dominant):
    features, columns = blobs(300, 300 * each + 3000, 32, gap, modes=modes)
    extra = features[0] + torch.randn(dominant, 32, generator=torch.Generator().manual_seed(1))
    train = torch.cat([features[3000:], extra]), torch.cat([columns[3000:], columns.new_zeros(dominant)])
    expected = accuracy(fit_linear(*train, 300, progress=False), features[:3000], columns[:3000])
    monkeypatch.setattr(logistic, "_MANY_CLASSES", 0)
    monkeypatch.setattr(logistic, "_MANY_LOGITS", 0)
    weight, bias = fit_linear(*train, 302, progress=False)
    assert accuracy((weight, bias), features[:3000], columns[:3000]) >= expected - 0.01
    assert linear(features, weight, bias).argmax(1).max() < 300
    assert weight.sum(0).abs().max() < 1e-4


def test_many_classes_never_hold_the_logits_of_all_rows():
    features, columns = blobs(5001, 10_002, 16, 5)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        head = fit_linear(features, columns, 5001, progress=False)
    assert max(event.self_cpu_memory_usage for event in profile.events()) < 20e6
    assert accuracy(head, features[:500], columns[:500]) > 0.99


@pytest.mark.gpu
def test_the_head_for_many_classes_agrees_with_the_cpu(monkeypatch):
    monkeypatch.setattr(logistic, "_MANY_CLASSES", 0)
    monkeypatch.setattr(logistic, "_MANY_LOGITS", 0)
    features, columns = blobs(40, 300, 8, 1)
    there = fit_linear(features.cuda(), columns.cuda(), 40, progress=False)
    assert all(part.is_cuda for part in there)
    here = fit_linear(features, columns, 40, progress=False)
    torch.testing.assert_close(there, here, atol=1e-2, rtol=0, check_device=False)
