"""Warns when `trajkern score` is given the data of the fit, also where a scorer's call cannot tell."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from trajkern.core.activations import Activations
from trajkern.data.vectors import as_vectors
from trajkern.detectors import Batch
from trajkern.detectors.statistics.bank import FeatureBank, RawFeatureBank
from trajkern.pipeline.origins import find_component
from trajkern.scorer import Scorer
from trajkern.scorer.fitted_inputs import SAME, fitted_names

_TRIED_ROWS, _FEWEST_ROWS = 32, 4


def check_paths(scorer: Scorer, paths: Sequence[Path]) -> None:
    names = {os.path.normpath(name) for name in fitted_names(scorer._fitted_state().evidence)}
    if count := sum(os.path.abspath(path) in names for path in paths):
        scorer._fitted_inputs.warn(f"{count:,} of these {len(paths):,} images {'is' if count == 1 else 'are'}")


def check_vectors(scorer: Scorer, batch: Any) -> None:
    """Looks for some rows of a batch in the bank."""
    if (bank := find_component(scorer.detector, FeatureBank)) is None:
        return
    vectors = as_vectors(np.asarray(batch)[:: max(1, batch.shape[0] // _TRIED_ROWS)], "the input")
    is_raw = isinstance(bank, RawFeatureBank)
    if [vectors.shape[1]] != scorer.detector.layout["features"] or not (is_raw or bank.tells_copies(vectors.shape[1])):
        return
    rows = bank.rows_of(Batch(Activations(vectors.to(scorer._fitted_state().device))))
    count = int(torch.count_nonzero(bank.op.kth_distance(rows, 1, at_most=2 * SAME) <= (0 if is_raw else SAME)))
    if count >= max(_FEWEST_ROWS, len(rows) / 2):
        scorer._fitted_inputs.warn(f"{count} of {len(rows)} vectors that were looked up are")
