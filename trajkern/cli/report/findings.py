"""Chooses the findings of an audit that its page shows."""

from collections.abc import Callable

from torch import Tensor

from trajkern.auditing import Audit
from trajkern.cli.report.page import MOST_STRIPS, NEIGHBOURS, Item, Section, Strip

_MOST_COPIES = 5

ItemAt = Callable[[int], Item]


def sections_of(found: Audit, item: ItemAt, other_item: ItemAt | None) -> list[Section]:
    sections = [_unusual(found, item), _duplicates(found, item)]
    if found.label_score is not None and found.suggested_label is not None:
        rows, suggested = _lowest(found.label_score, found.is_mislabelled), found.suggested_label
        strips = [
            Strip(f"Suggested: {suggested[row : row + 1].tolist()[0]}", item(row), _nearest(found, row, item), True)
            for row in rows
        ]
        text = "Each is beside its nearest others, with the least likely label first."
        sections.append(Section("labels", "Likely wrong labels", text, strips, int(found.is_mislabelled.sum())))
    if found.duplicate_in_other is not None and other_item is not None:
        matches = found.duplicate_in_other
        shared = (matches >= 0).nonzero()[:, 0]
        strips = [Strip("In both", item(row), [other_item(int(matches[row]))]) for row in shared[:MOST_STRIPS].tolist()]
        text = "Each is beside its duplicate in the other set."
        sections.append(Section("overlap", "Also in the other set", text, strips, len(shared)))
    return sections


def _unusual(found: Audit, item: ItemAt) -> Section:
    strips = []
    for row in _lowest(found.score, found.duplicate_of < 0):
        is_outlier = bool(found.is_outlier[row])
        note = f"{'Outlier' if is_outlier else 'Not flagged'}, score {float(found.score[row]):.3g}"
        strips.append(Strip(note, item(row), _nearest(found, row, item), is_outlier))
    text = "Each is beside its nearest others, with the lowest score first. A group of duplicates is shown once."
    return Section("unusual", "Most unusual", text, strips, int(found.is_outlier.sum()))


def _duplicates(found: Audit, item: ItemAt) -> Section:
    groups, strips = found.duplicate_groups, []
    for group in groups[:MOST_STRIPS]:
        first, *others = map(item, group[: 1 + _MOST_COPIES].tolist())
        strips.append(Strip(f"Group of {len(group):,}", first, others, more=len(group) - 1 - len(others)))
    text = "The largest group comes first. A copy that was much shrunk or compressed may be missed."
    return Section("duplicates", "Duplicates", text, strips, len(groups))


def _lowest(scores: Tensor, among: Tensor) -> list[int]:
    rows = among.nonzero()[:, 0]
    return rows[scores[rows].argsort(stable=True)[:MOST_STRIPS]].tolist()


def _nearest(found: Audit, row: int, item: ItemAt) -> list[Item]:
    return [item(other) for other in found.neighbours[row, :NEIGHBOURS].tolist() if other >= 0]
