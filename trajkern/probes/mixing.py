"""Eq. 8 and 9: how the probes' predictions are put together, and how that is learned."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

_KEPT_PROBES = 8
_GATES = (1.0, 0.95, 0.9, 0.8, 0.6, 0.4, 0.2)
_MAX_STEPS = 60
_TEMPERATURES = torch.logspace(-2.5, 1, 22)


@dataclass(frozen=True)
class Mixing:
    """q = (1 − alpha)·q_final + alpha·Σ weights[l]·q_l where q_final's margin is at most `gate`, and else q_final."""

    weights: Tensor
    temperatures: Tensor
    alpha: float
    gate: float

    def __call__(self, final: Tensor, logits: Tensor) -> Tensor:
        """Log-probabilities, from the final state's (N, C) and from the probes' logits (N, probes, C)."""
        shares = torch.cat([self.weights.new_full((1,), 1 - self.alpha), self.alpha * self.weights])
        members = torch.cat([final[:, None], (logits / self.temperatures[:, None]).log_softmax(2)], 1)
        fused = (members + shares.log()[:, None]).logsumexp(1)
        return fused.where(margin(final)[:, None] <= self.gate, final)


def margin(log_probabilities: Tensor) -> Tensor:
    """The lead of the most probable class over the next."""
    first, second = log_probabilities.topk(2).values.exp().unbind(1)
    return first - second


def calibrate(logits: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
    """For logits (N, probes, C): each probe's loss at its best temperature, and that temperature."""
    temperatures = _TEMPERATURES.to(logits)
    losses = torch.stack([-_true((logits / each).log_softmax(2), columns).mean(0) for each in temperatures])
    # Without a prior, a split with no errors would drive the temperature to 0.
    best = (losses + temperatures.log().square()[:, None] / (2 * len(columns))).min(0)
    return best.values, temperatures[best.indices]


def learn_mixing(final: Tensor, logits: Tensor, columns: Tensor) -> tuple[list[int], Mixing]:
    """The probes that are kept, best first, and their mixing. Gradients must be enabled."""
    losses, temperatures = calibrate(logits, columns)
    kept = losses.argsort(stable=True)[:_KEPT_PROBES]
    logits = logits[:, kept]
    shares, temperatures = _most_likely(final, logits, columns, temperatures[kept])
    alpha = float(shares[1:].sum().clamp_max(1))
    gated = [Mixing(shares[1:] / shares[1:].sum(), temperatures, alpha, gate) for gate in _GATES]
    return kept.tolist(), max(gated, key=lambda mixing: float(_true(mixing(final, logits)[:, None], columns).mean()))


def _most_likely(final: Tensor, logits: Tensor, columns: Tensor, temperatures: Tensor) -> tuple[Tensor, Tensor]:
    """The shares of the final state and of each probe, and the probes' temperatures."""
    count = logits.shape[1]
    even = logits.new_tensor([0] + count * [-math.log(count)])  # alpha = ½, and equal weights
    tilts, warmings = (logits.new_zeros(size, requires_grad=True) for size in (count + 1, count))
    optimiser = torch.optim.LBFGS([tilts, warmings], max_iter=_MAX_STEPS, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimiser.zero_grad()
        probes = (logits / (temperatures * warmings.exp())[:, None]).log_softmax(2)
        members = torch.cat([_true(final[:, None], columns), _true(probes, columns)], 1)
        prior = (tilts.square().sum() + warmings.square().sum()) / (2 * len(columns))
        value = prior - (members + (even + tilts).log_softmax(0)).logsumexp(1).mean()
        value.backward()
        return value.detach()

    optimiser.step(loss)
    return (even + tilts.detach()).softmax(0), temperatures * warmings.detach().exp()


def _true(values: Tensor, columns: Tensor) -> Tensor:
    """(N, probes): each row's value in its own column."""
    return values.gather(2, columns[:, None, None].expand(-1, values.shape[1], 1))[:, :, 0]
