"""Adapts a detector to scikit-learn's interface for outlier estimators, on arrays of features."""

import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from trajkern.core.activations import Activations, as_head
from trajkern.core.checks import warn_small_data
from trajkern.core.errors import SmallDataWarning, TooLittleDataError
from trajkern.core.optional import import_optional
from trajkern.core.sampling import Reservoir
from trajkern.core.tensors import as_tensor
from trajkern.detectors import Detector
from trajkern.detectors.framework.registry import as_detector
from trajkern.integrations.neighbors import KNeighborsTransformer
from trajkern.pipeline.assumptions import warn_of_few_distinct_rows
from trajkern.pipeline.calibration import Calibration, checked_rate, samples_needed
from trajkern.pipeline.head import Head
from trajkern.pipeline.rounding import calibration_scores
from trajkern.pipeline.split import calibration_hold_out, calibration_rows, warn_of_lone_rows
from trajkern.pipeline.vector_checks import VectorRanges

if not TYPE_CHECKING:
    import_optional("sklearn", "scikit-learn")
from sklearn.base import BaseEstimator, OutlierMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

__all__ = ["KNeighborsTransformer", "OutlierDetector"]

_FLOATS = (np.float64, np.float32)


class OutlierDetector(OutlierMixin, BaseEstimator):
    """This estimator flags outlying rows of features, at a threshold that is calibrated on held-out rows.

    Args:
        detector: The name of a detector that needs no states and no images, or such a detector.
        false_alarm_rate: The largest expected share of new in-distribution rows that are flagged.
        settings: The detector's settings, such as `{"k": 10}`.
        head: The (W, b) that turns features into logits, for detectors that need either.
        random_state: The seed or generator of the splits.

    Examples:
        >>> rows = np.random.default_rng(0).normal([5, 0, 0], 0.5, (300, 3))
        >>> OutlierDetector().fit(rows).predict([[5, 0, 0], [50, 0, 0]]).tolist()
        [1, -1]
    """

    def __init__(
        self,
        detector: str | Detector = "default",
        false_alarm_rate: float = 0.05,
        *,
        settings: Mapping[str, Any] | None = None,
        head: tuple[Any, Any] | None = None,
        random_state: Any = 0,
    ) -> None:
        self.detector = detector
        self.false_alarm_rate = false_alarm_rate
        self.settings = settings
        self.head = head
        self.random_state = random_state

    def fit(self, X: Any, y: Any = None) -> "OutlierDetector":
        """Fits the detector on most of the rows, and sets the threshold `offset_` from the others.

        Args:
            X: The (N, D) features of in-distribution data.
            y: The class of each row. Without it, the rows are one class.

        Returns:
            This estimator.

        Raises:
            MissingInputError: The detector needs something that features and `head` do not give.
            ValueError: The data or a parameter is not valid.

        Warns:
            UnsuitableDataWarning: The detector sees only directions and there are at most three columns, or float32
                would blur a column.
        """
        rate, detector = checked_rate(self.false_alarm_rate), as_detector(self.detector, **self.settings or {})
        checks = {"dtype": _FLOATS, "ensure_min_samples": 2}
        X, y = (validate_data(self, X, **checks), None) if y is None else validate_data(self, X, y, **checks)
        if detector.name == "default" and y is not None and y.dtype.kind == "f" and (y != y.round()).any():
            y = None  # a pipeline passes on the targets of a regression, which are no classes
        if y is None and "logits" not in detector.inputs:
            y = np.zeros(len(X), np.int64)
        head = Head(None if self.head is None else as_head(self.head))
        seed = int(check_random_state(self.random_state).randint(2**31))

        rows = Reservoir(len(X), seed, cover=True)
        rows.add(acts := head.apply(Activations(X, labels=y)))
        ranges = VectorRanges()
        ranges.add(as_tensor(X, "X"))
        ranges.warn_of_rounding(list(getattr(self, "feature_names_in_", ())))
        hold_out = calibration_hold_out(rate, seed)
        train, held_out = hold_out.split_if_grouped(acts) or rows.split(len(X) - calibration_rows(len(X), rate))
        if hold_out.too_few_groups:
            warn_of_few_distinct_rows(rate, "fit on more distinct rows")
        warn_of_lone_rows(rows.lone_rows / len(X), rate, "merge the rarest classes")
        try:
            detector.fit(train, head=head.fitted, seed=seed, progress=False)
        except TooLittleDataError:
            if detector.name != "default":
                raise
            # It holds rows out to standardise its terms, and an estimator must fit even on two.
            detector.fit(train, acts, head=head.fitted, seed=seed, progress=False)
            warn_small_data("there are too few rows to hold some out twice, so expect more false alarms: fit on more")
        ranges.warn_of_lost_length(detector, head)
        calibration = Calibration(calibration_scores(detector, held_out, None))
        if len(calibration) < samples_needed(rate):
            warnings.warn(
                f"a false-alarm rate of {100 * rate:g}% needs at least {samples_needed(rate)} calibration samples, "
                f"but there are {len(calibration)}: expect about {1 / (len(calibration) + 1):.0%}",
                SmallDataWarning,
                stacklevel=2,
            )
        self.detector_, self._head, self.offset_ = detector, head, calibration.threshold(rate)
        return self

    def score_samples(self, X: Any) -> np.ndarray:
        """Scores rows.

        Args:
            X: The (N, D) features.

        Returns:
            The (N,) scores, which are higher for in-distribution rows.

        Raises:
            sklearn.exceptions.NotFittedError: The estimator has not been fitted.
            ValueError: `X` has the wrong width, or is not finite.
        """
        check_is_fitted(self, "detector_")
        acts = self._head.apply(Activations(validate_data(self, X, dtype=_FLOATS, reset=False)))
        return self.detector_.score(acts).to("cpu", torch.float64).numpy()

    def decision_function(self, X: Any) -> np.ndarray:
        """Scores rows relative to the threshold.

        Args:
            X: The (N, D) features.

        Returns:
            The (N,) scores less `offset_`, which are negative for outliers.

        Raises:
            sklearn.exceptions.NotFittedError: The estimator has not been fitted.
            ValueError: `X` has the wrong width, or is not finite.
        """
        return self.score_samples(X) - self.offset_

    def predict(self, X: Any) -> np.ndarray:
        """Flags outliers.

        Args:
            X: The (N, D) features.

        Returns:
            An array with 1 for each in-distribution row, and −1 for each outlier.

        Raises:
            sklearn.exceptions.NotFittedError: The estimator has not been fitted.
            ValueError: `X` has the wrong width, or is not finite.
        """
        return np.where(self.decision_function(X) < 0, -1, 1)

    def fit_predict(self, X: Any, y: Any = None) -> np.ndarray:
        """Fits on rows and flags the outliers among them. Unlike scikit-learn's own method, it passes `y` on.

        Args:
            X: The (N, D) features.
            y: The class of each row. Without it, the rows are one class.

        Returns:
            What `predict` returns for `X`.

        Raises:
            ValueError: The data or a parameter is not valid, as in `fit`.
        """
        return self.fit(X, y).predict(X)
