"""Keeps activations on disk, in shards that are named by their content and memory-mapped when they are read."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from trajkern.core.activations import Activations
from trajkern.data import ImageSet
from trajkern.io.storage import write_tensors
from trajkern.models.readings import Perturbation, Reading
from trajkern.study.config.digests import digest
from trajkern.study.config.splits import Split

SHARD_IMAGES = 256

Field = Reading | None
"""A field is what one file holds: a reading, or for None, the features, the logits and the states."""


@dataclass(frozen=True)
class Shard:
    """Holds consecutive images from one split, with the hash of each."""

    images: ImageSet
    digests: np.ndarray

    @cached_property
    def key(self) -> str:
        return digest(self.digests)


def shards_of(split: Split) -> Iterator[Shard]:
    for start in range(0, len(split.images), SHARD_IMAGES):
        rows = range(start, min(start + SHARD_IMAGES, len(split.images)))
        yield Shard(split.images.take(rows), split.digests[rows.start : rows.stop])


@dataclass(frozen=True)
class ModelCache:
    """Stores one model's activations. A file holds one field of one shard, so adding a field rewrites none."""

    folder: Path
    head_key: str = ""
    """This is the hash of the fitted head. It is in the name of a perturbation, which follows that head's gradient."""

    def missing(self, shard: Shard, fields: Sequence[Field]) -> list[Field]:
        """Returns those of `fields` that are not yet cached for `shard`."""
        return [field for field in fields if not self._path(shard, field).is_file()]

    def write(self, shard: Shard, fields: Sequence[Field], acts: Activations, rows: list[int]) -> None:
        """Saves `fields` from `acts`. `rows` are the positions in the shard of the images that could be read."""
        self.folder.mkdir(parents=True, exist_ok=True)
        for field in fields:
            if field is None:
                tensors = {"features": acts.features, "logits": acts.logits, "rows": torch.tensor(rows).long()}
                listed = acts.states or []
            else:
                tensors, listed = {}, acts.readings.get(field.key, [])
            tensors |= {str(number): tensor for number, tensor in enumerate(listed)}
            write_tensors(self._path(shard, field), {name: t for name, t in tensors.items() if t is not None})

    def read(self, split: Split, readings: Sequence[Reading] = ()) -> Iterator[Activations]:
        """Yields the activations of `split` a shard at a time, without the images that could not be read."""
        for shard in shards_of(split):
            base = self._load(shard, None)
            if rows := base["rows"].tolist():
                extras = {reading.key: _listed(self._load(shard, reading)) for reading in readings}
                labels = shard.images.take(rows).labels
                yield Activations(base["features"], base.get("logits"), _listed(base), labels, extras)

    def unreadable(self, split: Split) -> list[str]:
        """Returns the names of the images of `split` that could not be read."""
        return [
            str(shard.images.keys[row])
            for shard in shards_of(split)
            for row in sorted(set(range(len(shard.images))) - set(self._load(shard, None)["rows"].tolist()))
        ]

    def _load(self, shard: Shard, field: Field) -> dict[str, torch.Tensor]:
        path = self._path(shard, field)
        try:
            return load_file(path)
        except SafetensorError as error:
            raise OSError(f"{path} in the cache is damaged: delete it, and run again") from error

    def _path(self, shard: Shard, field: Field) -> Path:
        if field is None:
            return self.folder / f"{shard.key}-pass.safetensors"
        key = digest(field.key, isinstance(field, Perturbation) and self.head_key)
        return self.folder / f"{shard.key}-{field.name}-{key}.safetensors"


def _listed(tensors: dict[str, torch.Tensor]) -> list[torch.Tensor]:
    """Returns the tensors that are named "0", "1" and so on, in that order."""
    return [tensors[str(number)] for number in range(sum(map(str.isdecimal, tensors)))]
