"""Mixes the probes' predictions, and learns how to (the paper's Eq. 8 and 9)."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import nll_loss, pad

from trajkern.probes.lbfgs import minimise_with_autograd

_KEPT_PROBES = 8
_GATES = (1.0, 0.95, 0.9, 0.8, 0.6, 0.4, 0.2, -1.0)
_MAX_STEPS = 40
_TEMPERATURES = torch.logspace(-1.2, 1.6, 29)
_USUAL_LOGIT_SPREAD = 2.5
_LEAST_SKILL = 0.1
"""A probe must take this share off the loss of guessing by class size, since a guess would hurt rare classes."""


@dataclass(frozen=True)
class Mixing:
    """Mixes probabilities as q = (1 − alpha)·q_final + alpha·Σ weights[l]·q_l.

    Where the final state's margin is above `gate`, its own prediction stands. A mixture is less sure than its members,
    so q is raised to the power `sharpness`. That changes no label, and frees the weights to serve accuracy.
    """

    weights: Tensor
    temperatures: Tensor
    """The first temperature is the final state's inside the mixture, and each probe's follows."""
    alpha: float
    sharpness: float
    gate: float

    def __call__(self, final: Tensor, logits: Tensor) -> Tensor:
        """Returns the mixed log-probabilities, from the final state's (N, C) and the probes' logits (N, probes, C)."""
        shares = torch.cat([self.weights.new_full((1,), 1 - self.alpha), self.alpha * self.weights])
        fused = _mixed(torch.cat([final[:, None], logits], 1), shares.log(), self.temperatures, self.sharpness)
        return fused.where(margin(final)[:, None] <= self.gate, final)


def _mixed(members: Tensor, log_shares: Tensor, temperatures: Tensor, sharpness: Tensor | float) -> Tensor:
    mixture = ((members / temperatures[:, None]).log_softmax(2) + log_shares[:, None]).logsumexp(1)
    return (sharpness * mixture).log_softmax(1)


def margin(log_probabilities: Tensor) -> Tensor:
    """Returns how far the probability of the most likely class is above that of the next."""
    first, second = log_probabilities.topk(2).values.exp().unbind(1)
    return first - second


def calibrate(logits: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each probe's loss at its best temperature, and that temperature, for logits (N, probes, C)."""
    # Temperatures are relative to the logits' size, or the prior would favour the probes with the least penalty.
    sizes = logits.var(2).mean(0).sqrt() / _USUAL_LOGIT_SPREAD
    factors, sizes = _TEMPERATURES.to(logits), sizes.where(sizes > 0, 1)
    logits = logits / sizes[:, None]
    truth = logits[torch.arange(len(columns)), :, columns]
    losses = torch.stack([((logits / each).logsumexp(2) - truth / each).mean(0) for each in factors])
    # Without a prior, a split with no errors would drive the temperature to 0.
    best = (losses + factors.log().square()[:, None] / (2 * len(columns))).min(0)
    return best.values, factors[best.indices] * sizes


def learn_mixing(final: Tensor, logits: Tensor, columns: Tensor) -> tuple[list[int], Mixing]:
    """Returns the positions of the probes to keep, best first, and their mixing. Gradients must be enabled."""
    losses, temperatures = calibrate(logits, columns)
    kept = losses.argsort(stable=True)[:_KEPT_PROBES]
    guessing = torch.special.entr(columns.bincount() / len(columns)).sum()
    skilled = int((losses[kept] < (1 - _LEAST_SKILL) * guessing).sum())
    kept = kept[: max(1, skilled)]
    logits = logits[:, kept]
    ungated = _most_likely(torch.cat([final[:, None], logits], 1), columns, pad(temperatures[kept], (1, 0), value=1))
    gated = [replace(ungated, gate=gate) for gate in (_GATES if skilled else _GATES[-1:])]
    return kept.tolist(), min(gated, key=lambda mixing: float(nll_loss(mixing(final, logits), columns)))


def _most_likely(members: Tensor, columns: Tensor, temperatures: Tensor) -> Mixing:
    """Returns the most likely mixing, under a unit normal prior on the logarithm of every change from the start."""
    count = members.shape[1]
    even = members.new_tensor([0] + (count - 1) * [-math.log(count - 1)])  # alpha = ½, and equal weights
    changes = members.new_zeros(2 * count + 1, requires_grad=True)

    def settings() -> tuple[Tensor, Tensor, Tensor]:
        share_changes, temperature_changes, log_sharpness = changes.split(count)
        return (even + share_changes).log_softmax(0), temperatures * temperature_changes.exp(), log_sharpness.exp()

    def loss() -> Tensor:
        return nll_loss(_mixed(members, *settings()), columns) + changes.square().sum() / (2 * len(columns))

    minimise_with_autograd(loss, [changes], max_iter=_MAX_STEPS)
    log_shares, learned, sharpness = (part.detach() for part in settings())
    return Mixing(log_shares[1:].softmax(0), learned, 1 - float(log_shares[0].exp()), float(sharpness), gate=1)
