"""Teaches a fitted detector more rows."""

from dataclasses import replace
from functools import partial
from itertools import chain

from trajkern.core.cautions import PARTIAL_FIT, caution
from trajkern.core.errors import NotUpdatableError, UnsuitableDataWarning
from trajkern.core.progress import progress_bar
from trajkern.core.seeds import SeedStream
from trajkern.detectors.framework.batch import Layout, check_layout
from trajkern.detectors.framework.chunks import Data, checked_chunks
from trajkern.detectors.framework.component import Component, ComponentType
from trajkern.detectors.framework.fit_state import FitState, obstacle_to_updating, val_purpose
from trajkern.detectors.framework.fitting import Fitting
from trajkern.detectors.framework.graph import all_components
from trajkern.detectors.framework.learner import Learner, check_label_types, compacted_like, nearest_learned
from trajkern.detectors.framework.optional_logits import OptionalLogits
from trajkern.splitting.duplicates import NOTABLE_SHARE
from trajkern.splitting.held_rows import labels_of
from trajkern.splitting.update import UpdateSplit


def check_updatable(detector: Component, name: str, action: str = "go on learning") -> None:
    if (obstacle := obstacle_to_updating(detector)) is not None:
        raise NotUpdatableError(
            f"{name} cannot {action}, because {obstacle}: call fit once with all the rows, "
            "or use a detector that can, such as default, knn or mdspp"
        )


def warn_of_left_out(split: UpdateSplit) -> None:
    if split.left_out > NOTABLE_SHARE * split.rows_read:
        caution(
            f"{split.left_out:,} of {split.rows_read:,} new samples were not learned, because they duplicate samples "
            "that are held out. If they were passed before, leave them out of the next update",
            UnsuitableDataWarning,
            until=[PARTIAL_FIT],
        )


def updated(
    detector: ComponentType, earlier: FitState, layout: Layout, train: Data, val: Data | None, fitting: Fitting
) -> tuple[ComponentType, FitState]:
    """Returns new components that have learned `train` too, and their state. `layout` is that of the earlier fit."""
    components = all_components([detector])
    needs = {need for component in components for need in component.requirements()}
    optional = {field for component in components for field in component.optional}
    logits = OptionalLogits("logits" in optional - needs, may_drop=False)
    train, val = logits.mended(train), None if val is None else logits.mended(val)
    held = earlier.val
    compact = partial(compacted_like, detector, held.rows) if held else lambda rows: rows

    val_chunks = None
    if held and val is not None:
        val_chunks = [compact(chunk) for chunk in checked_chunks(val, "val", needs - {"labels"}, optional)]
    elif held and earlier.by_val:
        raise ValueError("this detector learns only from val, which its fit was given: pass a val for the new data")
    chunks = checked_chunks(train, "train", needs, optional)
    check_layout(first := next(chunks), layout)
    compact(first[:1])  # refuses rows that lack a field, before any work
    check_label_types(earlier.labels, labels_of(first))

    learner = Learner(detector, earlier, first, fitting)
    seed = earlier.seed, SeedStream.UPDATE, held.total if held else 0
    purposes = [val_purpose(held)] if held else []
    split = UpdateSplit(purposes, val_chunks, compact, partial(nearest_learned, detector), earlier.labels, seed)
    with progress_bar("Fitting", " rows", fitting.progress) as bar:
        for rows in split.rest(chain([first], chunks), by_val=earlier.by_val):
            learner.add(rows)
            bar.update(len(rows))
    warn_of_left_out(split)
    held = split.held[0] if held else None
    return learner.root, replace(learner.finish(held.rows if held else None), val=held, by_val=earlier.by_val)
