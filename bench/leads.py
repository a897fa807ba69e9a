"""Scores one case with many detectors, and prints how far `default` is ahead of the best of the others."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tables import Row, mean, print_table

import trajkern
from trajkern import Activations


def results(
    names: Sequence[str],
    train: Activations,
    test: Activations,
    outside: Mapping[str, list[Activations]],
    **options: Any,
) -> Iterator[Row]:
    """`outside` maps "near" and "far" to their OOD sets. All the detectors are fitted on the same rows."""
    detectors = [trajkern.create_detector(name) for name in names]
    trajkern.fit_together(detectors, train, **options)
    id_scores = trajkern.score_together(detectors, test)
    for category, sets in outside.items():
        for acts in sets:
            for name, *scores in zip(names, id_scores, trajkern.score_together(detectors, acts), strict=True):
                result = trajkern.metrics.evaluate(*scores)
                yield {"detector": name, "category": category, "auroc": 100 * result.auroc, "fpr95": 100 * result.fpr95}


def print_leads(title: str, rows: list[Row], singles: Sequence[str]) -> None:
    columns = [(category, metric) for category in ("near", "far") for metric in ("auroc", "fpr95")]
    table = {
        name: [mean(rows, metric, detector=name, category=category) for category, metric in columns]
        for name in dict.fromkeys(row["detector"] for row in rows)
    }
    lines = [[f"`{name}`", *cells] for name, cells in sorted(table.items(), key=lambda item: -item[1][0])]
    print_table(title, ["Detector", "Near AUROC", "Near FPR95", "Far AUROC", "Far FPR95"], lines)
    for category, column in (("near", 0), ("far", 2)):
        lead, best = min((table["default"][column] - table[name][column], name) for name in singles)
        print(f"{category} AUROC: {lead:+.2f} over {best}")
