"""Fits the probes on three nested parts of the data: for the regularisation, the mixing and the final weights."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from trajkern.core.activations import Activations
from trajkern.core.errors import MissingInputError, TooLittleDataError
from trajkern.core.progress import progress_bar
from trajkern.core.sampling import split_by_label, stratified_split
from trajkern.core.seeds import SeedStream
from trajkern.probes.fused import FINAL, STATE, UPDATE, FusedProbes, Probe, Source
from trajkern.probes.logistic import Design, Regression, fit_logistic
from trajkern.probes.mixing import calibrate, learn_mixing

INPUTS = ("updates", "states", "ensemble")
COSTS = (0.001, 0.01, 0.1, 1.0, 10.0)

_HELD_OUT_SHARE = 0.2
_MAX_HELD_OUT_ROWS = 5000


def sources_of(inputs: str, acts: Activations) -> list[Source]:
    """Returns what each probe reads.

    Only a block that keeps the width has an update. The ensemble has one member for each such block.
    """
    widths = [state.shape[1] for state in acts.states or ()]
    if inputs == "states":
        return [Source(STATE, block) for block in range(len(widths))]
    blocks = [block for block, (before, after) in enumerate(pairwise(widths), 1) if before == after]
    if not blocks:
        raise MissingInputError(
            f"an update needs two blocks in a row of one width, but the widths are {widths}: "
            "choose other layers, or probe the states with PathClassifier('states')"
        )
    return [Source(UPDATE, block) if inputs == "updates" else Source(FINAL) for block in blocks]


class ProbeTrainer:
    """Fits probes on one seed's splits. The method and its controls share these, and the final-state probe.

    The labels of `train` and `val` must be columns. Without `val`, the fusion split, on which the mixing is learned, is
    held out of `train`. Gradients must be enabled.
    """

    def __init__(
        self, train: Activations, val: Activations | None, costs: Sequence[float], seed: int, progress: bool
    ) -> None:
        self._costs, self._seed, self._progress = costs, seed, progress
        self._rows, self._fusion, self._fit_count, self._probe_count = _arranged(train, val, seed)
        self._columns = _columns(self._rows)
        self._class_count = int(self._columns.max()) + 1

    def fused(self, inputs: str) -> FusedProbes:
        """Fits the probes that read `inputs`, and learns their mixing."""
        sources = sources_of(inputs, self._rows)
        with progress_bar("Fitting the probes", " stages", self._progress) as bar:
            final, _ = self._final
            bar.update()
            if inputs == "ensemble":
                regressions = self._solved([self._resampled(member) for member in range(len(sources))])
            else:
                regressions = self._regularised(sources)
            bar.update()
            logits = [_probe(source, each)(self._fusion) for source, each in zip(sources, regressions, strict=True)]
            baseline = final(self._fusion).log_softmax(1)
            kept, mixing = learn_mixing(baseline, torch.stack(logits, 1), _columns(self._fusion))
            refitted = self._refitted([regressions[number] for number in kept])
        probes = [_probe(sources[number], each) for number, each in zip(kept, refitted, strict=True)]
        return FusedProbes(self._final[1], probes, mixing)

    @cached_property
    def _final_regression(self) -> Regression:
        return self._regularised([Source(FINAL)])[0]

    @cached_property
    def _final(self) -> tuple[Probe, Probe]:
        """This is the calibrated final-state probe, before and after it is refitted with the fusion split."""
        before = _probe(Source(FINAL), self._final_regression)
        after = _probe(Source(FINAL), self._refitted([self._final_regression])[0])
        (temperature,) = calibrate(before(self._fusion)[:, None], _columns(self._fusion))[1]
        before, after = (replace(p, weight=p.weight / temperature, bias=p.bias / temperature) for p in (before, after))
        return before, after

    def _regularised(self, sources: list[Source]) -> list[Regression]:
        """Returns a solved regression for each source, with the cost that does best on the inner split."""
        grids = [Regression(Design(source(self._rows)), self._costs) for source in sources]
        solutions = fit_logistic(grids, self._columns[: self._fit_count], self._class_count)
        inner, chosen = slice(self._fit_count, self._probe_count), []
        for grid, weights in zip(grids, solutions, strict=True):
            logits = torch.einsum("nd,rcd->nrc", grid.design.rows[inner], weights)
            best = int(calibrate(logits, self._columns[inner])[0].argmin())
            chosen.append(Regression(grid.design, [self._costs[best]], weights[best].clone()))
        return self._solved(chosen)

    def _resampled(self, member: int) -> Regression:
        """Returns an ensemble member, by the Bayesian bootstrap. The loss is convex, so a seed must change the data."""
        random = np.random.default_rng((self._seed, SeedStream.PROBE_BOOTSTRAP, member))
        weights = random.exponential(size=len(self._rows))
        return self._final_regression._replace(row_weights=torch.from_numpy(weights).to(self._columns.device).float())

    def _solved(self, regressions: list[Regression], count: int | None = None) -> list[Regression]:
        """Solves the regressions on the first `count` rows, and returns them with their solutions as their starts."""
        solutions = fit_logistic(regressions, self._columns[: count or self._probe_count], self._class_count)
        return [each._replace(start=weights[0]) for each, weights in zip(regressions, solutions, strict=True)]

    def _refitted(self, regressions: list[Regression]) -> list[Regression]:
        return regressions if self._probe_count == len(self._rows) else self._solved(regressions, len(self._rows))


def _arranged(train: Activations, val: Activations | None, seed: int) -> tuple[Activations, Activations, int, int]:
    """Returns `train` in the order fit, inner, fusion; the fusion split; and where the first two parts end."""
    size = min(_MAX_HELD_OUT_ROWS, round(_HELD_OUT_SHARE * len(train)))
    rest, fusion = stratified_split(train, size if val is None else 0, (seed, SeedStream.PROBE_FUSION_SPLIT))
    fit, inner = split_by_label(_columns(train).cpu()[rest], size, (seed, SeedStream.PROBE_SELECTION_SPLIT))
    if len(inner) < 2 or (len(fusion) if val is None else len(val)) < 2:
        raise TooLittleDataError(
            f"path probes need two rows or more in each of the inner and fusion splits, which never take a class's "
            f"last row, but train has only {len(train)} rows" + ("" if val is None else f" and val {len(val)}")
        )
    rows = train[torch.cat([rest[fit], rest[inner], fusion])]
    return rows, rows[len(rest) :] if val is None else val, len(fit), len(rest)


def _columns(acts: Activations) -> Tensor:
    assert acts.features is not None
    return torch.as_tensor(acts.labels, device=acts.features.device)


def _probe(source: Source, solved: Regression) -> Probe:
    assert solved.start is not None
    return Probe(source, solved.costs[0], *solved.design.raw(solved.start))
