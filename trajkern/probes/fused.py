"""Holds fitted probes and their mixing, applies them, and gives their form in a file."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from trajkern.core.activations import Activations
from trajkern.ops import full_precision
from trajkern.probes.mixing import Mixing

FINAL, STATE, UPDATE = "final", "state", "update"
_MIXING_NUMBERS = ("alpha", "sharpness", "gate")


class Source(NamedTuple):
    """Says what a probe reads: the features, the state of `block`, or the update that `block` made."""

    kind: str
    block: int = -1

    def __call__(self, acts: Activations) -> Tensor:
        if self.kind == FINAL:
            assert acts.features is not None
            return acts.features.float()
        assert acts.states is not None
        state = acts.states[self.block].float()
        return state - acts.states[self.block - 1].float() if self.kind == UPDATE else state


@dataclass(frozen=True)
class Probe:
    """Applies a linear classifier to one source."""

    source: Source
    cost: float
    """This is the probe's inverse regularisation, as scikit-learn's C."""
    weight: Tensor
    bias: Tensor

    def __call__(self, acts: Activations) -> Tensor:
        return linear(self.source(acts), self.weight, self.bias)

    def to(self, device: torch.device) -> "Probe":
        return replace(self, weight=self.weight.to(device), bias=self.bias.to(device))


@dataclass(frozen=True)
class FusedProbes:
    """Predicts by mixing the probe on the final state with those on the blocks."""

    final: Probe
    """This probe reads the features. Its weights already include its temperature."""
    probes: list[Probe]
    """These probes read the blocks, and are ordered from best to worst."""
    mixing: Mixing

    def log_probabilities(self, acts: Activations, fused: bool = True) -> Tensor:
        with full_precision():
            final = self.final(acts).log_softmax(1)
            return self.mixing(final, torch.stack([probe(acts) for probe in self.probes], 1)) if fused else final

    def to(self, device: torch.device) -> "FusedProbes":
        weights, temperatures = self.mixing.weights.to(device), self.mixing.temperatures.to(device)
        mixing = replace(self.mixing, weights=weights, temperatures=temperatures)
        return FusedProbes(self.final.to(device), [probe.to(device) for probe in self.probes], mixing)

    def dump(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        probes, mixing = [self.final, *self.probes], self.mixing
        described = [{**probe.source._asdict(), "cost": probe.cost} for probe in probes]
        tensors = {"mixing.weights": mixing.weights, "mixing.temperatures": mixing.temperatures}
        for number, probe in enumerate(probes):
            tensors[f"probe.{number}.weight"], tensors[f"probe.{number}.bias"] = probe.weight, probe.bias
        return {"probes": described, **{name: getattr(mixing, name) for name in _MIXING_NUMBERS}}, tensors

    @staticmethod
    def restore(description: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> "FusedProbes":
        final, *probes = (
            Probe(Source(e["kind"], e["block"]), e["cost"], tensors[f"probe.{n}.weight"], tensors[f"probe.{n}.bias"])
            for n, e in enumerate(description["probes"])
        )
        weights, temperatures = tensors["mixing.weights"], tensors["mixing.temperatures"]
        mixing = Mixing(weights, temperatures, *(description[name] for name in _MIXING_NUMBERS))
        return FusedProbes(final, probes, mixing)
