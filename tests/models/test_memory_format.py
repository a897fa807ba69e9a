"""Convolutions become channels-last only where the model can run so."""

import pytest
import torch
from tiny_net import TinyNet, images

from trajkern.models import fingerprint
from trajkern.models.memory_format import prefer_channels_last

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="only oneDNN gains")


class Views(TinyNet):
    def forward(self, x):
        maps = self.blocks(self.stem(x))
        return self.head(maps.view(len(x) * 12, -1).mean(1).view(len(x), 12))


@pytest.mark.parametrize(("kind", "is_converted"), [(TinyNet, True), (Views, False)])
def test_the_model_keeps_its_answers_and_its_fingerprint(kind, is_converted):
    model, x = kind().train(), images(2)[0]
    prefer_channels_last(model, x)
    assert model.stem.weight.is_contiguous() != is_converted
    assert model.training
    assert fingerprint(model) == fingerprint(kind())
    torch.testing.assert_close(model.eval()(x), kind()(x))
