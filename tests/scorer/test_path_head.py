import pytest
import torch
from tiny_net import TinyNet, batches, images

import trajkern
from trajkern import Scorer
from trajkern.errors import MissingInputError

PIXELS, CLASSES = images(60, seed=3)


@pytest.mark.parametrize("detector", ["default", "react", "odin"])
def test_the_predictions_are_the_fused_probes(detector, tmp_path):
    scorer = Scorer(TinyNet(), detector, fit_head="path").fit(batches(300, names=["c", "a", "b"]))
    out = scorer(PIXELS)
    assert scorer.head_fitted
    assert out.label.tolist() == [["c", "a", "b"][colour] for colour in CLASSES]
    path, acts = scorer._state.head.path, trajkern.extract(scorer.model, [PIXELS])
    assert path.probes[0].source == ("update", 2)
    torch.testing.assert_close(out.logits, path.log_probabilities(acts))

    scorer.save(tmp_path / "file")
    loaded = Scorer.load(tmp_path / "file", TinyNet())(PIXELS)
    assert torch.equal(loaded.logits, out.logits)
    assert torch.equal(loaded.score, out.score)


def test_it_exports():
    scorer = Scorer(TinyNet(), "mds", fit_head="path").fit(batches(200))
    torch.testing.assert_close(scorer.export(PIXELS).module()(PIXELS[:7])["logits"], scorer(PIXELS[:7]).logits)


def test_it_needs_labels():
    with pytest.raises(MissingInputError, match="fit_head='path' needs labels"):
        Scorer(TinyNet(), fit_head="path").fit([images(100)[0]])
