"""Keeps what the page of `trajkern score` shows while the batches go by, and writes it."""

import math
import warnings
from array import array
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from trajkern.cli.report.page import MOST_STRIPS, NEIGHBOURS, Item, Section, Strip, write_report
from trajkern.core.errors import MissingInputError
from trajkern.core.paths import shown_path
from trajkern.scorer import Scorer, ScorerOutput


class _Kept(NamedTuple):
    score: float
    p_value: float
    is_ood: bool
    item: Item
    inputs: Any
    heat_map: torch.Tensor | None


class ScoreReport:
    """This class keeps five bytes for each input, and the inputs themselves only of the lowest scores."""

    def __init__(self) -> None:
        self._scores, self._flags = array("f"), array("B")
        self._lowest: list[_Kept] = []

    def add(self, identities: Sequence[Sequence[Any]], inputs: Any, out: ScorerOutput) -> None:
        """Takes a batch. `identities` is a column of paths, or one of indices and any of names."""
        self._scores.extend(scores := out.score.tolist())
        self._flags.extend(flags := out.is_ood.tolist())
        # Beside a heat map, the class of a backbone's own head, such as ImageNet's 549, would only puzzle.
        labels = None if out.label is None or out.heat_map is not None else out.label.tolist()
        for row in out.score.argsort(stable=True)[:MOST_STRIPS].tolist():
            if len(self._lowest) == MOST_STRIPS and scores[row] >= self._lowest[-1].score:
                break
            key, *names = (column[row] for column in identities)
            label = None if labels is None else labels[row]
            item = Item(key, label, key) if isinstance(key, Path) else Item(vector_name(key, *names), label)
            # A view would keep its whole batch.
            copy = inputs[row].clone() if isinstance(inputs, torch.Tensor) else np.array(inputs[row : row + 1])[0]
            heat_map = None if out.heat_map is None else out.heat_map[row].to("cpu", copy=True)
            self._lowest.append(_Kept(scores[row], float(out.p_value[row]), flags[row], item, copy, heat_map))
            self._lowest = sorted(self._lowest, key=lambda kept: kept.score)[:MOST_STRIPS]

    def write(self, path: Path, title: str, summary: Sequence[str], cautions: Sequence[str], scorer: Scorer) -> None:
        strips, threshold = [], scorer.heat_threshold
        for kept in self._lowest:
            note = f"{'Flagged' if kept.is_ood else 'Not flagged'}, p = {kept.p_value:.3g}, score {kept.score:.3g}"
            if kept.heat_map is None or threshold is None:
                others = _nearest_known(scorer, kept)
            else:
                others = [Item("Heat map", None, kept.item.image, (kept.heat_map, threshold))]
            strips.append(Strip(note, kept.item, others, kept.is_ood))
        text = "The lowest score comes first, with its predicted class. " + (
            "Each is beside the nearest that the scorer was fitted on."
            if any(strip.others for strip in strips)
            else "No nearest known ones can be shown: that takes a detector that keeps its training features."
        )
        if threshold is not None:
            text = "The lowest score comes first, beside its heat map. A red line surrounds what is over the threshold."
        scores, flags = torch.from_numpy(np.array(self._scores)), torch.from_numpy(np.array(self._flags, bool))
        section = Section("unusual", "Most unusual", text, strips, int(flags.sum()))
        write_report(path, title, summary, cautions, [section], scores, flags, scorer.image_scale)


def vector_name(index: int, name: str | None = None) -> str:
    return f"{name} (row {index})" if name else f"row {index}"


def _nearest_known(scorer: Scorer, kept: _Kept) -> list[Item]:
    if not math.isfinite(kept.score):
        return []
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # scoring has said them
            neighbours = scorer.explain(kept.inputs[None], NEIGHBOURS).neighbours
    except MissingInputError:
        return []
    return [
        Item(shown_path(each.name), each.label, Path(each.name))
        if kept.item.image and each.name
        else Item(vector_name(each.position, each.name), each.label)
        for each in neighbours
    ]
