"""Mahalanobis on class means that defeat its filter or its float32 search, beside a plain search of all classes."""

from functools import lru_cache

import peers
import pytest
import torch
import workloads

from trajkern import ops

CLASSES, WIDTH = 1000, 2048
# The number of clusters, and how far the clusters and their means spread, in deviations for each column.
MEANS = {
    "equal means": (1, 1, 0),
    "means in 3 clusters": (3, 1, 1e-2),
    "means in 3 tight clusters": (3, 1, 1e-4),
    "means in 3 clusters 100 deviations apart": (3, 100, 0.3),
    "means in 3 clusters 1,000 deviations apart": (3, 1e3, 0.3),
    "means in 3 clusters 10,000 deviations apart": (3, 1e4, 0.3),
}
PEERS = {"NumPy": peers.numpy_mahalanobis, "eager": peers.torch_mahalanobis}


@lru_cache(maxsize=1)
def gaussian(kind):
    clusters, apart, spread = MEANS[kind]
    centres = apart * workloads.noise(clusters, WIDTH)
    means = centres[torch.arange(CLASSES) % clusters] + spread * workloads.noise(CLASSES, WIDTH, seed=1)
    covariance = torch.eye(WIDTH, dtype=torch.float64) + 1e-3
    x = means[torch.arange(1024) % CLASSES] + workloads.noise(1024, WIDTH, seed=2)
    # In float64, by the Sherman–Morrison formula.
    rows, centres = x.double(), means.double()
    exact = torch.cdist(rows, centres).square() - (rows.sum(1)[:, None] - centres.sum(1)).square() / (1e3 + WIDTH)
    op = ops.Mahalanobis(means, covariance)
    runs = {"trajkern": lambda part: op.nearest(part)[0]} | {
        name: peer(means, covariance) for name, peer in PEERS.items()
    }
    return runs, x, exact.amin(1).float()


@pytest.mark.parametrize("contender", ["trajkern", *PEERS])
@pytest.mark.parametrize("batch", [1024, 1])
@pytest.mark.parametrize("kind", MEANS)
def test_mahalanobis_cliffs(race, kind, batch, contender):
    runs, x, exact = gaussian(kind)
    # Where the clusters are far apart the peers' float32 cancels, and they are timed although they are wrong.
    expected = exact[:batch] if contender == "trajkern" or MEANS[kind][1] == 1 else None
    work = f"Mahalanobis, 1,000 {kind}, D = 2,048, batch {batch:,}"
    race(work, contender, runs[contender], [(part,) for part in x.split(batch)[:8]], expected, budget=0.5)
