"""Keeps activations on disk, in shards that are named by their content and memory-mapped when they are read."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from trajkern.core.activations import Activations
from trajkern.data import ImageSet
from trajkern.io.storage import write_tensors
from trajkern.models.readings import FurtherPass, Reading
from trajkern.study.config.code_keys import code_key
from trajkern.study.config.digests import digest
from trajkern.study.config.installed_code import trajkern_key
from trajkern.study.config.splits import Split

SHARD_IMAGES = 256

Field = Reading | None
"""A field is what one file holds: a reading, or for None, the features, the logits and the states."""


@dataclass(frozen=True)
class Shard:
    """Holds consecutive images from one split, with the hash of each."""

    images: ImageSet
    digests: np.ndarray
    decoder: str = ""

    @cached_property
    def key(self) -> str:
        return digest(self.digests, self.decoder)


def shards_of(split: Split) -> Iterator[Shard]:
    for start in range(0, len(split.images), SHARD_IMAGES):
        rows = range(start, min(start + SHARD_IMAGES, len(split.images)))
        yield Shard(split.images.take(rows), split.digests[rows.start : rows.stop], (split.whole or split).decoder)


@dataclass(frozen=True)
class ModelCache:
    """Stores one model's activations. A file holds one field of one shard, so adding a field rewrites none."""

    folder: Path
    head_key: str = ""
    """This is the hash of the fitted head. It is in the name of a further pass, which follows that head."""
    run: Any = None
    """This stands for one run of a study, within which a reading's code is hashed only once."""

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
        if split.whole is None:
            yield from (acts for _, acts in self._shards(split, readings))
            return
        # Further passes are too costly to make for the whole set, so they have the shards of the part.
        further = [reading for reading in readings if isinstance(reading, FurtherPass)]
        own = {reading.key: self._joined(split, reading) for reading in further}
        start = 0
        for acts in self._taken(
            split.whole, np.asarray(split.rows), [each for each in readings if each not in further]
        ):
            rows = slice(start, start := start + len(acts))
            yield acts.replace(readings=acts.readings | {key: [t[rows] for t in parts] for key, parts in own.items()})

    def skipped_rows(self, split: Split) -> list[int]:
        """Returns the positions of the images that could not be read, in a set that the model ran on."""
        return [
            number * SHARD_IMAGES + row
            for number, shard in enumerate(shards_of(split))
            for row in sorted(set(range(len(shard.images))) - set(self._load(shard, None)["rows"].tolist()))
        ]

    def unreadable(self, split: Split) -> list[str]:
        """Returns the names of the images at `skipped_rows`."""
        return [str(split.images.keys[row]) for row in self.skipped_rows(split)]

    def _shards(self, split: Split, readings: Sequence[Reading]) -> Iterator[tuple[np.ndarray, Activations]]:
        """Yields each shard's activations, with the positions of their images in `split`."""
        for number, shard in enumerate(shards_of(split)):
            base = self._load(shard, None)
            if rows := base["rows"].tolist():
                extras = {reading.key: _listed(self._load(shard, reading)) for reading in readings}
                labels = shard.images.take(rows).labels
                acts = Activations(base["features"], base.get("logits"), _listed(base), labels, extras)
                yield number * SHARD_IMAGES + np.array(rows), acts

    def _taken(self, whole: Split, rows: np.ndarray, readings: Sequence[Reading]) -> Iterator[Activations]:
        """Yields the activations at `rows` of `whole`, joined into pieces of about a shard's length."""
        is_taken, pieces = np.zeros(len(whole.images), bool), []
        is_taken[rows] = True
        for positions, acts in self._shards(whole, readings):
            if is_taken[positions].any():
                pieces.append(acts[is_taken[positions]])
            if 2 * sum(map(len, pieces)) >= SHARD_IMAGES:
                yield pieces[0] if len(pieces) == 1 else Activations.concatenate(pieces)
                pieces = []
        if pieces:
            yield Activations.concatenate(pieces)

    def _joined(self, split: Split, reading: Reading) -> list[torch.Tensor]:
        shards = filter(None, (_listed(self._load(shard, reading)) for shard in shards_of(split)))
        return [torch.cat(parts) for parts in zip(*shards, strict=True)]

    def _load(self, shard: Shard, field: Field) -> dict[str, torch.Tensor]:
        path = self._path(shard, field)
        try:
            return load_file(path)
        except SafetensorError as error:
            raise OSError(f"{path} in the cache is damaged: delete it, and run again") from error

    def _path(self, shard: Shard, field: Field) -> Path:
        if field is None:
            return self.folder / f"{shard.key}-pass.safetensors"
        kind: Any = type(field)
        key = digest(field.key, isinstance(field, FurtherPass) and self.head_key, _reading_code(kind, self.run))
        return self.folder / f"{shard.key}-{field.name}-{key}.safetensors"


@lru_cache
def _reading_code(kind: Any, _run: Any) -> str:
    """Returns a hash of a reading's code and of the recorder's, since the model's key vouches only for its outputs."""
    return digest(code_key(kind, inside=(kind.__module__,)), trajkern_key("models/"))


def _listed(tensors: dict[str, torch.Tensor]) -> list[torch.Tensor]:
    """Returns the tensors that are named "0", "1" and so on, in that order."""
    return [tensors[str(number)] for number in range(sum(map(str.isdecimal, tensors)))]
