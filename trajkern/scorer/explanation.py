"""Explains why one image scored as it did."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from PIL.Image import Image, new

from trajkern.core.activations import Activations
from trajkern.core.overlays import overlay
from trajkern.core.paths import shown_path
from trajkern.core.plotting import literal, new_figure
from trajkern.detectors import Batch, Detector
from trajkern.detectors.statistics.bank import FeatureBank
from trajkern.models.inputs import Inputs
from trajkern.pipeline.calibration import Calibration
from trajkern.pipeline.origins import ExplanationData, find_component, find_transitions, surprise_terms
from trajkern.scorer.state import State

_TAIL = 0.025


class Transition(NamedTuple):
    """A transition is the step into `block`, with this image's surprise beside that of ID images.

    The range from `low` to `high` holds 95% of ID images, or (n − 1)/(n + 1) of them if only n < 39 calibrated it.
    """

    block: str
    surprise: float
    low: float
    median: float
    high: float
    p_value: float
    """This is the share of ID images expected to be this surprising here, or more."""

    @property
    def surprising(self) -> bool:
        return self.surprise > self.high


class Neighbour(NamedTuple):
    """A neighbour is a training image whose features are close to those of the explained image.

    Attributes:
        position: Its place among the images that `train` gave to `fit`, from 0.
        label: Its label, if `train` had labels.
        name: Its name, if `train` gave batches of (inputs, labels, names).
        distance: The squared distance between the two images' features, at unit length unless they are narrow.
    """

    position: int
    label: Any
    name: str | None
    distance: float


@dataclass(frozen=True)
class Explanation:
    """An explanation shows where one image's path is surprising, and which training images are nearest to it.

    `Scorer.explain` returns it, and printing it gives a table.

    Attributes:
        label: The predicted label, or None if there are no logits.
        score: The score, which is higher for in-distribution (ID) images.
        p_value: The share of ID images that is expected to score this low or lower.
        is_ood: Whether the image is flagged.
        transitions: The surprise at each step between blocks. It is empty for a detector without a trajectory.
        neighbours: The nearest training images, nearest first. It is empty for a detector without a bank.
        rows_are: What the table calls the training rows.
        heat_map: The (H, W) heat map on the CPU, if the detector is `patches`.
        heat_threshold: The heat above which a pixel is marked.

    Examples:
        >>> print(Explanation("oak", -0.4, 0.01, True, [], [Neighbour(17, "elm", "elm/3.png", 0.25)]))
        Flagged as OOD: p = 0.01, predicted as oak
        <BLANKLINE>
        Nearest training images, by distance
        0.250  elm/3.png (elm)
    """

    label: Any
    score: float
    p_value: float
    is_ood: bool
    transitions: list[Transition]
    neighbours: list[Neighbour]
    rows_are: str = field(default="images", repr=False)
    heat_map: torch.Tensor | None = field(default=None, repr=False, compare=False)
    heat_threshold: float | None = field(default=None, repr=False)

    def __str__(self) -> str:
        lines = [self._verdict()]
        if self.heat_map is not None and self.heat_threshold is not None:
            (height, width), peak = self.heat_map.shape, float(self.heat_map.max())
            row, column = divmod(int(self.heat_map.argmax()), width)
            marked = int((self.heat_map > self.heat_threshold).sum())
            lines += [
                "",
                f"The heat peaks at {peak / self.heat_threshold:.3g} times the threshold, {(row + 0.5) / height:.0%} "
                f"of the way down and {(column + 0.5) / width:.0%} across.",
                f"Marked: {marked:,} of {height * width:,} pixels.",
            ]
        if self.transitions:
            width = max(len(each.block) for each in self.transitions)
            lines += ["", f"{'Into':<{width}}   Surprise   ID range"]
            lines += [
                f"{t.block:<{width}} {t.surprise:10.4g}   {t.low:.4g} to {t.high:.4g}" + t.surprising * "   surprising"
                for t in self.transitions
            ]
        if self.neighbours:
            lines += ["", f"Nearest training {self.rows_are}, by distance"]
            for each in self.neighbours:
                name = each.name or f"number {each.position}"
                name = shown_path(name) if self.rows_are == "images" else name
                lines.append(f"{each.distance:.3f}  {name}" + (each.label is not None) * f" ({each.label})")
        return "\n".join(lines)

    def plot(self, image: Image | None = None, neighbours: Sequence[Image | None] = ()) -> Any:
        """Draws the transitions or the heat map, and any pictures that are passed, since a scorer keeps no pixels.

        Args:
            image: The explained image. A heat map is stretched over the whole of it, so crop it as the input was.
            neighbours: The picture of each neighbour, or None to leave that one out.

        Returns:
            A matplotlib `Figure`.

        Raises:
            ImportError: matplotlib is not installed.
            ValueError: There are neither transitions nor pictures to draw.
        """
        pictures = [] if image is None else [("This image", image)]
        if self.heat_map is not None and self.heat_threshold is not None:
            height, width = self.heat_map.shape
            under = image or new("RGB", (width, height), "grey")
            pictures.append(("Heat map", overlay(under, self.heat_map, self.heat_threshold)))
        for each, picture in zip(self.neighbours, neighbours, strict=False):
            if picture is not None:
                label = "" if each.label is None else f"{each.label}\n"
                pictures.append((f"{label}distance {each.distance:.3f}", picture))
        heights = [3.4] * bool(self.transitions) + [1.9 if self.heat_map is None else 4.2] * bool(pictures)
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


def fitted_rank(state: State, inputs: Inputs) -> int | None:
    """Returns the number of axes that the main input had in the fit. The first releases did not keep it."""
    profile = state.inputs.profiles.get(next(iter(inputs.tensors))) if state.inputs else None
    return None if profile is None else 1 + len(profile.shape)


def as_batch_of_one(inputs: Inputs, rank: int | None) -> Inputs:
    """Gives one input a batch axis if it has none. `rank` is the number of axes of a batch, where that is known."""
    axes = inputs.main.ndim
    if axes in (1, 3) if rank is None else axes == rank - 1:
        inputs = inputs.map(lambda tensor: tensor[None])
    if inputs.main.shape[:1] != (1,):
        raise ValueError(
            f"explain takes one image or other input, or a batch of one, not the shape {tuple(inputs.main.shape)}"
        )
    return inputs


def transitions_of(detector: Detector, data: ExplanationData, acts: Activations, layers: list[str]) -> list[Transition]:
    if (component := find_transitions(detector)) is None:
        return []
    result = []
    for block, term, seen in zip(
        layers[1:], surprise_terms(component, acts)[0], data.tensors["surprise"].T, strict=True
    ):
        # Order statistics, since interpolated quantiles of a few rows would call too much surprising.
        ordered, outside = seen.sort().values, max(1, int(_TAIL * (len(seen) + 1)))
        low, median, high = ordered[[outside - 1, len(seen) // 2, len(seen) - outside]].tolist()
        p_value = Calibration(-seen).p_value(-term[None])
        result.append(Transition(block, float(term), low, median, high, float(p_value)))
    return result


def neighbours_of(detector: Detector, data: ExplanationData, acts: Activations, count: int) -> list[Neighbour]:
    if (bank := find_component(detector, FeatureBank)) is None:
        return []
    distances, rows = bank.op.topk(bank.rows_of(Batch(acts)), min(count, len(bank.op)))
    return [Neighbour(*data.origin(row), far) for far, row in zip(distances[0].tolist(), rows[0].tolist(), strict=True)]
