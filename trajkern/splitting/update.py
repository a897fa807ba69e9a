"""Splits the rows of an update, so that the held-out rows stay a fair sample of the old data and the new."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor

from trajkern.core.activations import Activations
from trajkern.core.seeds import Seed
from trajkern.splitting.held_rows import HeldRows, codes_of, labels_of, round_at_random
from trajkern.splitting.hold_out import FEWEST_GROUPS, HoldOut
from trajkern.splitting.reference import Reference

_MOST_OF_THE_EARLIER = 0.9
"""A `val` that repeats this share of the held rows is the earlier one again, with or without more."""
_EXPECTED_IN_VAL = 10
"""If this many rows of `val` are expected from a class, it is absent by chance once in 20,000 calls."""


class LateHoldOut:
    """This hold-out learns its size only when the stream has ended, and may take any row of a class that is known.

    Attributes:
        label_counts: The number of rows of each label so far.
        held: The rows that are held out, once `finish` has been read, unless the stream was empty.
        reached: The share of the wanted rows that the stream had enough distinct rows for.
        left_out: The number of duplicates of the held rows, which are on neither side.
    """

    def __init__(self, capacity: int, seed: Seed) -> None:
        self._hold_out = HoldOut(self._size, capacity, seed, take_lone=True) if capacity else None
        self._passed: set[Any] = set()
        self._wanted = 0
        self.label_counts: Counter[Any] = Counter()
        self.held: Activations | None = None
        self.reached = 1.0
        self.left_out = 0

    def add(self, chunk: Activations) -> Iterator[Activations]:
        """Yields the rows that are by now known not to be held out."""
        self.label_counts.update(labels_of(chunk))
        return self._noted(self._hold_out.add(chunk) if self._hold_out else [chunk])

    def finish(self, wanted: int, known: Collection[Any]) -> Iterator[Activations]:
        """Yields the other rows. Every class that is not `known` has a row among all that were yielded."""
        if not self._hold_out or not self.label_counts:
            return
        self._wanted = wanted
        rest = self._hold_out.finish()
        self.held = held = self._hold_out.held
        self.reached = len(held) / wanted if wanted else 1.0
        yield from self._noted(rest)
        self.left_out = self._hold_out.left_out
        unseen = {label: row for row, label in enumerate(labels_of(held)) if label not in self._passed}
        if lone := [row for label, row in unseen.items() if label not in known]:
            self.held = held[np.setdiff1d(np.arange(len(held)), lone)]
            yield held[lone]

    def _size(self, distinct: int) -> int:
        if distinct == self.label_counts.total():
            return self._wanted
        # A group that is held out takes all its rows from the fit.
        return min(self._wanted, max((distinct + 2) // 3, min(distinct // 2, FEWEST_GROUPS)))

    def _noted(self, chunks: Iterable[Activations]) -> Iterator[Activations]:
        for rows in chunks:
            self._passed.update(labels_of(rows))
            yield rows


def dealt(rows: Activations, shares: Sequence[float], random: np.random.Generator) -> list[Activations]:
    """Divides rows, whose labels are codes, at random into one or two parts. Each class is divided as `shares` are."""
    if len(shares) == 1 or not len(rows):
        return [rows for _ in shares]
    numbered = HeldRows(Activations(labels=rows.labels, ids=np.arange(len(rows))), sum(shares), 0)
    is_first = np.isin(np.arange(len(rows)), np.asarray(numbered.thinned(shares[0], random).rows.ids))
    return [rows[is_first], rows[~is_first]]


@dataclass(frozen=True)
class Purpose:
    """This holds the rows that are held out for one purpose, such as calibration, and the limits on them.

    Attributes:
        held: The rows so far.
        most: The most rows to keep.
        largest_share: The largest share of new training rows to hold out.
        tolerance: The share of the training rows that may go unrepresented, to save thinning the earlier rows.
        fewest: The earlier rows are not thinned below this number, where proportions matter less than numbers.
    """

    held: HeldRows
    most: int
    largest_share: float
    tolerance: float
    fewest: int = 0

    def joined(self, new: HeldRows, random: np.random.Generator) -> HeldRows:
        lowest = self.held.share * min(1, self.fewest / max(1, len(self.held.rows)))
        return self.held.joined(replace(new, share=max(new.share, lowest)), self.most, self.tolerance, random)


class UpdateSplit:
    """This class separates the rows of an update into those to learn and those to hold out.

    A `val` stands for the `train` that it comes with. Without one, rows are held out of `train` at the share of the
    earlier ones. A new row that duplicates a held one is left out, and one that duplicates a learned one is not held.

    Args:
        purposes: What rows are held out for. There are at most two, and the first gets at least half of a `val`.
        val: The chunks of `val`, as `compact` returns them, or None.
        compact: Returns what is kept of held-out rows.
        nearest_learned: Returns the learned features that are nearest to each row, or None if they are not kept.
        known: The labels that have been learned.
        seed: The seed of the split.

    Attributes:
        held: The rows for each purpose, once `rest` has been read.
        rows_read: The number of rows of `train`.
        held_from_train: How many of them were held out.
        left_out: How many were left out, as duplicates of held rows.
        repeated_share: The share of them that is estimated to duplicate learned rows.
        uncovered_share: The share of them whose classes `val` lacks, or 0 if chance explains that.
        used_val: The rows of `val` that stand for them.
        weight_in_val: Their share among the training rows that `used_val` stands for.
    """

    def __init__(
        self,
        purposes: Sequence[Purpose],
        val: Sequence[Activations] | None,
        compact: Callable[[Activations], Activations],
        nearest_learned: Callable[[Activations], Tensor | None],
        known: Collection[Any],
        seed: tuple[int, ...],
    ) -> None:
        self._purposes, self._compact, self._nearest_learned, self._known = purposes, compact, nearest_learned, known
        self._val = None if val is None else Activations.concatenate(val)
        self._random = np.random.default_rng((*seed, 1))
        self._earlier = [purpose.held.rows for purpose in purposes]
        self._reference = Reference(self._earlier) if purposes else None
        self._hold_out = LateHoldOut(sum(purpose.most for purpose in purposes) if val is None else 0, (*seed, 2))
        self.held: list[HeldRows] = []
        self.rows_read = self.held_from_train = self.left_out = 0
        self.repeated_share = self.uncovered_share = self.weight_in_val = 0.0
        self.used_val: Activations | None = None

    def rest(self, train: Iterable[Activations], *, by_val: bool = False) -> Iterator[Activations]:
        """Yields the rows to learn. With `by_val`, a `val` stands for as many rows as it has, whatever `train` has."""
        for chunk in train:
            self.rows_read += len(chunk)
            for rows in self._without_duplicates(chunk, self._reference):
                yield from self._hold_out.add(rows)
        if not self._purposes:
            return
        count = self._hold_out.label_counts.total()
        if self._val is None:
            yield from self._hold_out_of_train(count)
        else:
            self._divide_val(self._val, len(self._val) if by_val else count, by_val)

    def _hold_out_of_train(self, count: int) -> Iterator[Activations]:
        shares = [min(p.held.share, p.most / (p.held.total + count), p.largest_share) for p in self._purposes]
        wanted, reference = round_at_random(sum(shares) * count, self._random), None
        for rows in self._hold_out.finish(wanted, self._known):
            # A few rows are too little evidence for the hold-out to find the duplicates among them.
            if (held := self._hold_out.held) is not None and len(held) and reference is None:
                reference = Reference([*self._earlier, self._compact(held)])
            yield from self._without_duplicates(rows, reference, spared=self._new_classes())
        self.left_out += self._hold_out.left_out
        held = self._hold_out.held
        if held is not None and len(held) and (repeats := self._repeats(held)).any():
            self.repeated_share = float(repeats.mean())
            yield held[repeats]
            held = held[~repeats]
        self.held_from_train = 0 if held is None else len(held)
        rows = self._earlier[0][:0] if held is None or not len(held) else self._compact(held)
        for purpose, part, share in zip(self._purposes, dealt(rows, shares, self._random), shares, strict=True):
            self.held.append(purpose.joined(HeldRows(part, share * self._hold_out.reached, count), self._random))

    def _new_classes(self) -> set[Any]:
        """Returns the new labels that no held row has, which must be learned even from a duplicate."""
        held = set() if self._hold_out.held is None else set(labels_of(self._hold_out.held))
        return self._hold_out.label_counts.keys() - held - set(self._known)

    def _divide_val(self, val: Activations, count: int, by_val: bool) -> None:
        assert self._reference is not None
        is_copy, twins = self._reference.matches(val, exactly=True)
        repeated = [
            bool(is_copy.any()) and self._share_within(rows, val) >= _MOST_OF_THE_EARLIER for rows in self._earlier
        ]
        # Unless it is for all the data, a class that this train lacks would give the earlier data more than its share.
        absent = np.setdiff1d(codes_of(self._known), codes_of(self._hold_out.label_counts))
        fresh = val[~is_copy & (by_val or repeated[0] or ~np.isin(np.asarray(val.labels), absent))]
        first = self._purposes[0].held
        self.used_val, stands_for = (val, count + first.total) if repeated[0] else (fresh, count)
        self.weight_in_val = count / max(stands_for, 1)
        self._check_coverage(self.used_val, stands_for)

        weights = [min(purpose.held.share, first.share) for purpose in self._purposes]
        owners = (twins >= len(first.rows)).astype(int)
        parts = dealt(fresh, weights, self._random)
        for number, (purpose, part) in enumerate(zip(self._purposes, parts, strict=True)):
            total = purpose.held.total + count
            if repeated[0] and repeated[number]:
                whole = HeldRows.of([val[is_copy & (owners == number)], part], total)
                self.held.append(whole.at_most(purpose.most, self._random))
            elif count:
                share = len(fresh) / count * weights[number] / sum(weights)
                self.held.append(purpose.joined(HeldRows(part, share, count), self._random))
            else:
                self.held.append(purpose.held)

    @staticmethod
    def _share_within(rows: Activations, others: Activations) -> float:
        return float(Reference([others]).matches(rows, exactly=True)[0].mean())

    def _check_coverage(self, val: Activations, stands_for: int) -> None:
        codes, new_codes = np.asarray(val.labels), codes_of(self._hold_out.label_counts)
        absent = np.array(list(self._hold_out.label_counts.values()))[~np.isin(new_codes, codes)]
        is_labelled_alike = np.isin(codes, np.r_[new_codes, codes_of(self._known)]).any()
        # Among many small classes some are always absent, so one of them must be large enough to be missed.
        if is_labelled_alike and len(absent) and len(val) * absent.max() >= _EXPECTED_IN_VAL * stands_for:
            self.uncovered_share = float(absent.sum() / self.rows_read)

    def _repeats(self, held: Activations) -> np.ndarray:
        if (nearest := self._nearest_learned(held)) is None:
            return np.zeros(len(held), bool)
        reference = Reference([*self._earlier, self._compact(held)])
        return reference.are_duplicates(held, nearest, self._purposes[0].held.total)

    def _without_duplicates(
        self, rows: Activations, reference: Reference | None, spared: Collection[Any] = ()
    ) -> list[Activations]:
        if reference is None:
            return [rows]
        matches = reference.matches(rows)[0]
        if not matches.any():
            return [rows]
        matches &= np.array([label not in spared for label in labels_of(rows)])
        self.left_out += int(matches.sum())
        return [] if matches.all() else [rows[~matches]]
