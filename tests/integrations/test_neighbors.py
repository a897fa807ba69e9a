"""`KNeighborsTransformer` beside scikit-learn's own."""

import numpy as np
import pytest

pytest.importorskip("sklearn")
from sklearn import neighbors
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

from trajkern.integrations.sklearn import KNeighborsTransformer

ROWS, QUERIES = np.split(np.random.default_rng(0).normal(size=(130, 6)), [100])


def test_it_passes_scikit_learns_checks():
    check_estimator(KNeighborsTransformer(), on_skip=None)


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean", "cosine"])
@pytest.mark.parametrize("mode", ["distance", "connectivity"])
def test_the_graph_is_scikit_learns(metric, mode):
    ours, theirs = (
        kind(n_neighbors=4, mode=mode, metric=metric).fit(ROWS).transform(QUERIES)
        for kind in (KNeighborsTransformer, neighbors.KNeighborsTransformer)
    )
    assert type(ours) is type(theirs)
    np.testing.assert_array_equal(ours.indices, theirs.indices)
    np.testing.assert_allclose(ours.toarray(), theirs.toarray(), rtol=2e-5)


def test_it_feeds_the_local_outlier_factor():
    rows = np.concatenate([ROWS, ROWS[:3]])
    ours = make_pipeline(
        KNeighborsTransformer(n_neighbors=10), neighbors.LocalOutlierFactor(10, metric="precomputed", novelty=True)
    ).fit(rows)
    theirs = neighbors.LocalOutlierFactor(10, novelty=True).fit(rows)
    np.testing.assert_allclose(ours[-1].negative_outlier_factor_, theirs.negative_outlier_factor_, rtol=1e-5)
    np.testing.assert_allclose(ours.score_samples(QUERIES), theirs.score_samples(QUERIES), rtol=1e-5)


@pytest.mark.parametrize(
    ("settings", "scale", "message"),
    [
        ({"metric": "manhattan"}, 1, "metric must be one of"),
        ({"mode": "graph"}, 1, "mode must be one of"),
        ({"n_neighbors": 2.5}, 1, "positive integer"),
        ({"n_neighbors": 100}, 1, "needs 101 fitted rows"),
        ({}, 1e30, "outside float32's range"),
        ({}, 1e-30, "outside float32's range"),
    ],
)
def test_what_it_cannot_do_is_refused(settings, scale, message):
    with pytest.raises(ValueError, match=message):
        KNeighborsTransformer(**settings).fit_transform(scale * ROWS)
