"""Finds random augmentation in a loader, by asking its data set for the same samples several times."""

import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

_SAMPLES = 6
_READS = 3
"""With these, a flip of half the images is missed once in 4,096 fits."""


def is_augmented(batches: Any) -> bool:
    """Returns whether `batches` is a `DataLoader` that gives two answers for one index. The loader is not advanced."""
    if not isinstance(batches, DataLoader) or isinstance(batches.dataset, IterableDataset):
        return False
    try:
        with _random_state_kept():
            reads = [list(_arrays_in(batch)) for batch in _repeating(batches)]
    except Exception:  # a data set need not have a length or integer keys, and then nothing can be seen
        return False
    step = len(reads) // _READS
    return not all(map(_same, reads, reads[step:]))


def _repeating(loader: DataLoader[Any]) -> DataLoader[Any]:
    """Returns a loader of the same few samples again and again. It has a worker if `loader` has, as data may need."""
    count = len(loader.dataset)  # type: ignore[arg-type]
    indices = list(range(0, count, max(1, count // _SAMPLES)))[:_SAMPLES]
    order: dict[str, Any] = {"batch_sampler": _READS * [indices]}
    if loader.batch_sampler is None:
        order = {"sampler": _READS * indices, "batch_size": None}
    return DataLoader(
        loader.dataset,
        collate_fn=loader.collate_fn,
        num_workers=min(1, loader.num_workers),
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
        timeout=loader.timeout,
        **order,
    )


@contextmanager
def _random_state_kept() -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _arrays_in(batch: Any) -> Iterator[Tensor]:
    """Yields copies of what could be a model's inputs, which leaves out labels, names and times."""
    if isinstance(batch, Mapping | tuple | list):
        for item in batch.values() if isinstance(batch, Mapping) else batch:
            yield from _arrays_in(item)
    elif isinstance(batch, Tensor | np.ndarray) and batch.ndim > 1:
        yield torch.asarray(batch).to("cpu", torch.float64, copy=True)


def _same(first: list[Tensor], second: list[Tensor]) -> bool:
    pairs = zip(first, second, strict=False)
    return all(a.shape == b.shape and torch.allclose(a, b, rtol=1e-5, atol=1e-6, equal_nan=True) for a, b in pairs)
