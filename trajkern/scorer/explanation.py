"""Why one image scored as it did."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from PIL.Image import Image

from trajkern.core.activations import Activations
from trajkern.core.plotting import literal, new_figure
from trajkern.detectors import Batch, Detector
from trajkern.detectors.statistics.bank import FeatureBank
from trajkern.detectors.statistics.routes import Transitions
from trajkern.pipeline.calibration import Calibration
from trajkern.pipeline.origins import ExplanationData, find_component, surprise_terms

_TAIL = 0.025


class Transition(NamedTuple):
    """The step into `block`. `low` to `high` holds 95% of ID images, or with n < 39 to calibrate, (n − 1)/(n + 1)."""

    block: str
    surprise: float
    low: float
    median: float
    high: float
    p_value: float
    """The share of ID images expected to be this surprising here, or more."""

    @property
    def surprising(self) -> bool:
        return self.surprise > self.high


class Neighbour(NamedTuple):
    position: int
    """Its place among the images that `train` gave to `fit`, from 0."""
    label: Any
    name: str | None
    """From batches of (inputs, labels, names)."""
    distance: float
    """Squared, between features of unit length."""


@dataclass(frozen=True)
class Explanation:
    """`transitions` is empty for a detector without a trajectory, and `neighbours` for one without a bank."""

    label: Any
    score: float
    p_value: float
    is_ood: bool
    transitions: list[Transition]
    neighbours: list[Neighbour]

    def __str__(self) -> str:
        lines = [self._verdict()]
        if self.transitions:
            width = max(len(each.block) for each in self.transitions)
            lines += ["", f"{'Into':<{width}}   Surprise   ID range"]
            lines += [
                f"{t.block:<{width}} {t.surprise:10.4g}   {t.low:.4g} to {t.high:.4g}" + t.surprising * "   surprising"
                for t in self.transitions
            ]
        if self.neighbours:
            lines += ["", "Nearest training images, by distance"]
            lines += [
                f"{n.distance:.3f}  {n.name or f'number {n.position}'}" + (n.label is not None) * f" ({n.label})"
                for n in self.neighbours
            ]
        return "\n".join(lines)

    def plot(self, image: Image | None = None, neighbours: Sequence[Image | None] = ()) -> Any:
        """A matplotlib `Figure`. A scorer keeps no pixels: pass the image and its neighbours to have them shown."""
        pictures = [] if image is None else [("This image", image)]
        for each, picture in zip(self.neighbours, neighbours, strict=False):
            if picture is not None:
                pictures.append((("" if each.label is None else f"{each.label}\n") + f"{each.distance:.3f}", picture))
        heights = [3.4] * bool(self.transitions) + [1.9] * bool(pictures)
        if not heights:
            raise ValueError("there is nothing to plot: this detector has no trajectory, so pass the images")
        figure = new_figure(9, sum(heights) + 0.4)
        figure.suptitle(literal(self._verdict()))
        panels = figure.subfigures(len(heights), squeeze=False, height_ratios=heights)[:, 0]
        if self.transitions:
            self._plot_transitions(panels[0].subplots())
        if pictures:
            row = panels[-1].subplots(1, len(pictures), squeeze=False)[0]
            for axes, (title, picture) in zip(row, pictures, strict=True):
                axes.imshow(picture)
                axes.set_title(literal(title), fontsize="small")
                axes.set_axis_off()
        return figure

    def _plot_transitions(self, axes: Any) -> None:
        blocks, surprise, low, median, high, _ = zip(*self.transitions, strict=True)
        places = range(len(blocks))
        axes.errorbar(
            places,
            median,
            torch.tensor([low, high]).sub(torch.tensor(median)).abs(),
            fmt="_",
            color="0.6",
            elinewidth=7,
            label="ID range",
        )
        colours = ["tab:red" if each.surprising else "tab:blue" for each in self.transitions]
        axes.scatter(places, surprise, c=colours, zorder=3, label="This image")
        axes.set_xticks(places, map(literal, blocks), rotation=40, horizontalalignment="right")
        axes.set(yscale="log", ylabel="Surprise")
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1))

    def _verdict(self) -> str:
        label = "" if self.label is None else f", predicted as {self.label}"
        return f"{'Flagged as OOD' if self.is_ood else 'Not flagged'}: p = {self.p_value:.3g}{label}"


def transitions_of(
    detector: Detector, evidence: ExplanationData, acts: Activations, layers: list[str]
) -> list[Transition]:
    if (part := find_component(detector, Transitions)) is None:
        return []
    result = []
    for block, term, seen in zip(
        layers[1:], surprise_terms(part, acts)[0], evidence.tensors["surprise"].T, strict=True
    ):
        # Order statistics, since interpolated quantiles of a few rows would call too much surprising.
        ordered, outside = seen.sort().values, max(1, int(_TAIL * (len(seen) + 1)))
        low, median, high = ordered[[outside - 1, len(seen) // 2, len(seen) - outside]].tolist()
        p_value = Calibration(-seen).p_value(-term[None])
        result.append(Transition(block, float(term), low, median, high, float(p_value)))
    return result


def neighbours_of(detector: Detector, evidence: ExplanationData, acts: Activations, count: int) -> list[Neighbour]:
    if (bank := find_component(detector, FeatureBank)) is None:
        return []
    distances, rows = bank.op.topk(Batch(acts).unit_features.float(), min(count, len(bank.op)))
    return [
        Neighbour(*evidence.origin(row), far) for far, row in zip(distances[0].tolist(), rows[0].tolist(), strict=True)
    ]
