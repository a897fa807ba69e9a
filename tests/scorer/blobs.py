"""A small network on vectors, whose head knows six well-separated classes, and data for it."""

import numpy as np
import torch
from torch import nn

WIDTH = 40
CENTRES = 1.2 * torch.randn(8, WIDTH, generator=torch.Generator().manual_seed(0))
NAMES = ["ash", "beech", "cedar", "elm", "fir", "oak", "pine", "yew"]


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return x + self.linear(x).tanh()


class BlobNet(nn.Module):
    def __init__(self, has_head=True, seed=0):
        super().__init__()
        with torch.random.fork_rng([]), torch.no_grad():
            torch.manual_seed(seed)
            self.blocks = nn.Sequential(Residual(), Residual(), Residual())
            self.head = nn.Linear(WIDTH, 6) if has_head else nn.Identity()
            if has_head:
                means = self.blocks(CENTRES[:6])
                self.head.weight.copy_(means / 8), self.head.bias.copy_(-means.square().sum(1) / 16)
        self.eval()

    def forward(self, x):
        return self.head(self.blocks(x))


def blobs(classes, count, seed, *, named=False, spread=1.0):
    """One batch of `count` rows, which take the classes in turn."""
    labels = torch.tensor(list(classes))[torch.arange(count) % len(classes)]
    rows = CENTRES[labels] + spread * torch.randn(count, WIDTH, generator=torch.Generator().manual_seed(1 + seed))
    return [(rows, np.array(NAMES)[labels.numpy()] if named else labels)]


PROBES = torch.cat([blobs(range(8), 32, 999)[0][0], 3 * blobs([0], 4, 998)[0][0]])


def assert_alike(scorer, expected, *, p_values=True):
    ours, theirs = scorer(PROBES), expected(PROBES)
    assert scorer.head_fitted == expected.head_fitted
    assert ours.label.tolist() == theirs.label.tolist()
    torch.testing.assert_close(ours.logits, theirs.logits, rtol=1e-3, atol=1e-3)
    if p_values:
        torch.testing.assert_close(ours.score, theirs.score, rtol=1e-3, atol=1e-3)
        torch.testing.assert_close(ours.p_value, theirs.p_value, rtol=0, atol=0.011)


def bank_of(scorer):
    return scorer.detector.bank.op.rows
