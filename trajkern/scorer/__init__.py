"""A `Scorer` joins a model, a detector and a calibrated threshold."""

from trajkern.scorer.explanation import Explanation
from trajkern.scorer.output import ScorerOutput
from trajkern.scorer.scorer import Scorer

__all__ = ["Explanation", "Scorer", "ScorerOutput"]
