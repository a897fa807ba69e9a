"""Softmax quantities that keep confident rows apart: in float32, p rounds to 1 from a logit margin of 17."""

import math

import torch
from torch import Tensor


def log_odds_against(logits: Tensor) -> Tensor:
    """log((1 − p) / p) for the largest probability p, from the other classes' share."""
    top, winner = logits.max(1, keepdim=True)
    return (logits - top).scatter(1, winner, -math.inf).logsumexp(1)


def max_softmax(logits: Tensor, temperature: float = 1) -> Tensor:
    """In float64."""
    return torch.sigmoid(-log_odds_against(logits if temperature == 1 else logits / temperature).double())


def energy(logits: Tensor) -> Tensor:
    return logits.logsumexp(1)


def best_known(logits: Tensor, known: Tensor) -> Tensor:
    """The predicted class, among those that had training rows."""
    return logits.where(known, -math.inf).argmax(1)
