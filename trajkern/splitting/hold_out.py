"""Holds rows out of a stream that is read once, so that none of them has a duplicate among the rest."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trajkern.core.activations import Activations, arguments_of, map_nested
from trajkern.core.sampling import Reservoir
from trajkern.core.seeds import Seed
from trajkern.io.store import ActivationStore, Slot, TensorStore
from trajkern.ops import KnnBank
from trajkern.splitting.duplicates import (
    MOST_ROWS,
    NOTABLE_SHARE,
    Groups,
    Sketcher,
    find_groups,
    nearest_distances,
    search_limit,
)
from trajkern.splitting.runs import has_runs

FEWEST_GROUPS = 38
"""Fewer groups than this are not split as groups. Half of them just calibrate a rate of 5%."""
_EVIDENCE = {"likely": (30, MOST_ROWS), "sure": (30, NOTABLE_SHARE), "exact": (3, NOTABLE_SHARE)}
"""For each radius, this many groups with this share of the rows show duplicates. Fewer are clusters, or chance."""
_SKETCH_BYTES_IN_MEMORY = 1 << 22
_SMALL_GROUP_QUANTILE = 0.1
_CHUNK_ROWS = 2048
_CHUNKS_SEARCHED_AT_ONCE = 16
_NOTES = [("number", np.int64), ("radius", np.float32), ("checked", bool), *((kind, bool) for kind in _EVIDENCE)]
"""For each row in the reservoir: its place in the stream, its duplicates' radius, whether it has been compared
with the rows that were passed on, and whether it has had a duplicate within each radius."""


class HoldOut:
    """A hold-out splits a stream in two. Every class is among the rest, unless `take_lone` took its only row.

    If the stream has duplicates, the first row of each group stands for it, and the others wait in a store for as long
    as that row is held. A row whose duplicate has been passed on is passed on too. Without duplicates, the split
    depends only on the labels and the seed.

    Args:
        size: Maps the number of rows, less known duplicates, to the number of rows or groups held out.
        capacity: The limit of that number. Groups of unequal size give up to twice as many rows.
        seed: The seed of the split.
        take_lone: Whether a class's only row may be held out.
        fewest_groups: With fewer groups than this, rows are split as if they had no duplicates.

    Attributes:
        held: The rows that are held out, after `finish`.
        left_out: The number of their duplicates, which are on neither side.
        too_few_groups: Whether duplicates are on both sides, because there were too few distinct rows.
    """

    def __init__(
        self,
        size: Callable[[int], int],
        capacity: int,
        seed: Seed,
        *,
        take_lone: bool = False,
        fewest_groups: int = FEWEST_GROUPS,
    ) -> None:
        self._size, self._capacity, self._fewest_groups = size, capacity, fewest_groups
        self._reservoir = Reservoir(capacity, seed, take_lone=take_lone)
        self._rows = 0
        self._has_duplicates = False
        self._sketcher: Sketcher
        self._sketches: Tensor
        self._notes = np.zeros(0, _NOTES)
        self._passed = TensorStore(_SKETCH_BYTES_IN_MEMORY)
        self._passed_slots: list[Slot] = []
        self._waiting = _RowStore()
        self._start: tuple[Tensor, np.ndarray, np.ndarray] | None = None
        self.held: Activations
        self.left_out = 0
        self.too_few_groups = False

    @property
    def lone_share(self) -> float:
        """Returns the share of the stream's distinct rows that are the only one of their class."""
        return self._reservoir.lone_rows / self._reservoir.rows_seen

    @property
    def has_runs(self) -> bool:
        """Returns whether the stream starts with runs of alike rows that were not kept together as duplicates."""
        return self._start is not None and has_runs(*self._start)

    def add(self, chunk: Activations) -> list[Activations]:
        """Takes a chunk, and returns the chunks of rows that are by now known not to be held out."""
        if not self._rows:
            self._sketcher = Sketcher(chunk)
        sketches, notes = self._sketcher(chunk), np.zeros(len(chunk), _NOTES)
        notes["number"] = self._rows + np.arange(len(chunk))
        self._sketches = torch.cat([self._sketches, sketches]) if self._rows else sketches
        self._notes = np.concatenate([self._notes, notes])
        self._rows += len(chunk)
        self._reservoir.admit(chunk)
        return self._trim(self._find_groups(), final=False) if self._reservoir.is_overfull else []

    def finish(self) -> Iterator[Activations]:
        """Sets `held`, and returns the remaining chunks of rows that are not held out."""
        groups = self._find_groups()
        distinct = self._reservoir.rows_seen - int(_is_later(groups.first).sum())
        too_few = self._has_duplicates and distinct < self._fewest_groups
        self.too_few_groups = too_few or float((groups.radii.exact == 0).float().mean()) > MOST_ROWS
        if too_few:
            self._has_duplicates = False
            return self._finish_without_groups()
        passed = self._trim(groups, final=True)
        owners = [self._owners(rows, firsts) for rows, firsts in self._waiting]
        self._hold_groups(self._reservoir.split()[0], owners)
        released = (rows[owner < 0] for (rows, _), owner in zip(self._waiting, owners, strict=True))
        return chain(passed, filter(len, released))

    def rest(self, chunks: Iterable[Activations]) -> Iterator[Activations]:
        """Yields what `add` and `finish` give for a whole stream."""
        for chunk in chunks:
            yield from self.add(chunk)
        yield from self.finish()

    def split_if_grouped(self, rows: Activations) -> tuple[Activations, Activations] | None:
        """Returns the rest and the held rows, or None if there are no groups, so that any other split will do."""
        chunks = (rows[start : start + _CHUNK_ROWS] for start in range(0, len(rows), _CHUNK_ROWS))
        rest = list(self.rest(chunks))
        return (Activations.concatenate(rest), self.held) if self._has_duplicates else None

    def _find_groups(self) -> Groups:
        """Groups the reservoir's rows, and decides whether the stream has enough duplicates to act on."""
        groups = find_groups(self._sketches, torch.from_numpy(self._reservoir.classes), self._rows)
        self._notes["radius"] = groups.radius.numpy()
        for kind, (fewest, share) in _EVIDENCE.items():
            first, marks = getattr(groups, kind), self._notes[kind]
            # The marks last, so that duplicates which are far apart in the stream add up.
            marks[first[_is_later(first)]] = True
            self._has_duplicates |= bool(marks.sum() >= fewest and (marks | _is_later(first)).mean() >= share)
        if self._start is None:  # only now does the reservoir hold an unbroken part of the stream
            first = groups.first if self._has_duplicates else np.arange(len(groups.first))
            self._start = self._sketches, self._reservoir.classes.copy(), first
        return groups

    def _trim(self, groups: Groups, *, final: bool) -> list[Activations]:
        """Cuts the reservoir down to its size, and returns the rows to pass on."""
        if not self._has_duplicates:
            return self._pass_on(~self._reservoir.choose(self._target(final)))
        is_later = _is_later(groups.first)
        firsts = self._notes["number"][groups.first[is_later]]
        self._waiting.regroup(self._notes["number"][is_later], firsts)
        later, later_sketches = self._remove(is_later, uncount=True)
        passed = []
        if final or len(self._notes) > self._capacity:
            passed += self._pass_on_leaked(self._target(final))
            passed += self._pass_on(~self._reservoir.choose(self._target(final)))
        waits = np.isin(firsts, self._notes["number"])
        self._waiting.add(later[waits], firsts[waits])
        self._note_passed(later_sketches[torch.from_numpy(~waits)])
        return passed + _unless_empty(later[~waits])

    def _target(self, final: bool) -> int:
        return min(self._size(self._reservoir.rows_seen), self._capacity) if final else self._capacity

    def _pass_on_leaked(self, size: int) -> list[Activations]:
        """Passes on the rows that would be chosen but have a duplicate among those passed on, until none is left."""
        passed, spare = [], 0
        while self._passed_slots and (self._reservoir.choose(size) & ~self._notes["checked"]).any():
            asked = self._reservoir.choose(size + spare) & ~self._notes["checked"]
            leaked = np.zeros_like(asked)
            leaked[asked] = self._distances_to_passed(asked) < self._notes["radius"][asked]
            self._notes["checked"] |= asked
            passed += self._pass_on(leaked)
            spare = 2 * spare + 4 * int(leaked.sum())  # each search reads every sketch, so there should be few
        return passed

    def _distances_to_passed(self, asked: np.ndarray) -> np.ndarray:
        queries, chunks = self._sketches[torch.from_numpy(asked)], map(self._passed.get, self._passed_slots)
        runs = iter(lambda: list(islice(chunks, _CHUNKS_SEARCHED_AT_ONCE)), [])
        limit = search_limit(self._notes["radius"][asked])
        return torch.stack([nearest_distances(torch.cat(run), queries, limit) for run in runs]).amin(0).numpy()

    def _owners(self, rows: Activations, firsts: np.ndarray) -> np.ndarray:
        """Returns, for each waiting row, the held row that it duplicates, or −1."""
        numbers = self._notes["number"]
        if not len(numbers):
            return np.full(len(rows), -1)
        found = KnnBank(self._sketches).topk(self._sketcher(rows), 1, at_most=search_limit(self._notes["radius"]))
        squares, nearest = (part[:, 0].numpy() for part in found)
        near = np.where(np.sqrt(squares) < self._notes["radius"][nearest], nearest, -1)
        return np.where(np.isin(firsts, numbers), np.searchsorted(numbers, firsts), near)

    def _hold_groups(self, first_rows: Activations, owners: list[np.ndarray]) -> None:
        """Holds one row of a small group and more of a larger one, since frequent inputs weigh more in a rate."""
        self.held = first_rows
        if not owners or not len(first_rows):
            return
        owner = np.concatenate(owners)
        sizes = 1 + np.bincount(owner[owner >= 0], minlength=len(first_rows))
        unit = max(np.quantile(sizes, _SMALL_GROUP_QUANTILE), sizes.sum() / self._capacity)
        order = np.argsort(owner, kind="stable")
        rank = np.empty_like(order)
        rank[order] = np.arange(len(order)) - np.searchsorted(owner[order], owner[order])
        taken = (owner >= 0) & (rank + 1 < np.round(sizes / unit)[owner])
        masks = np.split(taken, np.cumsum([len(each) for each in owners[:-1]], dtype=int))
        more = [rows[mask] for (rows, _), mask in zip(self._waiting, masks, strict=True)]
        self.held = Activations.concatenate([first_rows, *more])
        self.left_out = int((owner >= 0).sum() - taken.sum())

    def _finish_without_groups(self) -> Iterator[Activations]:
        passed = _RowStore()
        for rows, _ in self._waiting:
            if (pushed_out := self._reservoir.add(rows)) is not None:
                passed.add(pushed_out, np.zeros(0))
        self.held, rest = self._reservoir.split(self._target(final=True))
        return chain((rows for rows, _ in passed), _unless_empty(rest))

    def _pass_on(self, chosen: np.ndarray) -> list[Activations]:
        rows, sketches = self._remove(chosen, uncount=False)
        self._note_passed(sketches)
        return _unless_empty(rows)

    def _remove(self, chosen: np.ndarray, *, uncount: bool) -> tuple[Activations, Tensor]:
        mask = torch.from_numpy(chosen)
        sketches, self._sketches, self._notes = self._sketches[mask], self._sketches[~mask], self._notes[~chosen]
        return self._reservoir.remove(chosen, uncount=uncount), sketches

    def _note_passed(self, sketches: Tensor) -> None:
        if len(sketches):
            self._passed_slots.append(self._passed.put(sketches))


class _RowStore:
    """This store keeps rows with the number of each one's group, and gives them back on their own devices."""

    def __init__(self) -> None:
        self._store = ActivationStore()
        self._firsts: list[np.ndarray] = []
        self._like: dict[str, Any] = {}

    def add(self, rows: Activations, firsts: np.ndarray) -> None:
        if len(rows):
            self._like = arguments_of(rows[[0]])
            self._store.add(Activations(**map_nested(_storable, arguments_of(rows))))
            self._firsts.append(firsts)

    def regroup(self, old: np.ndarray, new: np.ndarray) -> None:
        """Moves the rows of each group in `old`, which is ascending, to the group in `new` that it has joined."""
        for firsts in self._firsts:
            moved = np.isin(firsts, old)
            firsts[moved] = new[np.searchsorted(old, firsts[moved])]

    def __iter__(self) -> Iterator[tuple[Activations, np.ndarray]]:
        for rows, firsts in zip(self._store, self._firsts, strict=True):
            yield Activations(**map_nested(_restored, arguments_of(rows), self._like)), firsts


def _is_later(first: np.ndarray) -> np.ndarray:
    return first != np.arange(len(first))


def _storable(field: Any) -> Any:
    return field.float() if isinstance(field, Tensor) and field.dtype == torch.bfloat16 else field


def _restored(field: Any, like: Any) -> Any:
    return field.to(like.device, like.dtype) if isinstance(field, Tensor) else field


def _unless_empty(rows: Activations) -> list[Activations]:
    return [rows] if len(rows) else []
