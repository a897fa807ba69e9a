"""A scikit-learn outlier estimator on feature arrays."""

import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from trajkern.core.activations import Activations, as_head
from trajkern.core.errors import SmallDataWarning
from trajkern.core.optional import import_optional
from trajkern.core.sampling import Reservoir
from trajkern.detectors import Detector
from trajkern.detectors.framework.registry import as_detector
from trajkern.pipeline.calibration import Calibration, checked_rate, samples_needed
from trajkern.pipeline.head import Head
from trajkern.pipeline.split import calibration_rows, warn_of_lone_rows

if not TYPE_CHECKING:
    import_optional("sklearn", "scikit-learn")
from sklearn.base import BaseEstimator, OutlierMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

_FLOATS = (np.float64, np.float32)


class OutlierDetector(OutlierMixin, BaseEstimator):
    """`predict` gives 1 for in-distribution rows and −1 for others, at a threshold calibrated on held-out rows.

    Args:
        detector: the name of a detector that needs no states and no images, or such a detector.
        false_alarm_rate: the largest expected share of new in-distribution rows that are flagged.
        settings: the detector's, such as `{"k": 10}`.
        head: the (W, b) that turns features into logits, for detectors that need either.
        random_state: fixes the splits.
    """

    def __init__(
        self,
        detector: str | Detector = "knn",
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
        """`y` holds classes. Without it, the rows are one class."""
        rate, detector = checked_rate(self.false_alarm_rate), as_detector(self.detector, **self.settings or {})
        checks = {"dtype": _FLOATS, "ensure_min_samples": 2}
        X, y = (validate_data(self, X, **checks), None) if y is None else validate_data(self, X, y, **checks)
        if y is None and "logits" not in detector.inputs:
            y = np.zeros(len(X), np.int64)
        head = Head(None if self.head is None else as_head(self.head))
        seed = int(check_random_state(self.random_state).randint(2**31))

        rows = Reservoir(len(X), seed, cover=True)
        rows.add(head.apply(Activations(X, labels=y)))
        train, held_out = rows.split(len(X) - calibration_rows(len(X), rate))
        warn_of_lone_rows(rows.lone_rows / len(X), rate, "merge the rarest classes")
        detector.fit(train, head=head.fitted, seed=seed, progress=False)
        calibration = Calibration(detector.score(held_out))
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
        """Higher for in-distribution rows."""
        check_is_fitted(self, "detector_")
        acts = self._head.apply(Activations(validate_data(self, X, dtype=_FLOATS, reset=False)))
        return self.detector_.score(acts).to("cpu", torch.float64).numpy()

    def decision_function(self, X: Any) -> np.ndarray:
        """Negative for outliers."""
        return self.score_samples(X) - self.offset_

    def predict(self, X: Any) -> np.ndarray:
        return np.where(self.decision_function(X) < 0, -1, 1)

    def fit_predict(self, X: Any, y: Any = None) -> np.ndarray:
        """scikit-learn's own would drop `y`."""
        return self.fit(X, y).predict(X)
