"""A scorer that was pickled before there were promises still works."""

import pickle

import torch

from trajkern import Scorer

RELEASED_SLOTS = {"__weakref__", "_fit_head", "_model", "_rate", "_recipe", "_recorder", "_seed", "_state"}


def test_a_pickle_without_a_promise():
    rows = torch.randn(300, 4, generator=torch.Generator().manual_seed(0))
    scorer = Scorer(None, "knn").fit(rows[:200])
    expected, text = scorer(rows[200:]), repr(scorer)
    calibration = scorer._fitted_state().calibration
    for name in set(Scorer.__slots__) - RELEASED_SLOTS:
        delattr(scorer, name)
    del calibration.promise, calibration._bounds
    loaded = pickle.loads(pickle.dumps(scorer))
    assert torch.equal(loaded(rows[200:]).p_value, expected.p_value)
    assert (loaded.confidence, loaded.per_class, repr(loaded)) == (None, False, text)


def test_a_pickle_keeps_its_promise():
    rows = torch.randn(900, 4, generator=torch.Generator().manual_seed(0))
    scorer = Scorer(None, "knn", confidence=0.8).fit(rows[:800])
    loaded = pickle.loads(pickle.dumps(scorer))
    assert loaded.confidence == 0.8
    assert torch.equal(loaded(rows[800:]).p_value, scorer(rows[800:]).p_value)
