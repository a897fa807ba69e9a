"""The kernels. Constructors pack once; calls are the hot path, and answer on the input's device."""

from trajkern.ops.backend import describe_backends
from trajkern.ops.knn import KnnBank
from trajkern.ops.mahalanobis import Mahalanobis
from trajkern.ops.precision import full_precision
from trajkern.ops.surprise import Surprise

__all__ = ["KnnBank", "Mahalanobis", "Surprise", "describe_backends", "full_precision"]
