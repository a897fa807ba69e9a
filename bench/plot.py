"""Draws how many times slower than trajkern each peer is."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure

MARKERS = {"faiss": "o", "Panorama": "v", "NumPy": "s", "eager": "^", "torch.compile": "D"}


def draw(seconds: Mapping[str, Mapping[str, float]], ours: str, path: Path) -> None:
    rows = {work: times for work, times in seconds.items() if ours in times and times.keys() & MARKERS}
    figure = Figure(figsize=(10, 1.2 + 0.32 * len(rows)), layout="constrained")
    axes = figure.subplots()
    leads = [
        min(time for name, time in times.items() if not name.startswith(ours)) / times[ours] for times in rows.values()
    ]
    bars = axes.barh(list(rows), [lead - 1 for lead in leads], left=1, height=0.6, color="#d5e3f0")
    axes.bar_label(bars, [f"{lead:.1f}×" for lead in leads], label_type="center", fontsize=8)
    for peer, marker in MARKERS.items():
        points = [(times[peer] / times[ours], work) for work, times in rows.items() if peer in times]
        if points:
            axes.scatter(*zip(*points, strict=True), marker=marker, s=22, label=peer, zorder=2)
    axes.set_xscale("log")
    axes.set_xticks(ticks := [1, 2, 3, 5, 10, 20], [f"{tick}×" for tick in ticks])
    axes.set_xlabel(f"The peer's time over {ours}'s. A bar ends at the fastest peer.")
    axes.minorticks_off()
    axes.invert_yaxis()
    figure.legend(loc="outside upper right", ncols=len(MARKERS), frameon=False)
    figure.savefig(path, dpi=110)
