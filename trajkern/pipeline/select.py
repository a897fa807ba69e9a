"""The select stage fits the candidates of a grid search together, and orders them by a metric on validation data."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import nn

from trajkern.core.metrics import Metrics, evaluate
from trajkern.detectors.framework.chunks import Data
from trajkern.detectors.framework.detector_base import fit_each
from trajkern.pipeline.candidates import Candidate


def fit_candidates(
    candidates: Sequence[Candidate],
    train: Data,
    val: Data,
    head: tuple[Any, Any] | None,
    final_norm: nn.LayerNorm | None,
    seed: int,
    progress: bool,
) -> tuple[list[Candidate], dict[Candidate, ValueError]]:
    """Fits all candidates in one pass. Returns those to choose from, and the error of each that the data does not suit.

    The arguments after `candidates` are those of `Detector.fit`.
    """
    errors = fit_each([c.detector for c in candidates], train, val, head, final_norm, seed, progress, skip=True)
    return fitted_candidates(candidates), {c: errors[c.detector] for c in candidates if c.detector in errors}


def fitted_candidates(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Returns the candidates that are fitted. A fallback is among them only if no point of its grid is."""
    searched = {c.family for c in candidates if c.detector.fitted and not c.is_fallback}
    return [c for c in candidates if c.detector.fitted and not (c.is_fallback and c.family in searched)]


def rank_candidates(
    candidates: Sequence[Candidate], id_scores: Iterable[Any], ood_scores: Iterable[Any], metric: str = "auroc"
) -> dict[Candidate, Metrics]:
    """Returns the candidates with their metrics, best first, given each one's scores on ID and OOD validation data.

    As in OpenOOD, the first of equally good candidates wins.
    """
    results = zip(candidates, map(evaluate, id_scores, ood_scores), strict=True)
    sign = 1 if metric.startswith("fpr") else -1
    return dict(sorted(results, key=lambda result: sign * getattr(result[1], metric)))


def best_of_each_family(ranked: Iterable[Candidate]) -> list[Candidate]:
    """Returns the first candidate of each family, in the order given."""
    best: dict[int, Candidate] = {}
    for candidate in ranked:
        best.setdefault(candidate.family, candidate)
    return list(best.values())
