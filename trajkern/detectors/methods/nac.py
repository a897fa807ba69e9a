"""Neuron activation coverage measures how often in-distribution data puts each channel in the state that it is in."""

import math

import torch
from torch import Tensor

from trajkern.core.checks import check_choice, check_count, check_positive, warn_unsuitable
from trajkern.detectors.framework import Batch, Fitting, register, stored
from trajkern.detectors.methods.softmax import ComparesClasses
from trajkern.models.gradient_readings import NeuronStates
from trajkern.models.readings import Reading

_LEAST_STATE = 1e-6
_BASE = 1000
_MAX_BINS = 10_000
_UNSURE = 1e-6
"""This times a row's gradients stands for an input whose logits are all but equal."""
_USUAL_RATE = 0.05


@register("nac")
class NeuronCoverage(ComparesClasses):
    """Scores the sum, over the blocks, of the channels' mean coverage: how full the bin is that each one's state is in.

    Args:
        bins: The even number of bins. Those above ½ mirror those below.
        steepness: A state is the sigmoid of this times the channel's mean of output × gradient. It is the paper's α.
        full_count: A bin with this many rows of `val` is full. It is the paper's O*.
        finest: The bins are narrowest at the "centre", as the authors' are, or in the "tails", as pytorch-ood's are.
    """

    needs = ("logits", "val")
    grid = {"steepness": (100, 1000, 10000)}

    bins: int = 50
    steepness: float = 100.0
    full_count: int = 50
    finest: str = "centre"

    edges: Tensor = stored()
    coverages: list[Tensor] = stored()
    """Each block has a (bins, channels) table."""

    def check_settings(self) -> None:
        check_count("bins", self.bins)
        if self.bins % 2 or self.bins > _MAX_BINS:
            raise ValueError(f"bins must be even, and at most {_MAX_BINS:,}, not {self.bins}")
        check_positive("steepness", self.steepness)
        check_count("full_count", self.full_count)
        check_choice("finest", self.finest, ("centre", "tails"))

    def own_readings(self) -> tuple[Reading, ...]:
        return (NeuronStates(),)

    def finish(self, fitting: Fitting) -> None:
        steps = torch.linspace(0, 1, self.bins // 2 + 1, dtype=torch.float64)[1:]
        if self.finest == "centre":
            lower = (steps * (math.sqrt(_BASE) - 1)).log1p() / math.log(_BASE)
        else:
            lower = _LEAST_STATE * (0.5 / _LEAST_STATE) ** steps
        self.edges = torch.cat([lower, 1 - lower[:-1].flip(0)]).logit().div(self.steepness).float().to(fitting.device)
        self.coverages, states = [], fitting.val.reading(NeuronStates())
        for bins in self._bins(states):
            counts = bins.new_zeros(self.bins, bins.shape[1]).scatter_add_(0, bins, torch.ones_like(bins))
            self.coverages.append((counts / self.full_count).clamp_max(1).float())
        # OOD inputs tend to have small gradients. Where the bins around ½ are full, that counts as well covered.
        unsure = self._coverage([_UNSURE * block for block in states])
        if unsure.median() >= self._coverage(states).quantile(_USUAL_RATE):
            warn_unsuitable(
                f"nac with steepness={self.steepness:g} takes inputs that this model is wholly unsure of for ordinary "
                f"ones, so it may score OOD inputs higher than ID ones: try steepness={10 * self.steepness:g} or "
                "more, or tune it"
            )

    def evaluate(self, batch: Batch) -> Tensor:
        return self._coverage(batch.reading(NeuronStates()))

    def _coverage(self, states: list[Tensor]) -> Tensor:
        pairs = zip(self.coverages, self._bins(states), strict=True)
        return torch.stack([coverage.gather(0, bins).mean(1) for coverage, bins in pairs]).sum(0)

    def _bins(self, states: list[Tensor]) -> list[Tensor]:
        # The edges are those of the sigmoid's argument, as float32 cannot tell states near ½ or 1 apart.
        return [torch.bucketize(block.contiguous(), self.edges, right=True) for block in states]
