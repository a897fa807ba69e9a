"""The mistakes of someone who writes a first detector are named."""

import pytest
import torch

from trajkern import Activations, create_detector
from trajkern.detectors import Detector
from trajkern.detectors.framework.fusion import Fusion

ROWS = Activations(features=torch.randn(60, 4, generator=torch.Generator().manual_seed(0)))


def detector(**members):
    return type("Mine", (Detector,), {"needs": ("features",)} | members)()


@pytest.mark.parametrize(
    "scores", [torch.norm, torch.clone, lambda x: x[:, :1], lambda x: x[:1, 0], lambda x: x[:, 0].numpy()]
)
def test_anything_but_a_score_for_each_row_is_refused(scores):
    mine = detector(evaluate=lambda self, batch: scores(batch.features))
    with pytest.raises(TypeError, match=r"Mine.evaluate must return a torch tensor of shape \(60,\)"):
        mine.fit(ROWS).score(ROWS)
    with pytest.raises(TypeError, match=r"Mine\.evaluate must return"):
        Fusion(base=mine, complement=create_detector("knn", k=1)).fit(ROWS, ROWS).score(ROWS)


def test_a_mistake_in_the_declaration_says_what_to_write():
    with pytest.raises(TypeError, match=r"needs = \('features',\)"):
        detector(needs="features")
    with pytest.raises(NotImplementedError, match=r"Mine must define evaluate\(self, batch\)"):
        detector().fit(ROWS).score(ROWS)
    with pytest.raises(AttributeError, match=r"declares no total.*stored\(\).*call it _total"):
        detector(start=lambda self, fitting: setattr(self, "total", 0)).fit(ROWS)
