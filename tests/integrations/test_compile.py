"""The kernels inside `torch.compile`."""

import copy
import pickle

import pytest
import torch

from trajkern import ops


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


BANK = ops.KnnBank(randn(50, 8))
GAUSSIAN = ops.Mahalanobis(randn(3, 8), torch.eye(8), (randn(8), 2 * torch.eye(8)))
SURPRISE = ops.Surprise(randn(3, 4, 8), randn(3, 8), randn(5, 8), randn(5), randn(8, 5), randn(8), randn(3, 8).exp())
LINEAR = ops.LinearSurprise(randn(3, 13), [randn(5, 3), randn(5, 5)], randn(10).exp())


def everything(states):
    x = 2 * states[:, -1]
    distance, classes, background = GAUSSIAN.nearest_and_background(x)
    terms = SURPRISE(states, GAUSSIAN.nearest(x)[1])
    linear = LINEAR(ops.fold_roots([x[:, :3], x, states[:, 0]], 5), classes)
    return BANK.kth_distance(x, 5) + distance - background, classes, *BANK.topk(x, 3), -terms, linear


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_one_graph_for_any_batch(backend):
    torch.compiler.reset()
    compiled = torch.compile(everything, fullgraph=True, dynamic=True, backend=backend)
    for count in (7, 12):
        states = randn(count, 4, 8)
        torch.testing.assert_close(compiled(states), everything(states))
        states.requires_grad_()


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("knn", (randn(6, 8), BANK._handle, 4, False)),
        ("knn", (randn(6, 8).double(), BANK._handle, 4, True)),
        ("mahalanobis", (randn(8, 6).T, GAUSSIAN._handle, False)),
        ("mahalanobis", (randn(6, 8), GAUSSIAN._handle, True)),
        ("surprise", (randn(2, 4, 8), torch.tensor([0, 2]), SURPRISE._handle)),
        ("linear_surprise", (randn(4, 13), torch.tensor([0, 2, 1, 0]), LINEAR._handle, 2)),
    ],
)
def test_the_shape_functions_agree_with_the_kernels(name, arguments):
    assert set(torch.library.opcheck(getattr(torch.ops.trajkern, name), arguments).values()) == {"SUCCESS"}


def test_each_bank_and_each_copy_answers_for_itself():
    search, x = torch.compile(lambda bank, x: bank.kth_distance(x, 2), fullgraph=True, backend="aot_eager"), randn(4, 8)
    copies = copy.deepcopy(ops.KnnBank(randn(9, 8))), pickle.loads(pickle.dumps(ops.KnnBank(randn(10, 8))))
    for bank in (BANK, *copies):
        assert torch.equal(search(bank, x), bank.kth_distance(x, 2))


def test_bad_calls_still_raise():
    with pytest.raises(ValueError, match="k = 51"):
        torch.compile(lambda x: BANK.topk(x, 51), fullgraph=True, backend="aot_eager")(randn(4, 8))
    with pytest.raises(RuntimeError, match="does not exist in this process"):
        torch.ops.trajkern.knn(randn(4, 8), SURPRISE._handle, 1, True)
