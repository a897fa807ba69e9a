"""A file with every component of `default`, and its statistics, opens and goes on learning in every later release."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from trajkern import Activations, Scorer, create_detector
from trajkern.io import storage

NAME = f"version{storage.FORMAT_VERSION}-{create_detector('default').kind}.safetensors"
FIXTURES = Path(__file__).with_name("updatable_fixtures")


def rows(count, seed):
    means, random = np.random.RandomState(0).randn(3, 32), np.random.RandomState(seed)  # a stream that never changes
    labels = np.arange(count) % 3
    features = (means[labels] + random.randn(count, 32)).astype(np.float32)
    states = [features[:, :6] + random.randn(count, 6).astype(np.float32), features]
    return Activations(features, (features @ means.T / 4).astype(np.float32), states, labels)


def scores_before_and_after_an_update(scorer):
    return [scorer(rows(6, 3)).score.tolist(), scorer.partial_fit(rows(30, 4), rows(12, 5))(rows(6, 3)).score.tolist()]


def test_the_current_version_and_default_have_a_fixture():
    if not (path := FIXTURES / NAME).is_file():
        scorer = Scorer(None, false_alarm_rate=0.1, width=8).fit(rows(120, 1), rows(48, 2))
        scorer.save(path)
        scorer.save(path, {"scores": json.dumps(scores_before_and_after_an_update(Scorer.load(path)))})
        pytest.fail(f"{path} was missing, and is now written: commit it, and never replace an older one")
    assert {"doubt", "path"} <= Scorer.load(path, verify=True).detector.moments.keys()


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("*.safetensors")), ids=lambda path: path.stem)
def test_it_scores_and_learns_as_it_did(path):
    expected = json.loads(storage.read_metadata(path)["scores"])
    torch.testing.assert_close(scores_before_and_after_an_update(Scorer.load(path)), expected, rtol=2e-3, atol=2e-3)
