"""Adapts the bank to scikit-learn's interface for graphs of nearest neighbours."""

from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np

from trajkern.core.optional import import_optional
from trajkern.ops import KnnBank

if not TYPE_CHECKING:
    import_optional("sklearn", "scikit-learn")
from scipy.sparse import csr_array, csr_matrix
from sklearn import get_config
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted, validate_data

_FLOATS = (np.float64, np.float32)
_BANK_METRICS = {"euclidean": "l2", "sqeuclidean": "l2", "cosine": "cosine"}
_MODES = ("distance", "connectivity")
_FLOAT32 = np.finfo(np.float32)


class KNeighborsTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """This transformer turns rows into a sparse graph of their nearest fitted rows, as scikit-learn's does.

    The search is exact, and the distances have float32's precision.

    Args:
        n_neighbors: The number of neighbours. In the mode "distance" there is one more, since a fitted row is its own.
        mode: Whether an edge holds the "distance", or 1 for "connectivity".
        metric: "euclidean", "sqeuclidean" or "cosine".

    Examples:
        >>> KNeighborsTransformer(n_neighbors=1).fit_transform([[0.0], [3.0], [1.0]]).toarray().tolist()
        [[0.0, 0.0, 1.0], [0.0, 0.0, 2.0], [1.0, 0.0, 0.0]]
    """

    def __init__(self, *, n_neighbors: int = 5, mode: str = "distance", metric: str = "euclidean") -> None:
        self.n_neighbors = n_neighbors
        self.mode = mode
        self.metric = metric

    def fit(self, X: Any, y: Any = None) -> "KNeighborsTransformer":
        """Keeps the rows to search, in `bank_`.

        Args:
            X: The (N, D) dense rows.
            y: It is ignored.

        Returns:
            The transformer itself.

        Raises:
            ValueError: If a setting is not valid, or `X` is empty or not finite.
        """
        self._check_settings()
        rows = validate_data(self, X, dtype=_FLOATS)
        self.bank_ = KnnBank(rows, _BANK_METRICS[self.metric])
        self.effective_metric_ = self.metric
        self.n_samples_fit_ = self._n_features_out = len(rows)
        return self

    def transform(self, X: Any) -> Any:
        """Finds each row's nearest fitted rows.

        Args:
            X: The (Q, D) dense rows.

        Returns:
            A (Q, N) CSR matrix in the dtype of `X`. Each row's entries ascend, and a distance of 0 is stored too.

        Raises:
            ValueError: If `X` has another width or is not finite, if too few rows were fitted, or if a squared
                distance is outside float32's range.
        """
        check_is_fitted(self)
        self._check_settings()
        queries = validate_data(self, X, dtype=_FLOATS, reset=False)
        k = int(self.n_neighbors) + (self.mode == "distance")
        if k > self.n_samples_fit_:
            raise ValueError(
                f"n_neighbors = {self.n_neighbors} needs {k} fitted rows, but n_samples_fit = {self.n_samples_fit_}"
            )
        distances, indices = (part.numpy() for part in self.bank_.topk(queries, k))
        if self.bank_.metric == "l2":
            self._check_range(queries, distances, indices)
        values = distances.astype(queries.dtype).ravel()
        if self.mode == "connectivity":
            values = np.ones_like(values)
        elif self.effective_metric_ == "euclidean":
            values = np.sqrt(values)
        matrix = csr_array if get_config().get("sparse_interface") == "sparray" else csr_matrix
        return matrix((values, indices.ravel(), k * np.arange(len(queries) + 1)), (len(queries), self.n_samples_fit_))

    def _check_settings(self) -> None:
        if isinstance(self.n_neighbors, bool) or not isinstance(self.n_neighbors, Integral) or self.n_neighbors < 1:
            raise ValueError(f"n_neighbors must be a positive integer, not {self.n_neighbors!r}")
        for name, value, allowed in (("mode", self.mode, _MODES), ("metric", self.metric, tuple(_BANK_METRICS))):
            if value not in allowed:
                raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}, not {value!r}")

    def _check_range(self, queries: np.ndarray, squares: np.ndarray, indices: np.ndarray) -> None:
        """Refuses neighbours that only tie because their squared distances overflow or underflow."""
        tiny = squares[:, -1] < _FLOAT32.tiny
        if np.isinf(squares).any() or (queries[tiny] != self.bank_.rows.numpy()[indices[tiny, -1]]).any():
            raise ValueError("the squared distances are outside float32's range: scale the data nearer to 1")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags
