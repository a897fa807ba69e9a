"""Keeps a stream of activations for a second pass, on disk once it is large."""

import weakref
from collections.abc import Iterable, Iterator
from tempfile import SpooledTemporaryFile

import numpy as np
import torch

from trajkern.core.activations import Activations, Labels
from trajkern.detectors.framework.batch import TENSOR_FIELDS, tensors_of

_BYTES_IN_MEMORY = 1 << 27


class Spool:
    """Gives back the float32 or float64 chunks that were added, on the CPU. Its file has no name and dies with it."""

    def __init__(self, chunks: Iterable[Activations] = ()) -> None:
        self._file = SpooledTemporaryFile(_BYTES_IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._index: list[tuple[int, dict[str, int], Labels | None]] = []
        self.rows = 0
        for chunk in chunks:
            self.add(chunk)

    def add(self, chunk: Activations) -> None:
        chunk = chunk.to("cpu")
        fields = {name: tensors_of(chunk, name) for name in (*TENSOR_FIELDS, *chunk.readings)}
        self._index.append((self._file.seek(0, 2), {name: len(field) for name, field in fields.items()}, chunk.labels))
        for field in fields.values():
            for tensor in field:
                np.save(self._file, tensor.numpy())
        self.rows += len(chunk)

    def __iter__(self) -> Iterator[Activations]:
        for offset, counts, labels in self._index:
            self._file.seek(offset)
            fields = {name: [torch.from_numpy(np.load(self._file)) for _ in range(n)] for name, n in counts.items()}
            features, logits, states = map(fields.pop, TENSOR_FIELDS)
            yield Activations(next(iter(features), None), next(iter(logits), None), states, labels, fields)
