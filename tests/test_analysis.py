"""The analysis, on paths whose answers are known."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import pdist
from sklearn.model_selection import LeaveOneOut, cross_val_score
from sklearn.neighbors import NearestCentroid

from trajkern import Activations, analysis
from trajkern.errors import MissingInputError, TooLittleDataError


def random_paths(seed, widths, count=30):
    random, labels = np.random.default_rng(seed), np.arange(count) % 3
    states = [random.normal(size=(count, width)) + random.normal(size=(3, width))[labels] for width in widths]
    return Activations(states=states, labels=np.array(["c", "a", "b"])[labels])


def autoregression(*coefficients, count=1200):
    """Six residuals of unit variance, each a weighted sum of those before it plus noise, around large class routes."""
    random, labels = np.random.default_rng(0), np.arange(count) % 2
    residuals = list(random.normal(size=(len(coefficients), count, 4)))
    while len(residuals) < 6:
        carried = sum(weight * residuals[-lag] for lag, weight in enumerate(coefficients, 1))
        residuals.append(carried + (1 - np.square(coefficients).sum()) ** 0.5 * random.normal(size=(count, 4)))
    return Activations(states=[r + 5 * random.normal(size=(2, 4))[labels] for r in residuals], labels=labels)


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(0, 99), st.lists(st.integers(2, 4), min_size=2, max_size=5))
def test_an_update_is_its_class_mean_plus_an_innovation(seed, widths):
    acts = random_paths(seed, widths)
    for block, update in enumerate(analysis.decompose(acts)):
        assert update.projected == (widths[block] != widths[block + 1])
        step = update.after - update.before if update.projected else acts.states[block + 1] - acts.states[block]
        torch.testing.assert_close(update.transport[update.classes] + update.innovation, step.float())
        torch.testing.assert_close(update.transport[0], step[acts.labels == "a"].mean(0).float())


def test_the_profile_against_independent_values():
    acts = random_paths(0, [5, 5, 3])
    states, profile = [state.numpy() for state in acts.states], analysis.profile(acts)
    step = states[1] - states[0]
    within = sum(np.square(step[acts.labels == c] - step[acts.labels == c].mean(0)).sum() for c in "abc")
    accuracies = [cross_val_score(NearestCentroid(), state, acts.labels, cv=LeaveOneOut()).mean() for state in states]
    assert profile.movement[0] == pytest.approx(np.linalg.norm(step) / np.linalg.norm(states[0]), rel=1e-5)
    assert profile.residual_share[0] == pytest.approx(within * 30 / 27 / np.square(step).sum(), rel=1e-5)
    assert profile.deformation[1] == pytest.approx(1 - np.corrcoef(pdist(states[1]), pdist(states[2]))[0, 1], rel=1e-5)
    assert profile.prototype_gain.tolist() == pytest.approx(np.diff(accuracies), abs=1e-6)
    assert profile.projected.tolist() == [False, True]


def test_a_shift_moves_without_deforming_and_an_identity_does_nothing():
    (state,) = random_paths(0, [5]).states
    profile = analysis.profile(Activations(states=[state, state + 3, state + 3]))
    assert profile.movement[0] > 1
    assert [profile.movement[1], *profile.deformation, *profile.residual_share] == pytest.approx([0] * 5, abs=1e-6)


def test_continuity_recovers_a_markov_chain():
    state = torch.get_rng_state()
    result = analysis.continuity(autoregression(0.8), hidden=64, epochs=15)
    assert torch.equal(torch.get_rng_state(), state)
    assert result.by_distance == pytest.approx([0.64**distance for distance in (1, 2, 3, 4)], abs=0.06)
    same = (result.matched, result.history, result.shuffled_history, result.reverse, result.gru, result.gru_reverse)
    assert same == pytest.approx([0.64] * 6, abs=0.07)
    assert result.shuffled == pytest.approx(0, abs=0.03)
    assert result.permuted == pytest.approx(np.mean(0.64 ** np.abs(np.diff(result.permutation))), abs=0.1)
    assert analysis.plot_continuity({"$a": result, "b": result}).axes[1].lines[0].get_ydata()[0] == result.matched


def test_history_and_the_gru_find_what_one_step_cannot():
    result = analysis.continuity(autoregression(0, 0.9), hidden=64, epochs=15)
    assert max(result.matched, result.shuffled_history) < 0.05
    assert min(result.history, result.gru) > 0.4


@pytest.mark.parametrize("analyse", [analysis.decompose, analysis.profile, analysis.continuity])
def test_bad_input(analyse):
    with pytest.raises(MissingInputError, match="no states"):
        analyse(Activations(features=torch.ones(9, 2)))
    with pytest.raises(MissingInputError, match="two blocks"):
        analyse(random_paths(0, [3]))
    with pytest.raises(TooLittleDataError, match="there are 2"):
        analyse(random_paths(0, [3, 3], count=2))
    with pytest.raises(ValueError, match="row 0 of the data has a NaN"):
        analyse(Activations(states=[torch.ones(9, 2), torch.full((9, 2), torch.nan)]))
