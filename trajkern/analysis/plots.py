"""Draws the results of the analysis."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from trajkern.analysis.prediction import Continuity
from trajkern.analysis.profiles import Profile
from trajkern.core.plotting import literal, new_figure

MEASUREMENTS = {
    "movement": "Movement",
    "deformation": "Relational deformation",
    "prototype_gain": "Prototype-accuracy gain",
    "residual_share": "Within-class residual share",
}
CONDITIONS = {
    "matched": "Matched",
    "shuffled": "Identity-shuffled",
    "history": "With history",
    "shuffled_history": "With shuffled history",
    "reverse": "Reverse",
    "permuted": "Permuted layers",
    "gru": "GRU",
    "gru_reverse": "GRU, reverse",
}


def plot_profiles(profiles: Profile | Mapping[str, Profile]) -> Any:
    """Draws the four measurements of each block.

    Args:
        profiles: A result of `profile`, or several by name, each of which gets a line.

    Returns:
        A matplotlib `Figure`.

    Raises:
        ModuleNotFoundError: matplotlib is not installed.
    """
    profiles = {"": profiles} if isinstance(profiles, Profile) else profiles
    figure = new_figure(9, 5.5)
    for axes, (field, title) in zip(figure.subplots(2, 2, sharex=True).flat, MEASUREMENTS.items(), strict=True):
        for name, profile in profiles.items():
            values, projected = getattr(profile, field).numpy(), profile.projected.numpy()
            blocks = np.arange(2, len(values) + 2)
            (line,) = axes.plot(blocks, values, "o-", label=literal(name))
            axes.plot(blocks[projected], values[projected], "o", color=line.get_color(), markerfacecolor="white")
        axes.set_title(title)
        axes.locator_params(axis="x", integer=True)
    hollow = any(profile.projected.any() for profile in profiles.values())
    figure.supxlabel("Block" + hollow * " (hollow where the width changes)")
    if any(profiles):
        figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=4)
    return figure


def plot_continuity(results: Continuity | Mapping[str, Continuity]) -> Any:
    """Draws the R² of each condition of the continuity test, and its decay with distance.

    Args:
        results: A result of `continuity`, or several by name, each of which gets a colour.

    Returns:
        A matplotlib `Figure`.

    Raises:
        ModuleNotFoundError: matplotlib is not installed.
    """
    results = {"": results} if isinstance(results, Continuity) else results
    figure = new_figure(9, 3.8)
    conditions, decay = figure.subplots(1, 2, width_ratios=(3, 2))
    places, height = np.arange(len(CONDITIONS)), 0.8 / len(results)
    for number, (name, result) in enumerate(results.items()):
        values = [getattr(result, field) for field in CONDITIONS]
        conditions.barh(places - 0.4 + number * height, values, height, align="edge", label=literal(name))
        decay.plot(range(1, len(result.by_distance) + 1), result.by_distance, "o-")
    conditions.set_yticks(places, CONDITIONS.values())
    conditions.invert_yaxis()
    conditions.set(xlabel="Held-out R²", title="Predicting the next residual")
    decay.set(xlabel="Blocks ahead", ylabel="Held-out R²", title="Decay with distance")
    decay.locator_params(axis="x", integer=True)
    if any(results):
        figure.legend(loc="outside upper center", ncols=4)
    return figure
