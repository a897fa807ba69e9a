"""One small instance of each op behind one signature, for tests of what they all promise."""

import torch
from oracles import DATA, gaussian, linear_predictor, predictor, surprise_on

from trajkern import ops

NAMES = ("knn", "mahalanobis", "surprise", "linear_surprise")
WIDTH = 72


def build(name, device, rows=600):
    """The op, and a function from (B, WIDTH) inputs to a tuple of its results."""
    data = DATA["clustered"](rows, WIDTH)
    if name == "knn":
        op = ops.KnnBank(data.to(device))
        return op, lambda x: (*op.topk(x, 5), op.kth_distance(x, 9))
    if name == "mahalanobis":
        means, covariance = gaussian(data, 40)
        op = ops.Mahalanobis(means, covariance, background=(means[0], 2 * covariance)).to(device)
        return op, op.nearest_and_background
    if name == "surprise":
        op, shape = surprise_on(device, predictor(2, 3, WIDTH // 3, 40)), (3, WIDTH // 3)
    else:
        op, shape = ops.LinearSurprise(**linear_predictor(2, [20, WIDTH - 39, 19])).to(device), (WIDTH,)

    def call(x):
        classes = torch.ones(len(x), dtype=torch.int64, device=x.device if torch.is_tensor(x) else "cpu")
        return (op(x.reshape(len(x), *shape), classes),)

    return op, call


def inputs(count, device):
    return DATA["clustered"](count + 3, WIDTH)[3:].to(device)


def same(first, second):
    return all(torch.equal(a.cpu(), b.cpu()) for a, b in zip(first, second, strict=True))
