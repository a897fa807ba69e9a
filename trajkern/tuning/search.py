"""Grid search over settings and detectors. All candidates are fitted together, so they share what they can."""

from collections.abc import Iterable, Sequence
from dataclasses import fields
from typing import Any

from torch import nn

from trajkern.core.checks import check_choice, check_seed
from trajkern.core.errors import MissingInputError
from trajkern.core.metrics import Metrics
from trajkern.core.sampling import Reservoir
from trajkern.core.seeds import SeedStream
from trajkern.detectors import Detector, list_detectors, score_together
from trajkern.pipeline.candidates import Candidate, Grid, candidates_of
from trajkern.pipeline.head import HeadChooser
from trajkern.pipeline.select import best_of_each_family, fit_candidates, rank_candidates
from trajkern.tuning.data import from_activations, from_images
from trajkern.tuning.result import SearchResult, Trial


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
    """Try each point of a grid, and keep the one that separates `id_val` from `ood_val` best. Never pass test data.

    The three sets are activations, or with `model`, batches of images. `id_val` is also the detector's `val`.

    Args:
        detector: a name, or a detector, which keeps the settings that are not searched.
        grid: the values of each setting; by default the detector's `search_space`.
        metric: a field of `metrics.Metrics`.
        options: `seed` and `progress`; for activations, `head` and `final_norm`, as in `Detector.fit`;
            for images, `model`, `layers` and `fit_head`, as in `Scorer`.
    """
    return _search(candidates_of(detector, grid, 0), (train, id_val, ood_val), metric, ranking=False, **options)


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
    """`tune` for many detectors at once, by default all, with one trial for each. Without `tuned`, no grid is searched.

    A detector that lacks an input is skipped. Detectors that fit on `val` get half of `id_val`, and all are judged
    on the other half, so that none is favoured by having seen it.
    """
    detectors = list_detectors() if detectors is None else detectors
    chosen = [detectors] if isinstance(detectors, str | Detector) else list(detectors)
    if not chosen:
        raise ValueError("there are no detectors to rank")
    candidates = [c for family, each in enumerate(chosen) for c in candidates_of(each, None if tuned else {}, family)]
    return _search(candidates, (train, id_val, ood_val), metric, ranking=True, **options)


def _search(
    candidates: Sequence[Candidate],
    data: tuple[Any, Any, Any],
    metric: str,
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

    lacking = {c: _lack(c.detector, missing) for c in candidates if (missing := sets.lacks(c.detector))}
    skipped = _labelled(lacking, candidates)
    if not (candidates := [candidate for candidate in candidates if candidate not in lacking]):
        raise MissingInputError(_reasons(skipped))
    val = judged = sets.id_val
    if ranking and any("val" in candidate.detector.inputs for candidate in candidates):
        halves = Reservoir(len(val), (seed, SeedStream.RANKING_HALVES), cover=True)
        halves.add(val)
        val, judged = halves.split(len(val) // 2)

    fitted, errors = fit_candidates(candidates, sets.train, val, sets.head, sets.final_norm, seed, progress)
    skipped |= {candidate.label: str(error) for candidate, error in errors.items()}
    if not fitted:
        raise type(next(iter(errors.values())))(_reasons(skipped))

    id_scores, ood_scores = (score_together([c.detector for c in fitted], acts) for acts in (judged, sets.ood_val))
    ranked = rank_candidates(fitted, id_scores, ood_scores, metric)
    listed = best_of_each_family(ranked) if ranking else list(ranked)
    trials = [Trial(candidate.detector.name, candidate.settings, ranked[candidate]) for candidate in listed]
    return SearchResult(listed[0].detector, trials, skipped, sets.fitted_head)


def _labelled(reasons: dict[Candidate, str], candidates: Sequence[Candidate]) -> dict[str, str]:
    """One entry under its name stands for a detector of which nothing is left."""
    left = {candidate.detector.name for candidate in candidates if candidate not in reasons}
    return {c.label if c.detector.name in left else c.detector.name: reason for c, reason in reasons.items()}


def _lack(detector: Detector, missing: list[str]) -> str:
    if {reading.key for reading in detector.readings} >= set(missing):
        return "it needs the images: pass batches of them, with model="
    return f"the data has no {' and no '.join(missing)}"


def _reasons(skipped: dict[str, str]) -> str:
    return "nothing could be tried. " + "; ".join(f"{name}: {reason}" for name, reason in skipped.items())
