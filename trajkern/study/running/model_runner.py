"""Runs one model of a study on shards of images, and reads back the activations that it gave."""

import logging
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trajkern.core.activations import Activations
from trajkern.core.devices import scoring_device
from trajkern.core.labels import dump_labels, restore_labels
from trajkern.data import ImageBatches, UnreadableImageError
from trajkern.detectors.framework.chunks import checked_chunks
from trajkern.io import storage
from trajkern.models import Recorder
from trajkern.models.loading import Preprocess
from trajkern.models.readings import FurtherPass, Reading
from trajkern.pipeline.head import Head, choose_head
from trajkern.study.config.digests import content_digests, digest
from trajkern.study.config.models import StudyModel, sample_images
from trajkern.study.config.splits import Split
from trajkern.study.running.cache import Field, ModelCache, Shard, shards_of
from trajkern.study.running.costs import milliseconds
from trajkern.study.running.plan import Plan

_log = logging.getLogger("trajkern")

_TIMED_ON_CPU = 3
"""A CPU is about as fast on this many images as on a whole batch, which a GPU needs."""

Advance = Callable[[int], Any]
"""A function of this type is told the number of images in each batch that is done."""


def _has_further_pass(fields: Sequence[Field]) -> bool:
    return any(isinstance(field, FurtherPass) for field in fields)


def _skip_unreadable(error: UnreadableImageError) -> None:
    """Warns of an unreadable image. A fault of the machine is raised instead, so that it is not cached."""
    if isinstance(error.__cause__, MemoryError) or getattr(error.__cause__, "errno", None):
        raise error
    _log.warning("%s", error)


class ModelRunner:
    """Runs one model on one device, through the cache. The weights are loaded when they are first needed."""

    def __init__(self, plan: Plan, model: StudyModel, device: torch.device, batch_size: int) -> None:
        self.plan, self.model, self.device, self.batch_size = plan, model, device, batch_size
        self._recorders: dict[tuple[str, ...], Recorder] = {}
        self._times: dict[tuple[str, ...], float] = {}

    def cache(self, fields: Sequence[Field] = ()) -> ModelCache:
        """Returns the cache that holds `fields`. Only for a further pass does that need the head to be chosen."""
        return self.plan.model_cache(self.model, self._head_key if _has_further_pass(fields) else "")

    def extract(self, shard: Shard, fields: Sequence[Field], advance: Advance) -> None:
        """Runs the model once over `shard` for all of `fields`, and caches them."""
        recorder, head = self._recorder(tuple(fields)), self.head.fitted if _has_further_pass(fields) else None
        images, parts, rows = shard.images, [], []
        preprocess = self._loaded[1] if images.scale is None else self._scaled
        batches = ImageBatches(
            images.keys, preprocess, range(len(images)), self.batch_size, _skip_unreadable, read=images.read
        )
        for batch in batches:
            with self._precision():
                parts.append(recorder(batch.inputs, head).to("cpu"))
            rows += batch.labels or []
            advance(len(batch.inputs))
        if isinstance(images.keys[0], Path) and not np.array_equal(content_digests(images, False), shard.digests):
            raise OSError(f"an image near {images.keys[0]} has changed since the study began: run it again")
        acts = Activations.concatenate(parts or [Activations()])
        self.cache(fields).write(shard, fields, acts, rows)

    def extract_missing(self, split: Split, readings: Sequence[Reading]) -> None:
        """Makes the further passes that the cache lacks, such as those that could be described only after a fit."""
        further = [reading for reading in readings if isinstance(reading, FurtherPass)]
        for shard in shards_of(split) if further else ():
            if fields := self.cache(further).missing(shard, further):
                self.extract(shard, fields, lambda _: None)

    def pass_milliseconds(self, readings: Sequence[Reading] = ()) -> float:
        """Returns the time that the model takes for each image, if it is to record `readings` too."""
        if (keys := tuple(reading.key for reading in readings)) not in self._times:
            count = min(self.batch_size, _TIMED_ON_CPU) if self.device.type == "cpu" else self.batch_size
            inputs = torch.stack([self._loaded[1](sample_images()[0])] * count).to(self.device)
            recorder = self._recorder(tuple(readings))
            with self._precision():
                self._times[keys] = milliseconds(lambda: recorder(inputs, self.head.fitted), self.device) / count
        return self._times[keys]

    def rows(self, split: Split, readings: Sequence[Reading] = ()) -> Iterator[Activations]:
        """Yields the cached activations of `split`, with the chosen head's logits and its columns as the labels."""
        return self.head.apply_all(self.cache(readings).read(split, readings), self.device)

    @cached_property
    def head(self) -> Head:
        """Returns the head that `Scorer` would choose. It is saved, so that every process and run has the same one."""
        path = self.plan.head_path(self.model)
        if not path.is_file():
            train = (chunk.to(self.device) for chunk in self.cache().read(self.plan.splits.train))
            chunks = checked_chunks(train, "ID train", (), ("features", "logits"))
            fit_head, seed = self.model.spec.fit_head, self.plan.study.seed
            head = choose_head(chunks, fit_head, seed, progress=False, lacks_weights=self.model.lacks_weights)
            dumped = None if head.classes is None else dump_labels(head.classes)
            storage.write(path, {"classes": dumped}, dict(zip("Wb", head.fitted or (), strict=False)), {}, "head")
        with storage.read(path, "head") as (description, tensors):
            classes = description["classes"] and restore_labels(description["classes"])
            return Head((tensors["W"], tensors["b"]) if tensors else None, classes).to(scoring_device(self.device))

    @cached_property
    def _head_key(self) -> str:
        return digest(*(part.cpu() for part in self.head.fitted or ()))

    @cached_property
    def structure(self) -> tuple[tuple[Tensor, Tensor] | None, nn.LayerNorm | None]:
        """Returns what `Detector.fit` takes as `head` and `final_norm`."""
        recorder = self._recorder(())  # it finds the head and the norm on its first pass
        recorder(self._loaded[1](sample_images()[0])[None])
        return self.head.fitted or recorder.head, recorder.final_norm

    @cached_property
    def _loaded(self) -> tuple[nn.Module, Preprocess]:
        module, preprocess = self.model.load()
        return module.to(self.device), preprocess

    @cached_property
    def _scaled(self) -> Preprocess:
        """Returns the preprocessing with the study's one scale, which synthetic images do without."""
        scale = self.plan.splits.train.images.scale
        return self._loaded[1] if scale is None else scale.applied_to(self._loaded[1])

    def _precision(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, self.plan.study.precision == "bfloat16")

    def _recorder(self, fields: tuple[Field, ...]) -> Recorder:
        readings = list(filter(None, fields))
        if (keys := tuple(reading.key for reading in readings)) not in self._recorders:
            self._recorders[keys] = Recorder(self._loaded[0], self.model.spec.layers, readings)
        return self._recorders[keys]
