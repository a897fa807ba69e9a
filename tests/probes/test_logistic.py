"""The batched solver against scikit-learn."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

from trajkern.probes.logistic import Design, Regression, fit_logistic


def problem(seed, rows, width, classes):
    random = np.random.default_rng(seed)
    columns = np.r_[np.arange(classes), random.integers(0, classes, rows - classes)]
    mixed = random.normal(size=(rows, width)) @ (random.normal(size=(width, width)) / np.arange(1, width + 1)).T
    return torch.tensor(mixed + 0.4 * random.normal(size=(classes, width))[columns] + 5).float(), torch.tensor(columns)


def objective(weights, design, columns, cost, row_weights=None):
    probabilities = (design.rows[: len(columns)].double() @ weights.double().T).softmax(1)
    loss = log_loss(columns, probabilities, sample_weight=row_weights, normalize=False)
    return (loss + float(weights[:, :-1].square().sum()) / (2 * cost)) / len(columns)


def sklearn_weights(design, columns, cost, row_weights=None):
    rows = design.rows[: len(columns), :-1].double()
    model = LogisticRegression(C=cost, tol=1e-9, max_iter=5000).fit(rows, columns, row_weights)
    return torch.from_numpy(np.c_[model.coef_, model.intercept_])


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.integers(0, 99), st.integers(20, 150), st.integers(1, 110), st.integers(3, 7))
def test_every_cost_reaches_the_optimum(seed, rows, width, classes):
    inputs, columns = problem(seed, rows, width, classes)
    design, costs = Design(inputs), (0.001, 0.1, 10)
    (fitted,) = fit_logistic([Regression(design, costs)], columns, classes)
    for weights, cost in zip(fitted, costs, strict=True):
        best = objective(sklearn_weights(design, columns, cost), design, columns, cost)
        assert objective(weights, design, columns, cost) == pytest.approx(best, abs=5e-3)


def test_a_batch_of_designs_gives_what_each_gives_alone():
    inputs, columns = problem(0, 120, 30, 4)
    parts = (inputs[:, :10], inputs[:, 10:15], inputs[:, 20:], torch.ones(120, 10))
    regressions = [Regression(Design(part), (0.01, 1)) for part in parts]
    for together, regression in zip(fit_logistic(regressions, columns, 4), regressions, strict=True):
        torch.testing.assert_close(together, fit_logistic([regression], columns, 4)[0], atol=1e-2, rtol=0)


def test_row_weights_and_a_prefix_of_the_rows():
    inputs, columns = problem(1, 150, 12, 3)
    design, row_weights = Design(inputs), torch.tensor(np.random.default_rng(0).exponential(size=150)).float()
    (weights,) = fit_logistic([Regression(design, [1], row_weights=row_weights)], columns[:90], 3)[0]
    given = (design, columns[:90], 1, row_weights[:90].numpy())
    assert objective(weights, *given) == pytest.approx(objective(sklearn_weights(*given), *given), abs=1e-3)


def test_raw_weights_give_the_same_probabilities():
    inputs, columns = problem(2, 60, 8, 3)
    design = Design(1e4 * inputs)
    (weights,) = fit_logistic([Regression(design, [1])], columns, 3)[0]
    raw = torch.nn.functional.linear(1e4 * inputs, *design.raw(weights))
    torch.testing.assert_close(raw.softmax(1), (design.rows @ weights.T).softmax(1), atol=1e-4, rtol=0)
