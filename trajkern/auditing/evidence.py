"""Estimates each group's class from the other groups alone: by its neighbours' votes, and by a linear classifier."""

import numpy as np
import torch
from torch import Tensor

from trajkern.auditing.graph import Graph
from trajkern.auditing.points import Points, sample_of

SMALLEST_CLASS = 3
NOISE = 0.05
"""This share of the labels is taken to be drawn at random, each class in proportion to its size."""

_RANK_OFFSET = 4
"""The neighbour of rank r, from 0, has a vote of 1 / (r + this)."""
_PRIOR_VOTES = 0.05
"""Each class gets this share of the votes for nothing, so that none is impossible."""
_RIDGE = 0.1
"""The penalty is this fraction of the mean eigenvalue of the rows' scatter."""
_LINEAR_SCALE = 5
"""It gives the classifier's outputs about the range of the votes' logarithms, so both weights can start at 1."""
_MOST_COLUMNS = 4096
"""Wider rows are judged by votes alone, since the classifier's cost grows with the cube of their width."""
_SAMPLE_ROWS, _VALUES_AT_ONCE = 2048, 1 << 21


class Evidence:
    """This class gives the probability of each class for any groups. No group's own label counts towards its result.

    `voters` has each group's class. Only the groups that are `is_ordinary` train the classifier and weigh the two
    sources, so that an outlier cannot upset either.
    """

    def __init__(self, points: Points, graph: Graph, voters: Tensor, class_count: int, is_ordinary: Tensor) -> None:
        self._points, self._graph, self._voters, self._is_ordinary = points, graph, voters, is_ordinary
        self.sizes = voters.bincount(minlength=class_count)
        self.shares = self.sizes.clamp_min(1) / len(voters)
        self.step = max(1, _VALUES_AT_ONCE // max(class_count, points.vectors.shape[1], graph.neighbours.shape[1]))
        ordinary = is_ordinary.nonzero()[:, 0]
        self._has_classifier = len(ordinary) > 1 and points.vectors.shape[1] <= _MOST_COLUMNS
        if self._has_classifier:
            self._fit_classifier(ordinary)
        sample = ordinary[sample_of(len(ordinary), min(_SAMPLE_ROWS, 4 * self.step))]
        self._weights = self._fit_weights(sample) if len(sample) else torch.ones(2, dtype=torch.float32, device="cpu")

    def probabilities(self, groups: Tensor) -> Tensor:
        return (self._sources(groups) @ self._weights).softmax(1)

    def votes(self, groups: Tensor) -> Tensor:
        """Returns each class's share of the votes that it could have, so a small one is not outvoted for its size."""
        classes = self._voters[self._graph.neighbours[groups]]
        k = classes.shape[1]
        weights = 1 / (torch.arange(k, dtype=torch.float32, device="cpu") + _RANK_OFFSET)
        votes = weights.new_zeros(len(groups), len(self.sizes)).scatter_add_(1, classes, weights.expand_as(classes))
        # A class of one or two rows, such as a misspelt label, must not win by being near.
        others = (self.sizes - self._own(groups).long()).clamp_min(SMALLEST_CLASS).clamp_max(k)
        return votes / weights.cumsum(0)[others - 1]

    def _own(self, groups: Tensor) -> Tensor:
        return self._voters[groups, None] == torch.arange(len(self.sizes), device="cpu")

    def _sources(self, groups: Tensor) -> Tensor:
        votes = (self.votes(groups) + _PRIOR_VOTES).log()
        return torch.stack([votes, _LINEAR_SCALE * self._linear(groups) if self._has_classifier else 0 * votes], 2)

    def _fit_classifier(self, groups: Tensor) -> None:
        """Fits a ridge regression from the points to their one-hot classes."""
        width, counts = self._points.vectors.shape[1], self._voters[groups].bincount(minlength=len(self.sizes))
        scatter = torch.zeros(width, width, dtype=torch.float64, device="cpu")
        sums = scatter.new_zeros(len(counts), width)
        for part in groups.split(self.step):
            rows = self._points[self._graph.leaders[part]].cpu().double()
            scatter.addmm_(rows.T, rows)
            sums.index_add_(0, self._voters[part], rows)
        mean, identity = sums.sum(0) / len(groups), torch.eye(width, dtype=torch.float64, device="cpu")
        scatter -= len(groups) * mean.outer(mean)
        scatter += (_RIDGE * scatter.diagonal().mean() + 1e-12 * len(groups)) * identity
        whitening = torch.linalg.solve_triangular(torch.linalg.cholesky(scatter), identity, upper=False).T
        self._mean, self._whitening, self._count = mean.float(), whitening.float(), len(groups)
        self._slopes = ((sums - counts[:, None] * mean) @ whitening).T.float()
        self._intercepts = (counts / len(groups)).float()

    def _linear(self, groups: Tensor) -> Tensor:
        """Returns what the regression would give each group had it been fitted without it, which has a closed form."""
        rows = (self._points[self._graph.leaders[groups]].cpu() - self._mean) @ self._whitening
        leverage = (rows.square().sum(1) + 1 / self._count).where(self._is_ordinary[groups], 0).clamp_max(0.9999)
        fitted = rows @ self._slopes + self._intercepts
        return ((fitted - leverage[:, None] * self._own(groups)) / (1 - leverage[:, None])).clamp(-1, 2)

    def _fit_weights(self, groups: Tensor) -> Tensor:
        """Returns the weights of the two sources under which the labels are likeliest."""
        from scipy.optimize import minimize  # it is slow to import

        sources, own, classes = self._sources(groups), self._own(groups), self._voters[groups]

        def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
            probabilities = (sources @ torch.from_numpy(weights).float()).softmax(1)
            kept = (1 - NOISE) * probabilities[own].double()
            likelihoods = kept + NOISE * self.shares[classes]
            slopes = sources[own] - (probabilities[:, None] @ sources)[:, 0]
            gradient = ((kept / likelihoods) @ slopes.double()).numpy()
            return float(((weights - 1) ** 2).sum() / 2 - likelihoods.log().sum().item()), weights - 1 - gradient

        return torch.from_numpy(minimize(loss, np.ones(2), jac=True, bounds=2 * [(0, 10)], tol=1e-6).x).float()
