"""Notices outputs that another scorer gave, whose scores mean nothing beside this one's calibration set."""

import torch

from trajkern.pipeline.calibration import Calibration
from trajkern.scorer.output import ScorerOutput

OTHER_OUTPUTS = (
    "these outputs have other p-values than this scorer gives their scores. If they are another scorer's, or date "
    "from before a fit or an update, the result is wrong: score the inputs again. It is right if only the "
    "calibration set, the rate or the confidence has changed since"
)


def is_from_another(out: ScorerOutput, calibration: Calibration, rate: float) -> bool:
    """Tells whether the scores of `out` would now get other p-values. This waits for a GPU."""
    if not len(scores := out.score.to(calibration.scores.device)):
        return False
    logits = None if out.logits is None else out.logits.to(scores.device)
    p_values = calibration.judge(scores, scores.new_zeros(len(scores), 1), logits, rate)[1]
    return not torch.allclose(p_values, out.p_value.to(p_values))
