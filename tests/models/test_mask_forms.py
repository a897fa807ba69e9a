"""Handwritten models mark padding in many ways, and each is found by trying the model."""

import pytest
import torch
from torch import nn
from torch.nn.functional import pad

from trajkern.errors import PaddingWarning
from trajkern.models import Recorder

pytestmark = pytest.mark.filterwarnings("error")


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(8, 24)

    def forward(self, x, seen):
        queries, keys, values = self.project(x).chunk(3, -1)
        return x + (queries @ keys.mT).masked_fill(~seen, -1e9).softmax(-1) @ values


def model_of(name, read, frames=False, causal=False):
    """Returns a classifier whose second parameter has that name. `read` makes its mask from both inputs."""

    def run(self, tokens, given):
        x, real = self.embed(tokens), read(tokens, given)
        seen = real[:, None].expand(-1, real.shape[1], -1)
        for block in self.blocks:
            x = block(x, seen.tril() if causal else seen)
        return self.head((x * real[..., None]).sum(1) / real.sum(1, keepdim=True))

    scope = {"run": run}
    exec(f"def forward(self, tokens, {name}=None): return run(self, tokens, {name})", scope)
    torch.manual_seed(0)
    model = type("Handwritten", (nn.Module,), {"forward": scope["forward"]})()
    model.embed, model.head = nn.Linear(5, 8) if frames else nn.Embedding(30, 8), nn.Linear(8, 3)
    model.blocks = nn.ModuleList([Attention(), Attention()])
    return model


def by_lengths(tokens, lengths):
    return torch.arange(tokens.shape[1]) < torch.as_tensor(lengths)[:, None]


FORMS = {
    "floating": ("valid", lambda real: real.float(), lambda _, mask: mask > 0),
    "(N, 1, 1, T)": ("mask", lambda real: real[:, None, None], lambda _, mask: mask[:, 0, 0]),
    "(N, T, 1)": ("mask", lambda real: real[..., None], lambda _, mask: mask[..., 0]),
    "(N, T, T)": ("mask", lambda real: real[:, None] & real[..., None], lambda _, mask: mask[:, 0]),
    "additive": ("attention_mask", lambda real: -1e9 * ~real, lambda _, mask: mask > -2),
    "inverted": ("attention_mask", lambda real: ~real, lambda _, mask: ~mask),
    "unlike torch's": ("key_padding_mask", lambda real: real, lambda _, mask: mask),
    "lengths": ("seq_len", lambda real: real.sum(1), by_lengths),
    "a list of lengths": ("lengths", lambda real: real.sum(1).tolist(), by_lengths),
}


@pytest.mark.parametrize("frames", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_padding_changes_nothing_however_it_is_marked(form, frames):
    name, write, read = FORMS[form]
    model = model_of(name, read, frames)
    tokens, real = torch.randn(3, 6, 5) if frames else torch.randint(1, 30, (3, 6)), torch.ones(3, 6, dtype=torch.bool)
    padded = pad(tokens, (0, 0, 0, 9) if frames else (0, 9))
    states = Recorder(model)(padded, **{name: write(pad(real, (0, 9)))}).states
    first = model.blocks[0](model.embed(tokens), real[:, None])
    torch.testing.assert_close(states, [first.mean(1), model.blocks[1](first, real[:, None]).mean(1)])


@pytest.mark.parametrize("token", [0, 29])
@pytest.mark.parametrize("sides", [(0, 9), (9, 0)])
def test_a_token_that_the_model_ignores_is_padding(token, sides):
    recorder, tokens = Recorder(model_of("unused", lambda ids, _: ids != token)), torch.randint(1, 29, (3, 6))
    torch.testing.assert_close(recorder(tokens).states, recorder(pad(tokens, sides, value=token)).states)


def test_a_token_that_the_model_only_looks_for_is_not_padding():
    model, tokens = model_of("unused", lambda ids, _: (ids == 7) | (ids >= 0)), torch.tensor([[3, 7, 7, 4]])
    first = model.blocks[0](model.embed(tokens), torch.tensor(True))
    torch.testing.assert_close(Recorder(model)(tokens).states[0], first.mean(1))


@pytest.mark.parametrize("sides", [(0, 0), (0, 9), (9, 0)])
def test_a_model_that_does_not_say_it_is_causal_gives_its_last_real_token(sides):
    model, tokens = model_of("keep", lambda _, keep: keep, causal=True), torch.randint(1, 30, (3, 6))
    first = model.blocks[0](model.embed(tokens), torch.ones(6, 6, dtype=torch.bool).tril())
    torch.testing.assert_close(Recorder(model)(pad(tokens, sides), pad(tokens, sides) > 0).states[0], first[:, -1])


def test_padding_is_named_although_the_shortest_row_cannot_run_alone():
    class Transpose(nn.Module):
        def forward(self, x):
            return x.mT

    layers = [nn.Embedding(30, 8, padding_idx=0), Transpose(), nn.Conv1d(8, 8, 3), nn.Conv1d(8, 8, 3)]
    model, tokens = nn.Sequential(*layers, nn.AdaptiveAvgPool1d(1), nn.Flatten()), pad(torch.full((2, 7), 5), (0, 20))
    tokens[0, 2:] = 0
    with pytest.warns(PaddingWarning, match="on the right"):
        Recorder(model)(tokens)
