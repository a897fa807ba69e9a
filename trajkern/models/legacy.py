"""Records a model by the rules of the first releases, so that the scorers which they fitted keep their scores."""

from collections.abc import Sequence
from dataclasses import replace

from torch import nn

from trajkern.core.cautions import caution
from trajkern.models.head import (
    DIVISIONS,
    LINEAR_OPERATIONS,
    PRODUCTS,
    FoundHead,
    find_any_head,
    find_head,
    steps_after,
)
from trajkern.models.layout import choose_pooling
from trajkern.models.structure import Structure, Tap, final_norm, find_structure
from trajkern.models.trace import ADDITIONS, Trace

RULES = 2
"""This numbers the rules that choose a model's output, head and pooling. Files without a number follow rules 1."""

_FOLLOWED = {*LINEAR_OPERATIONS, *DIVISIONS, *PRODUCTS, *ADDITIONS, "softmax", "log_softmax"}
_FOLLOWED -= {"avg_pool1d", "avg_pool3d", "adaptive_avg_pool1d", "adaptive_avg_pool3d"}


def checked_rules(rules: object) -> int:
    if not isinstance(rules, int) or not 1 <= rules <= RULES:
        raise ValueError(f"it follows recording rules {rules!r}, and this release knows 1 to {RULES}")
    return rules


def legacy_structure(trace: Trace, layers: Sequence[str] | None) -> Structure:
    """Returns the structure by rules 1, and warns if today's rules would record anything else."""
    current = find_structure(trace, layers, find_any_head(trace))
    old = _by_first_rules(trace, layers)
    if changes := _changes(old, current):
        caution(
            f"this scorer was fitted by an earlier release, which misread {' and '.join(changes)} of "
            f"{type(trace.root.module).__name__}. It keeps its old scores: fit a new Scorer to correct them"
        )
    return old


def rules_differ(trace: Trace, layers: Sequence[str] | None, structure: Structure) -> bool:
    """Tells whether rules 1 gave other activations for the same layers than `structure` gives."""
    try:
        return structure.noise is not None or bool(_changes(_by_first_rules(trace, layers), structure))
    except ValueError:
        return True


def _by_first_rules(trace: Trace, layers: Sequence[str] | None) -> Structure:
    trace = replace(trace, output=trace.outputs[trace.usual_path], output_path=trace.usual_path)
    terms = find_head(trace)
    followed = all(step.operation in _FOLLOWED for term in terms for step in steps_after(trace, term.call))
    if not followed or any(isinstance(term.call.module, nn.Conv1d | nn.Conv3d) for term in terms):
        terms = []
    structure = find_structure(trace, layers, FoundHead(terms, is_linear=bool(terms)))

    def as_before(tap: Tap) -> Tap:
        assert tap.call.output is not None
        return replace(tap, pooling=choose_pooling(trace, tap.call.output, f"layer {tap.name!r}"))

    states, head_taps = list(map(as_before, structure.states)), list(map(as_before, structure.head_taps))
    return replace(
        structure, states=states, head_taps=head_taps, final_norm=final_norm(trace, states), own_logits=False
    )


def _changes(old: Structure, new: Structure) -> list[str]:
    differs = {
        "the output": old.output != new.output,
        "the head": old.head_taps != new.head_taps,
        "the blocks' states": old.states != new.states,
    }
    return [part for part, is_different in differs.items() if is_different]
