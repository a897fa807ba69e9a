"""The kernels. Constructors pack once; calls are the hot path, and answer on the input's device."""

from trajkern.ops.backend import describe_backends
from trajkern.ops.knn.bank import KnnBank
from trajkern.ops.mahalanobis.op import Mahalanobis
from trajkern.ops.precision import full_precision
from trajkern.ops.surprise.op import Surprise

__all__ = ["KnnBank", "Mahalanobis", "Surprise", "describe_backends", "full_precision"]
