"""The codes that the CPU's kNN filter scans, and the choices behind them. Those affect its speed, never its answers."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, from_numpy
from torch.linalg import vector_norm
from torch.nn.functional import normalize

from trajkern.core.linalg import leading_subspace
from trajkern.ops import _cpu
from trajkern.ops.knn.centre import centre_of, sample_of
from trajkern.ops.precision import full_precision
from trajkern.ops.rows import empty_on_huge_pages

_SAMPLE_ROWS = 4096
_ROWS_PER_CLUSTER, _MAX_CLUSTERS = 200, 2048
_CHUNK_ELEMENTS = 1 << 18
# In units of the median key's length.
_LONGEST_KEY = 8


class KnnIndex(NamedTuple):
    """The packed form of a bank. csrc/cpu/knn.h describes each field."""

    centre: Tensor
    mirror: Tensor
    order: Tensor
    heads: Tensor
    tails: Tensor
    stats: Tensor
    centroids: Tensor

    def arrays(self, rows: Tensor) -> tuple[np.ndarray, ...]:
        return tuple(part.numpy() for part in (rows, *self))


def head_size(count: int, width: int) -> int:
    """Returns how many principal components to split off: none where projecting a query costs more than it saves."""
    if width < 128 or count < max(4096, 4 * width):
        return 0
    return min(256, -(-width // 512) * 64)


def build_index(rows: Tensor, target: str, *, quick: bool = False) -> KnnIndex:
    """Encodes the rows. A quick index has no head and leaves them in their order, so it prunes less."""
    count, width = rows.shape
    head, panels = 0 if quick else head_size(count, width), -(-count // _cpu.PANEL)
    centre = centre_of(rows)
    mirror, order = rows.new_empty(width, 0, dtype=torch.float32), torch.arange(count, device="cpu")
    if head:
        generator = torch.Generator().manual_seed(0)
        with full_precision():
            components = _principal_components(sample_of(rows, _SAMPLE_ROWS).double() - centre, head, generator)
            keys = _keys(rows, centre, components[:, : _cpu.KEY_WIDTH].to(rows.dtype))
            _draw_clusters_together(keys, generator)
            mirror, order = _mirror(components), from_numpy(_cpu.order_rows(keys.numpy(), torch.get_num_threads()))
            del keys
    index = KnnIndex(
        *(centre, mirror, order),
        heads=empty_on_huge_pages((panels, head // 4, _cpu.PANEL), torch.int32),
        tails=empty_on_huge_pages((panels, _cpu.tail_size(width, head) // 4, _cpu.PANEL), torch.int32),
        stats=empty_on_huge_pages((panels, _cpu.PANEL_STATS), torch.float32),
        centroids=empty_on_huge_pages((panels, head + 1), torch.float32),
    )
    _cpu.encode_bank(target, index.arrays(rows), torch.get_num_threads())
    return index


def _principal_components(centred: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """Returns them as orthonormal columns. Rows count alike, so that a few huge ones cannot take over."""
    directions = normalize(centred, eps=1e-300).nan_to_num().float()
    return torch.linalg.qr(leading_subspace(directions, count, 4, generator).double()).Q


def _mirror(components: Tensor) -> Tensor:
    """Returns the W for which I − 2WWᵀ maps the components' span onto the first axes, by bisecting their angles."""
    count = components.shape[1]
    axes, _, directions = torch.linalg.svd(components[:count])
    bisectors = components @ directions.T
    bisectors[:count] += axes
    return normalize(bisectors, dim=0).float().contiguous()


def _keys(rows: Tensor, centre: Tensor, components: Tensor) -> Tensor:
    """Returns the rows' components, scaled to a median length of 1. Huge ones are cut, or they would set the order."""
    keys = empty_on_huge_pages((len(rows), components.shape[1]), torch.float32)
    typical = float(vector_norm(((sample_of(rows, 256) - centre) @ components).double(), dim=1).median())
    components = components / (typical or 1)
    step = max(256, _CHUNK_ELEMENTS // rows.shape[1])
    for part, chunk in zip(keys.split(step), rows.split(step), strict=True):
        part.copy_((chunk - centre) @ components).clamp_(-_LONGEST_KEY, _LONGEST_KEY)
    return keys


def _draw_clusters_together(keys: Tensor, generator: torch.Generator) -> None:
    """Moves each key most of the way to its k-means centre, or halving at medians would cut up every cluster."""
    count = min(len(keys) // _ROWS_PER_CLUSTER, _MAX_CLUSTERS)
    sample = keys[torch.randperm(len(keys), generator=generator, device="cpu")[: 16 * count]]
    centres = sample[:count].clone()

    def nearest(rows: Tensor) -> Tensor:
        offsets = centres.square().sum(1) / -2
        return torch.cat(
            [from_numpy(torch.addmm(offsets, part, centres.T).numpy().argmax(1)) for part in rows.split(512)]
        )

    for _ in range(3):
        labels = nearest(sample)
        centres = centres.index_add(0, labels, sample) / (1 + labels.bincount(minlength=count))[:, None]
    for part in keys.split(1 << 14):
        part.lerp_(centres[nearest(part)], 0.97)
