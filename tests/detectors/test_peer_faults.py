"""The cases in which pytorch-ood is wrong or has no counterpart, against the definitions in float64."""

import pytest
import torch
from synthetic_paths import assert_close, classified, head

import trajkern
from trajkern import Activations
from trajkern.detectors.methods import vra
from trajkern.errors import TooLittleDataError, UnsuitableDataWarning

pytestmark = pytest.mark.filterwarnings("ignore::trajkern.errors.SmallDataWarning")


def scores(name, acts, head=None, **settings):
    return trajkern.create_detector(name, **settings).fit(acts, head=head).score(acts)


def test_entropy_keeps_confident_rows_apart():
    logits = torch.zeros(4, 1000).index_copy(1, torch.tensor([0]), torch.tensor([[5.0], [20], [25], [30]]))
    log_p = logits.double().log_softmax(1)
    expected = (log_p.exp() * log_p).sum(1)
    torch.testing.assert_close(scores("entropy", Activations(logits=logits)).double(), expected, rtol=1e-4, atol=0)


def test_weighted_ebo_does_not_overflow_and_leaves_out_negative_weights():
    found = scores("weighted-ebo", Activations(logits=torch.tensor([[200.0, 300.0]])), weights=[torch.e, -1])
    assert found.tolist() == pytest.approx([201])


def test_lts_without_a_positive_feature_is_the_energy():
    features, (weight, bias) = -torch.ones(2, 20), head()
    assert_close(scores("lts", Activations(features), (weight, bias)), (features @ weight.T + bias).logsumexp(1))


def test_pnml_counts_directions_that_a_float32_inverse_drops():
    features, (weight, bias) = 1 + 1e-3 * classified(100, 0).features.double(), head()
    units = torch.nn.functional.normalize(features)
    g = (units @ torch.linalg.inv(units.T @ units) * units).sum(1, keepdim=True)
    p = (units @ weight.double().T + bias).softmax(1)
    expected = -(p / (p + (1 - p) * p ** (g / (1 + g)))).sum(1).log() / torch.tensor(4).log()
    assert torch.linalg.matrix_rank((units.T @ units).float()) < 10
    assert_close(scores("pnml", Activations(features), (weight, bias)), expected, 1e-3)


def test_vra_sorts_its_columns_in_several_passes(monkeypatch):
    monkeypatch.setattr(vra, "_SORTED_VALUES", 7 * 2500)
    train = classified(2500, 0)
    detector = trajkern.create_detector("vra", lower_percentile=62.5).fit(train, head=head())
    assert_close(torch.stack([detector.low, detector.high]), train.features.quantile(torch.tensor([0.625, 0.99]), 0))


def test_gmm_turns_a_classs_rows_into_moments_between_chunks():
    train = classified(4200, 0)
    train = train.replace(labels=(torch.arange(4200) % 150 == 0).long())  # 14 rows in a chunk, of 20 features
    parts = []
    for rows in (train.features[train.labels == label].double() for label in (0, 1)):
        covariance = rows.T.cov(correction=0) + 1e-6 * torch.eye(20)
        gaussian = torch.distributions.MultivariateNormal(rows.mean(0), covariance)
        parts.append(gaussian.log_prob(train.features.double()) + torch.tensor(len(rows) / 4200).log())
    assert_close(scores("gmm", train), torch.stack(parts).logsumexp(0), 1e-6)


def test_gmm_says_when_its_ridge_is_lost():
    train = classified(40, 0)
    with pytest.raises(TooLittleDataError, match="raise it"):
        scores("gmm", train.replace(features=1e9 * train.features))


def test_relation_warns_of_a_flat_softmax():
    with pytest.warns(UnsuitableDataWarning, match="too flat"):
        assert not scores("relation", Activations(torch.ones(5, 3), torch.zeros(5, 50))).any()
