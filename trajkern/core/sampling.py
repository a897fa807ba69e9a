"""Draws seeded, stratified samples from a stream that is read once, in memory that does not grow with its length."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from trajkern.core.activations import Activations, gather_rows
from trajkern.core.labels import check_labels
from trajkern.core.seeds import Seed

_SPARE_ROWS = 2.5
"""A reservoir drops the rows that it no longer holds once its chunks have this many times its capacity."""


class ClassIndex:
    """Numbers labels of any type from 0, in order of first appearance."""

    def __init__(self) -> None:
        self.numbers: dict[Any, int] = {}

    def __call__(self, acts: Activations) -> np.ndarray:
        labels = [None] * len(acts) if acts.labels is None else acts.labels.tolist()
        check_labels(labels)
        return np.array([self.numbers.setdefault(label, len(self.numbers)) for label in labels], dtype=np.int64)


class Reservoir:
    """Keeps a random sample of about `capacity` rows, in which each class has its share of all rows seen.

    With `cover`, every class has a row in the sample before any has two. Without it, the sample never takes
    a class's last row, so the rest covers every class. `take_lone` makes an exception of a class's only row,
    which is then as likely to be taken as any other.
    """

    def __init__(self, capacity: int, seed: Seed, *, cover: bool = False, take_lone: bool = False) -> None:
        self._capacity = capacity
        self._cover = cover
        self._take_lone = take_lone
        self._random = np.random.default_rng(seed)
        self._class_index = ClassIndex()
        self._class_sizes = np.zeros(0, np.int64)
        self._class_offsets = np.zeros(0)
        self._chunks: list[Activations] = []
        self._places = np.zeros(0, np.int64)  # of the held rows, among all those of the chunks
        self._classes = np.zeros(0, np.int64)
        self._priorities = np.zeros(0)

    @property
    def rows_seen(self) -> int:
        return int(self._class_sizes.sum())

    @property
    def lone_rows(self) -> int:
        """Returns how many of the rows seen are the only one of their class."""
        return int((self._class_sizes == 1).sum())

    @property
    def classes(self) -> np.ndarray:
        """Returns the class number of each row that is held."""
        return self._classes

    @property
    def is_overfull(self) -> bool:
        """Returns whether to trim now. Trimming copies the sample, so it waits until there is a good deal to trim."""
        return len(self._classes) > 1.5 * self._capacity

    def add(self, chunk: Activations) -> Activations | None:
        """Takes a chunk, and returns the rows that this pushes out, if any."""
        self.admit(chunk)
        return self.remove(~self.choose(self._capacity)) if self.is_overfull else None

    def admit(self, chunk: Activations) -> None:
        """Takes a chunk, and pushes nothing out."""
        classes = self._class_index(chunk)
        new_classes = len(self._class_index.numbers) - len(self._class_sizes)
        self._class_sizes = np.pad(self._class_sizes, (0, new_classes))
        self._class_sizes += np.bincount(classes, minlength=len(self._class_sizes))
        self._class_offsets = np.r_[self._class_offsets, self._random.random(new_classes)]
        self._places = np.r_[self._places, sum(map(len, self._chunks)) + np.arange(len(chunk))]
        self._chunks.append(chunk)
        self._classes = np.r_[self._classes, classes]
        self._priorities = np.r_[self._priorities, self._random.random(len(chunk))]

    def split(self, size: int | None = None) -> tuple[Activations, Activations]:
        """Returns the final sample, of at most `size` rows, and the other rows that were still held."""
        rest = self.remove(~self.choose(self._capacity if size is None else min(size, self._capacity)))
        sample, self._chunks = gather_rows(self._chunks, self._places), []
        return sample, rest

    def choose(self, size: int) -> np.ndarray:
        """Returns a mask of the held rows that belong in a sample of at most `size`."""
        order = np.lexsort((self._priorities, self._classes))
        classes = self._classes[order]
        rank = np.arange(len(order)) - np.searchsorted(classes, classes)
        # Systematic sampling: a class's next row is due each time the sampled fraction grows by one row of it.
        due = (rank + self._class_offsets[classes]) / self._class_sizes[classes]
        if self._cover:
            due[rank == 0] -= 1
        else:
            spared = rank == self._class_sizes[classes] - 1
            if self._take_lone:
                spared &= rank > 0
            size = min(size, int((~spared).sum()))
            due[spared] = np.inf
        kept = np.zeros(len(order), bool)
        kept[order[np.argsort(due, kind="stable")[:size]]] = True
        return kept

    def remove(self, mask: np.ndarray, *, uncount: bool = False) -> Activations:
        """Takes held rows out and returns them. With `uncount`, they no longer count as seen."""
        if uncount:
            self._class_sizes -= np.bincount(self._classes[mask], minlength=len(self._class_sizes))
        removed = gather_rows(self._chunks, self._places[mask])
        self._places, self._classes, self._priorities = (
            self._places[~mask],
            self._classes[~mask],
            self._priorities[~mask],
        )
        # Copying is most of the cost of a short stream, so the rows that stay are not moved every time.
        if sum(map(len, self._chunks)) > _SPARE_ROWS * self._capacity:
            self._chunks, self._places = [gather_rows(self._chunks, self._places)], np.arange(len(self._places))
        return removed


class Thinning:
    """Keeps `fraction` of a stream of unknown length, with every class in it if that many rows allow."""

    def __init__(self, fraction: float, seed: Seed) -> None:
        self._fraction, self._seed = fraction, seed
        self._random = np.random.default_rng(seed)
        self._class_index = ClassIndex()
        self._seen: Counter[int] = Counter()
        self._lowest_draws: dict[tuple[int, int], float] = {}
        self._places: dict[tuple[int, int], int] = {}
        self._chunks: list[Activations] = []

    def add(self, chunk: Activations) -> None:
        # A random row from each run of 1 / fraction rows of a class: a few too many, which `result` trims.
        chosen = {}
        draws = self._random.random(len(chunk)).tolist()
        for row, (number, draw) in enumerate(zip(self._class_index(chunk).tolist(), draws, strict=True)):
            self._seen[number] += 1
            run = number, math.ceil(self._seen[number] * self._fraction * (1 - 1e-12))
            if draw < self._lowest_draws.get(run, 1):
                self._lowest_draws[run], chosen[run] = draw, row
        self._places |= {run: place for place, run in enumerate(chosen, sum(map(len, self._chunks)))}
        self._chunks.append(chunk[np.array(list(chosen.values()), np.int64)])

    def result(self) -> Activations:
        rows = Activations.concatenate(self._chunks)[list(self._places.values())]
        size = max(1, round(self._fraction * self._seen.total()))
        self._chunks = []
        if len(rows) <= size:
            return rows
        sample = Reservoir(len(rows), self._seed, cover=True)
        sample.add(rows)
        return sample.split(size)[0]


def stratified_split(acts: Activations, size: int, seed: Seed) -> tuple[Tensor, Tensor]:
    """Returns the numbers of the rows kept, among which is every class, and of up to `size` rows held out."""
    reservoir = Reservoir(len(acts), seed)
    reservoir.add(Activations(labels=acts.labels, ids=torch.arange(len(acts))))
    held, kept = reservoir.split(size)
    return cast(Tensor, kept.ids), cast(Tensor, held.ids)


def split_by_label(labels: Sequence[Any] | Tensor, size: int, seed: Seed) -> tuple[list[int], list[int]]:
    """Returns the row numbers of `stratified_split` as lists, given only the labels."""
    kept, held = stratified_split(Activations(labels=labels), size, seed)
    return kept.tolist(), held.tolist()
