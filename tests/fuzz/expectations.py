"""What any answer must look like, however bad the input, and what a kNN search of sound input must find."""

import numpy as np
from awkward import cast


def assert_form(result, shape, dtype=np.float32):
    result = np.asarray(result)
    assert (result.shape, result.dtype) == (tuple(shape), dtype)


def _finite_rows(values):
    return np.isfinite(values).all(tuple(range(1, values.ndim)))


def assert_neighbours(distances, indices, queries, k, count):
    """A finite query gets k different rows, in order. Another gets NaN and −1."""
    distances, indices, finite = np.asarray(distances), np.asarray(indices), _finite_rows(queries)
    assert_form(distances, (len(queries), k))
    assert_form(indices, (len(queries), k), np.int64)
    assert np.isnan(distances[~finite]).all()
    assert (indices[~finite] == -1).all()
    distances, indices = distances[finite], indices[finite]
    assert ((indices >= 0) & (indices < count)).all()
    assert np.diff(np.sort(indices)).all()
    assert (distances >= 0).all()
    assert (distances[:, 1:] >= distances[:, :-1]).all()


def assert_exact_neighbours(distances, indices, queries, k, rows):
    assert_neighbours(distances, indices, queries, k, len(rows))
    for row in np.flatnonzero(_finite_rows(queries))[:8]:
        with np.errstate(all="ignore"):
            exact = np.square(rows.astype(float) - queries[row]).sum(1)
        found = cast(distances[row], float).clip(max=3e38)
        for expected in (np.sort(exact)[:k], exact[np.asarray(indices[row])]):
            np.testing.assert_allclose(found, expected.clip(max=3e38), rtol=2e-5, atol=1e-37)


def assert_classes(distances, classes, batch, count):
    assert_form(distances, (batch,))
    assert_form(classes, (batch,), np.int64)
    assert ((classes >= 0) & (classes < count)).all()
    assert not (distances < 0).any()
