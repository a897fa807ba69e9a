"""The exact kernels. An op packs its tensors once, when it is built, and each call answers on the input's device."""

from trajkern.ops.backend import describe_backends
from trajkern.ops.formula.op import fused
from trajkern.ops.knn.bank import KnnBank
from trajkern.ops.linear_surprise.op import LinearSurprise
from trajkern.ops.mahalanobis.op import Mahalanobis
from trajkern.ops.precision import full_precision
from trajkern.ops.roots.op import fold_roots
from trajkern.ops.surprise.op import Surprise

__all__ = [
    "KnnBank",
    "LinearSurprise",
    "Mahalanobis",
    "Surprise",
    "describe_backends",
    "fold_roots",
    "full_precision",
    "fused",
]
