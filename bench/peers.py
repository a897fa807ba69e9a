"""The same work in other libraries, each in its best float32 form. A factory does all that can be done in advance."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import gelu, linear


def compiled(function: Callable[..., Any], mode: str | None = None) -> Callable[..., Any]:
    torch.compiler.reset()  # or earlier sizes would use up the limit on recompilations
    return torch.compile(function, dynamic=False, fullgraph=True, mode=mode)


def torch_knn(rows: Tensor, k: int, compile_: bool = False) -> Callable[[Tensor], Tensor]:
    norms = torch.linalg.vector_norm(rows, dim=1).square()

    def kth(queries: Tensor) -> Tensor:
        partial = torch.addmm(norms, queries, rows.T, alpha=-2)
        return partial.topk(k, largest=False, sorted=False).values.amax(1) + queries.square().sum(1)

    return compiled(kth) if compile_ else kth


def torch_topk(rows: Tensor, k: int) -> Callable[[Tensor], Tensor]:
    norms = torch.linalg.vector_norm(rows, dim=1).square()

    def nearest(queries: Tensor) -> Tensor:
        partial = torch.addmm(norms, queries, rows.T, alpha=-2)
        return partial.topk(k, largest=False).values + queries.square().sum(1, keepdim=True)

    return nearest


def numpy_knn(rows: Tensor, k: int) -> Callable[[Tensor], np.ndarray]:
    bank = rows.numpy()
    norms = np.einsum("nd,nd->n", bank, bank)

    def kth(queries: Tensor) -> np.ndarray:
        x = queries.numpy()
        # Tiles of the bank keep the partial distances in the cache, and in memory that is already mapped.
        step = max(16 * k, (1 << 22) // len(x))
        scaled, nearest = -2 * x, []
        buffer = np.empty((len(x), min(step, len(bank))), np.float32)
        for first in range(0, len(bank), step):
            tile = bank[first : first + step]
            partial = np.matmul(scaled, tile.T, out=buffer[:, : len(tile)])
            partial += norms[first : first + step]
            partial.partition(min(k, len(tile)) - 1, axis=1)
            nearest.append(partial[:, :k].copy())
        return np.partition(np.hstack(nearest), k - 1, axis=1)[:, k - 1] + np.einsum("qd,qd->q", x, x)

    return kth


def pytorch_ood_knn(rows: Tensor, k: int) -> Callable[[Tensor], Tensor]:
    from pytorch_ood.detector import KNN

    detector = KNN(None, k, normalize=False).fit_features(rows, torch.zeros(len(rows), dtype=torch.int64))
    return lambda queries: detector.predict_features(queries).square().float()


def faiss_knn(rows: Tensor, k: int) -> Callable[[Tensor], Any]:
    if torch.backends.cpu.get_cpu_capability() == "AVX512":
        os.environ.setdefault("OPENBLAS_CORETYPE", "SkylakeX")  # faiss's own OpenBLAS takes recent CPUs for AVX2
    import faiss

    if rows.is_cuda:
        import faiss.contrib.torch_utils  # lets faiss take tensors

        resources = faiss.StandardGpuResources()
        return lambda queries: faiss.knn_gpu(resources, queries, rows, k)[0][:, -1]
    faiss.omp_set_num_threads(torch.get_num_threads())
    index = faiss.IndexFlatL2(rows.shape[1])
    index.add(rows.numpy())
    return lambda queries: index.search(queries.numpy(), k)[0][:, -1]


def panorama_knn(rows: Tensor, k: int) -> Callable[[Tensor], Any]:
    """faiss's exact search by partial distances, after the rotation to principal components that it relies on."""
    import faiss

    faiss.omp_set_num_threads(torch.get_num_threads())
    centre, sample = rows.mean(0), rows[:: max(1, len(rows) // 20_000)]
    rotation = torch.linalg.eigh(sample.T.cov().double()).eigenvectors.flip(1).float()
    index = faiss.IndexFlatL2Panorama(rows.shape[1], 8, max(512, k))  # it needs k rows in a batch
    for chunk in rows.split(1 << 15):
        index.add(((chunk - centre) @ rotation).numpy())

    def kth(queries: Tensor) -> np.ndarray:
        with single_thread():  # torch's threads would fight faiss's
            rotated = (queries - centre) @ rotation
        faiss.omp_set_num_threads(torch.get_num_threads())
        return index.search(rotated.numpy(), k)[0][:, -1]

    return kth


def cuvs_knn(rows: Tensor, k: int) -> Callable[[Tensor], Tensor]:
    from cuvs.neighbors import brute_force

    index = brute_force.build(rows, metric="sqeuclidean")
    return lambda queries: torch.as_tensor(brute_force.search(index, queries, k)[0], device=rows.device)[:, -1]


def _whitened(means: Tensor, covariance: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    whitening = torch.linalg.inv(torch.linalg.cholesky(covariance))
    centres = means.double() @ whitening.T
    return whitening.float().contiguous(), centres.float(), centres.square().sum(1).float()


def torch_mahalanobis(means: Tensor, covariance: Tensor) -> Callable[[Tensor], Tensor]:
    whitening, centres, norms = _whitened(means, covariance)

    def nearest(x: Tensor) -> Tensor:
        white = linear(x, whitening)
        return torch.addmm(norms, white, centres.T, alpha=-2).min(1).values + white.square().sum(1)

    return nearest


def numpy_mahalanobis(means: Tensor, covariance: Tensor) -> Callable[[Tensor], np.ndarray]:
    whitening, centres, norms = (part.numpy() for part in _whitened(means, covariance))
    centres = -2 * centres

    def nearest(x: Tensor) -> np.ndarray:
        white = x.numpy() @ whitening.T
        partial = white @ centres.T
        partial += norms
        return partial.min(1) + np.einsum("bd,bd->b", white, white)

    return nearest


def pytorch_ood_mahalanobis(means: Tensor, covariance: Tensor) -> Callable[[Tensor], Tensor]:
    """A product with the precision matrix for each class. OpenOOD has the same loop."""
    from pytorch_ood.detector import Mahalanobis

    detector = Mahalanobis(None)
    detector.mu, detector.precision = means, torch.linalg.inv(covariance).float()
    return lambda x: 2 * detector.predict_features(x)


def _folded(model: dict[str, Tensor]) -> tuple[Tensor, ...]:
    """The depth embedding goes into the first bias, and the division becomes a product."""
    bias1 = linear(model["depth"], model["w1"], model["b1"])
    return model["routes"], model["w1"], bias1, model["w2"], model["b2"], 1 / model["variance"]


def torch_surprise(model: dict[str, Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
    routes, w1, bias1, w2, b2, precision = _folded(model)

    def terms(states: Tensor, classes: Tensor) -> Tensor:
        r = states - routes[classes]
        error = linear(gelu(linear(r[:, :-1].contiguous(), w1).add_(bias1)), w2, b2).sub_(r[:, 1:])
        return error.square_().mul_(precision).sum(2)

    return terms


def torch_linear_surprise(model: dict[str, Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
    """The blocks have one width, which lets torch make all the predictions in one batched product."""
    routes, weights = model["routes"], model["weights"].mT.contiguous()
    precision = model["variance"].reciprocal().view(len(weights), 1, -1)

    def terms(paths: Tensor, classes: Tensor) -> Tensor:
        r = (paths - routes[classes]).view(len(paths), len(weights) + 1, -1).transpose(0, 1)
        return torch.bmm(r[:-1], weights).sub_(r[1:]).square_().mul_(precision).sum(2).T

    return terms


def torch_fold_roots(states: list[Tensor], width: int) -> Tensor:
    """Each state's width is a multiple of `width`."""
    parts = []
    for x in states:
        sizes = x.abs()
        scale = sizes.sum(1, keepdim=True).rsqrt_()
        parts.append(sizes.sqrt_().copysign_(x).view(len(x), -1, width).sum(1).mul_(scale))
    return torch.cat(parts, 1)


def numpy_surprise(model: dict[str, Tensor]) -> Callable[[Tensor, Tensor], np.ndarray]:
    routes, w1, bias1, w2, b2, precision = (part.numpy() for part in _folded(model))
    w1, w2 = w1.T.copy(), w2.T.copy()

    def terms(states: Tensor, classes: Tensor) -> np.ndarray:
        r = routes[classes.numpy()]
        np.subtract(states.numpy(), r, out=r)
        hidden = (r[:, :-1].reshape(-1, len(w1)) @ w1).reshape(len(r), -1, len(w2))
        hidden += bias1
        with single_thread():  # NumPy has no erf, and torch's threads would fight the BLAS's
            hidden = gelu(torch.from_numpy(hidden)).numpy()
        error = (hidden.reshape(-1, len(w2)) @ w2).reshape(len(r), -1, len(w1))
        error += b2
        error -= r[:, 1:]
        return np.einsum("bld,bld,ld->bl", error, error, precision)

    return terms


class single_thread:
    def __enter__(self) -> None:
        self._before = torch.get_num_threads()
        torch.set_num_threads(1)

    def __exit__(self, *error: object) -> None:
        torch.set_num_threads(self._before)
