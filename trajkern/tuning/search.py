"""Searches grids of settings and detectors. All candidates are fitted together, so they share what they can."""

from collections.abc import Iterable, Sequence
from dataclasses import fields
from typing import Any

from torch import nn

from trajkern.core.activations import Activations, as_head
from trajkern.core.checks import check_choice, check_seed
from trajkern.core.errors import MissingInputError
from trajkern.core.metrics import Metrics
from trajkern.core.sampling import Reservoir
from trajkern.core.seeds import SeedStream
from trajkern.detectors import Detector, list_detectors, score_together
from trajkern.detectors.framework.fitting import MAX_VAL_ROWS
from trajkern.pipeline.candidates import Candidate, Grid, candidates_of
from trajkern.pipeline.head import HeadChooser
from trajkern.pipeline.select import best_of_each_family, fit_candidates, rank_candidates
from trajkern.splitting.hold_out import HoldOut
from trajkern.tuning.data import Sets, from_activations, from_images
from trajkern.tuning.result import SearchResult, Trial

_MOST_CLASSES = 100
"""With more classes, the default ranking leaves out the two detectors that would take most of its time or memory."""


def tune(
    detector: str | Detector,
    train: Any,
    id_val: Any,
    ood_val: Any,
    *,
    grid: Grid | None = None,
    metric: str = "auroc",
    **options: Any,
) -> SearchResult:
    """Tries each point of a grid, and keeps the one that best separates `id_val` from `ood_val`.

    The three sets are activations or, with the option `model`, batches of images. Never pass test data.

    Args:
        detector: A name, or a detector, which keeps the settings that are not searched.
        train: The in-distribution (ID) data to fit on, which is read once.
        id_val: Other ID data, which is also the detector's `val`.
        ood_val: Out-of-distribution data.
        grid: The values to try for each setting. By default they are the detector's `search_space`.
        metric: The field of `metrics.Metrics` to choose by.
        **options: `seed` and `progress`. Activations also take `head` and `final_norm`, as in `Detector.fit`.
            Images take `model`, `layers` and `fit_head`, as in `Scorer`.

    Returns:
        The best detector, fitted, and a trial for each point that could be tried.

    Raises:
        MissingInputError: No candidate has the inputs that it needs.
        TooLittleDataError: The data is too small for every candidate.
        TypeError: An option or a setting is unknown.
        ValueError: A set is empty, the metric is unknown, or the options do not suit the kind of data.

    Examples:
        >>> import torch
        >>> from trajkern import Activations
        >>> train, id_val = (Activations(torch.randn(rows, 8) + 3) for rows in (200, 50))
        >>> ood_val = Activations(torch.randn(50, 8) - 3)
        >>> result = tune("knn", train, id_val, ood_val, grid={"k": [5, 10]})
        >>> result.best.k, [trial.metrics.auroc for trial in result.trials]
        (5, [1.0, 1.0])
    """
    return _search(candidates_of(detector, grid, 0), (train, id_val, ood_val), metric, False, ranking=False, **options)


def rank_detectors(
    train: Any,
    id_val: Any,
    ood_val: Any,
    *,
    detectors: str | Detector | Iterable[str | Detector] | None = None,
    tuned: bool = True,
    metric: str = "auroc",
    **options: Any,
) -> SearchResult:
    """Tunes many detectors at once, and ranks them by how well they separate `id_val` from `ood_val`.

    A detector that lacks an input is skipped. If any detector fits on `val`, it gets half of `id_val`, and all are
    judged on the other half, so that none is favoured by having seen it.

    Args:
        train: The in-distribution (ID) data to fit on, as activations or images. It is read once.
        id_val: Other ID data.
        ood_val: Out-of-distribution data. Never pass test data.
        detectors: The names or detectors to rank. By default they are `list_detectors()`, less `weiper` and `gmm` if
            there are over 100 classes.
        tuned: Whether to search each detector's grid, rather than keep its settings.
        metric: The field of `metrics.Metrics` to rank by.
        **options: The options of `tune`.

    Returns:
        The best detector, fitted, and one trial for each detector that could be tried.

    Raises:
        MissingInputError: No candidate has the inputs that it needs.
        TooLittleDataError: The data is too small for every candidate.
        TypeError: An option or a setting is unknown.
        ValueError: A set or `detectors` is empty, the metric is unknown, or the options do not suit the kind of data.

    Examples:
        >>> import torch
        >>> from trajkern import Activations
        >>> train, id_val = (Activations(torch.randn(rows, 8) + 3) for rows in (200, 50))
        >>> ood_val = Activations(torch.randn(50, 8) - 3)
        >>> result = rank_detectors(train, id_val, ood_val, detectors=["knn", "msp"], tuned=False)
        >>> result.best.name, result.skipped
        ('knn', {'msp': 'the data has no logits'})
    """
    is_default = detectors is None
    detectors = list_detectors() if detectors is None else detectors
    chosen = [detectors] if isinstance(detectors, str | Detector) else list(detectors)
    if not chosen:
        raise ValueError("there are no detectors to rank")
    candidates = [c for family, each in enumerate(chosen) for c in candidates_of(each, None if tuned else {}, family)]
    return _search(candidates, (train, id_val, ood_val), metric, is_default, ranking=True, **options)


def _search(
    candidates: Sequence[Candidate],
    data: tuple[Any, Any, Any],
    metric: str,
    skips_costly: bool,
    /,
    *,
    ranking: bool,
    head: tuple[Any, Any] | None = None,
    final_norm: nn.LayerNorm | None = None,
    model: nn.Module | None = None,
    layers: Sequence[str] | None = None,
    fit_head: bool | None = None,
    seed: int = 0,
    progress: bool = True,
    **unknown: Any,
) -> SearchResult:
    if unknown:
        raise TypeError(f"there is no option {next(iter(unknown))!r}: give a detector's settings to create_detector")
    check_choice("metric", metric, tuple(field.name for field in fields(Metrics)))
    check_seed(seed)
    if (layers, fit_head) != (None, None) if model is None else head is not None or final_norm is not None:
        raise ValueError("head and final_norm go with activations; layers and fit_head go with model and images")
    if model is None:
        sets = from_activations(*data, head, final_norm)
    else:
        detectors = [candidate.detector for candidate in candidates]
        sets = from_images(model, layers, detectors, data, HeadChooser(fit_head, seed, progress), progress)

    costly = _costly(sets) if skips_costly else {}
    lacking = {c: costly[c.detector.name] for c in candidates if c.detector.name in costly}
    lacking |= {c: _lack(c.detector, missing, model) for c in candidates if (missing := sets.lacks(c.detector))}
    skipped = _labelled(lacking, candidates)
    if not (candidates := [candidate for candidate in candidates if candidate not in lacking]):
        raise MissingInputError(_reasons(skipped))
    val = judged = sets.id_val
    if halved := ranking and any("val" in candidate.detector.inputs for candidate in candidates):
        val, judged = _halves(val, seed)

    fitted, errors = fit_candidates(candidates, sets.train, val, sets.head, sets.final_norm, seed, progress)
    skipped |= {candidate.label: str(error) for candidate, error in errors.items()}
    if not fitted:
        raise type(next(iter(errors.values())))(_reasons(skipped))

    detectors, ood_val = [candidate.detector for candidate in fitted], sets.ood_val
    if sets.read_again and any(detector.reads_after_fit for detector in detectors):
        judged, ood_val = sets.read_again(detectors)
        judged = _halves(judged, seed)[1] if halved else judged
    id_scores, ood_scores = (score_together(detectors, acts) for acts in (judged, ood_val))
    ranked = rank_candidates(fitted, id_scores, ood_scores, metric)
    listed = best_of_each_family(ranked) if ranking else list(ranked)
    trials = [Trial(candidate.detector.name, candidate.settings, ranked[candidate]) for candidate in listed]
    return SearchResult(listed[0].detector, trials, skipped, sets.fitted_head)


def _halves(rows: Activations, seed: int) -> tuple[Activations, Activations]:
    """Returns rows for the detectors to fit on, which cover every class, and rows to judge them by."""
    stream = seed, SeedStream.RANKING_HALVES
    halves = Reservoir(len(rows), stream, cover=True)
    halves.add(rows)
    grouped = HoldOut(lambda count: count // 2, MAX_VAL_ROWS, stream).split_if_grouped(rows)
    return grouped or halves.split(len(rows) // 2)


def _labelled(reasons: dict[Candidate, str], candidates: Sequence[Candidate]) -> dict[str, str]:
    """Keys each reason by its candidate's label, or by the detector's name if all its candidates are skipped."""
    left = {candidate.detector.name for candidate in candidates if candidate not in reasons}
    return {c.label if c.detector.name in left else c.detector.name: reason for c, reason in reasons.items()}


def _costly(sets: Sets) -> dict[str, str]:
    """Returns the reason for each detector that is too costly to be ranked unless it is named."""
    outputs = 0 if sets.head is None else len(as_head(sets.head)[0])
    # One batch of a stream may show few of its classes, so the head stands in if id_val has no labels.
    seen = [len(set(acts.labels.tolist())) for acts in (sets.first, sets.id_val) if acts.labels is not None]
    classes = max([*seen, outputs if sets.id_val.labels is None else 0])
    costs = {
        "weiper": (outputs, "it runs 100 copies of a head with {:,} classes on every row"),
        "gmm": (classes, "it keeps a covariance for each of {:,} classes"),
    }
    return {
        name: f"{cost.format(count)}: name it in `detectors` to rank it"
        for name, (count, cost) in costs.items()
        if count > _MOST_CLASSES
    }


def _lack(detector: Detector, missing: list[str], model: nn.Module | None) -> str:
    if {reading.key for reading in detector.readings} >= set(missing):
        if model is not None and any(reading.reads_blocks for reading in detector.readings):
            return "it reads the model's blocks, and none is recorded"
        return "it needs the images: pass batches of them, with model="
    return f"the data has no {' and no '.join(missing)}"


def _reasons(skipped: dict[str, str]) -> str:
    return "nothing could be tried. " + "; ".join(f"{name}: {reason}" for name, reason in skipped.items())
