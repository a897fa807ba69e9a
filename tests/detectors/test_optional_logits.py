"""`default` once ignored logits, so a fit still takes data whose logits it cannot use."""

import pytest
import torch

from trajkern import Activations, create_detector
from trajkern.errors import UnsuitableDataWarning

LABELS = torch.arange(120) % 3
FEATURES = torch.randn(120, 8, generator=torch.Generator().manual_seed(0)) + 4 * torch.eye(8)[LABELS]
ROWS = Activations(FEATURES, FEATURES[:, :4], labels=LABELS)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_masked_class_counts_as_a_very_unlikely_one(dtype):
    def scores(mask):
        rows = ROWS.replace(logits=ROWS.logits.to(dtype).index_fill(1, torch.tensor([3]), mask))
        detector = create_detector("default").fit(rows[:80])
        assert detector.doubt.logit_count == 4
        return detector.partial_fit(rows[80:]).score(rows)

    torch.testing.assert_close(scores(-torch.inf), scores(-1e4))


@pytest.mark.parametrize("logits", [None, ROWS.logits[60:, :2], ROWS.logits[60:] * torch.nan])
@pytest.mark.parametrize("order", [1, -1])
def test_unusable_logits_are_left_out_with_a_warning(logits, order):
    batches = [ROWS[:60], ROWS[60:].replace(logits=logits)][::order]
    with pytest.warns(UnsuitableDataWarning, match="fitted without them"):
        detector = create_detector("default").fit(batches)
    expected = create_detector("default").fit([batch.replace(logits=None) for batch in batches])
    assert torch.equal(detector.score(ROWS), expected.score(ROWS))
