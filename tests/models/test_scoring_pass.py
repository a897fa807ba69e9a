"""The pass for scoring gives the same values as any other, in one buffer and with no copy that it can spare."""

import pytest
import torch
from tiny_net import TinyNet, images
from torch import nn

from trajkern.models import Recorder
from trajkern.ops.paths import joined

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def for_scoring(recorder, x):
    return recorder.for_scoring(recorder.signature.bind(x), None)


def fields(acts):
    return [acts.features, acts.logits, *acts.states]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("precision", [None, "bfloat16"])
def test_the_states_lie_in_one_buffer(device, layout, precision):
    recorder = Recorder(TinyNet().to(device, memory_format=layout), precision=precision)
    x = images(5)[0].to(device)
    expected = recorder(x)
    with torch.inference_mode():
        acts = for_scoring(recorder, x)
        buffer = joined(acts.replace(labels=None).states)
    for_scoring(recorder, -x)
    assert buffer is acts.states[0]._base
    assert torch.equal(buffer, torch.cat(expected.states, 1))
    torch.testing.assert_close(fields(acts), fields(expected), rtol=0, atol=0)
    assert all(state.is_contiguous() for state in expected.states)


def test_other_states_are_joined_by_a_copy():
    whole = torch.arange(24.0).reshape(4, 6).clone()
    a, b, c = whole.split(2, 1)
    for states in (
        [a, c, b],
        [a, b],
        [b, c],
        [a, a, c],
        [a[:2], b[:2], c[:2]],
        [a[::2], b[::2], c[::2]],
        [a + 0, b, c],
    ):
        assert torch.equal(joined(states), torch.cat(states, 1))


def test_a_state_whose_width_follows_the_input():
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.Flatten())
    recorder = Recorder(model, ["0", "1"])
    recorder(images(2)[0])
    x = images(2)[0][:, :, :3]
    torch.testing.assert_close(joined(for_scoring(recorder, x).states), joined(recorder(x).states))


@pytest.mark.parametrize("from_rows", [1, 4])
def test_features_that_the_model_overwrites_are_copied(from_rows):
    class Overwrites(TinyNet):
        def forward(self, x):
            features = self.blocks(self.stem(x)).mean((2, 3))
            logits = self.head(features)
            if len(x) >= from_rows:
                features.zero_()
            return logits

    recorder = Recorder(Overwrites())
    for rows in (3, 5, 3, 5):
        x = images(rows)[0]
        assert torch.equal(for_scoring(recorder, x).features, Recorder(TinyNet())(x).features)


def test_features_and_logits_are_not_copied():
    model, seen = TinyNet(), []
    model.head.register_forward_hook(lambda _, args, output: seen.extend([args[0], output]))
    acts = for_scoring(Recorder(model), images(3)[0])
    assert [acts.features.data_ptr(), acts.logits.data_ptr()] == [tensor.data_ptr() for tensor in seen[-2:]]
