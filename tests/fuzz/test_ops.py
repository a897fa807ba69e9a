"""The public ops. Valid input, however awkward, gets the float64 answer; other input gets a reason or a sane result."""

import math
from contextlib import contextmanager
from itertools import pairwise

import numpy as np
import pytest
import torch
from awkward import (
    FLOATS,
    GENERATORS,
    JUNK,
    TORCH_LAYOUTS,
    blank_banks,
    encoded,
    extreme,
    ks,
    laid_out,
    may_refuse,
    ordinary,
    overwritten,
    sizes,
    some_spoiled,
    spoiled,
    spoiled_tensor,
)
from expectations import assert_classes, assert_exact_neighbours, assert_form, assert_neighbours
from hypothesis import given
from hypothesis import strategies as st

from trajkern.io import storage
from trajkern.ops import KnnBank, LinearSurprise, Mahalanobis, Surprise, backend, fold_roots
from trajkern.ops.paths import MeanOver, PathProjector, project_path, unit
from trajkern.ops.surprise import twin

# Drawn, since a parametrised test would repeat the same seeded examples on each back end.
MACHINES = st.tuples(st.sampled_from([*backend.cpu_targets(), "reference"]), st.sampled_from([1, 2, 3, 5]))
VALUES = st.sampled_from([ordinary, extreme])
FLOAT32 = st.just(np.float32)


@contextmanager
def running_on(machine):
    (name, threads), before = machine, torch.get_num_threads()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(backend.VARIABLE, name)
        torch.set_num_threads(threads)
        try:
            yield
        finally:
            torch.set_num_threads(before)


def tensors(arrays):
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


@st.composite
def saved(draw, arrays):
    """A state dict as a damaged file may hold it."""
    state = draw(some_spoiled(arrays, spoiled_tensor, torch.from_numpy))
    change = draw(st.sampled_from([None, None, None, None, "missing", "extra"]))
    if change == "missing":
        del state[draw(st.sampled_from(list(state)))]
    return state | ({"extra": torch.zeros(1)} if change == "extra" else {})


# From 4,096 rows of 128 on, a bank has a head.
BANK_SHAPES = st.tuples(sizes(300), sizes(130)) | st.sampled_from([(1, 1), (33, 1), (2000, 40), (8300, 3), (4097, 129)])


@given(data=st.data(), shape=BANK_SHAPES, machine=MACHINES)
def test_knn_is_exact(data, shape, machine):
    rows = data.draw(ordinary(*shape) | extreme(*shape, finite=True))
    queries = np.concatenate([rows[:1], data.draw(data.draw(VALUES)(data.draw(sizes(20, 0)), shape[1]))])
    k = data.draw(ks(len(rows)))
    with running_on(machine):
        bank = KnnBank(data.draw(laid_out(rows)))
        distances, indices = bank.topk(data.draw(laid_out(queries)), k)
    assert_exact_neighbours(distances, indices, queries, k, rows)
    np.testing.assert_array_equal(bank.kth_distance(queries, k), distances[:, -1])


@given(data=st.data(), count=sizes(70), width=sizes(40), in_chunks=st.booleans(), machine=MACHINES)
def test_knn_with_bad_arguments(data, count, width, in_chunks, machine):
    arrays = {"rows": data.draw(ordinary(count, width)), "queries": data.draw(extreme(data.draw(sizes(13, 0)), width))}
    rows, queries = data.draw(some_spoiled(arrays, spoiled)).values()
    odd_ks = [0, -1, count + 1, 2**63, True, np.uint8(1), np.ones(2, int), torch.tensor(1), torch.tensor(1.0)]
    k = data.draw(ks(count) | st.sampled_from(odd_ks) | JUNK)
    with running_on(machine), may_refuse():
        bank = KnnBank.from_chunks([arrays["rows"], rows]) if in_chunks else KnnBank(rows)
        distances, indices = bank.topk(queries, k)
        assert_form(distances, (len(queries), int(k)))
        assert torch.equal(indices == -1, distances.isnan())
        assert ((indices >= -1) & (indices < len(bank))).all()


@given(data=st.data(), bank=blank_banks().map(encoded), mapped=st.booleans(), machine=MACHINES)
def test_knn_with_a_damaged_index(data, bank, mapped, machine):
    count, width = bank["rows"].shape
    queries, k = data.draw(data.draw(VALUES)(data.draw(sizes(20)), width)), data.draw(ks(count))
    arrays = {name if name == "rows" else f"index.{name}": part for name, part in bank.items()}
    if data.draw(st.booleans()):
        state = data.draw(saved(arrays))
    else:  # only values, which pass the checks of shapes and reach the kernel
        names = data.draw(st.lists(st.sampled_from(list(arrays)), min_size=1, max_size=3))
        state = tensors(arrays | {name: data.draw(overwritten(arrays[name])) for name in names})
    with pytest.MonkeyPatch.context() as patch, running_on(machine), may_refuse(KeyError):
        if mapped:  # then the rows are not read, so they may hold anything
            patch.setattr(storage, "MAPPED_BYTES", 1)
        op = KnnBank.from_state_dict(state)
        assert_neighbours(*op.topk(queries, k), queries, k, len(op))
        assert_form(op.kth_distance(queries, k), (len(queries),))


def covariances(width):
    """Well conditioned."""
    return ordinary(width, width, dtype=st.just(np.float64)).map(lambda a: a @ a.T / width + np.eye(width))


def quadratic_form(gaps, covariance):
    return (gaps @ np.linalg.inv(covariance) * gaps).sum(-1)


@given(data=st.data(), count=sizes(70), width=sizes(70), batch=sizes(80, 0), dtype=FLOATS, machine=MACHINES)
def test_mahalanobis_at_any_scale(data, count, width, batch, dtype, machine):
    powers = [0, -60, 60] if dtype is np.float32 else [0, -60, 60, -140, 140, -500, 500]
    scale = 2.0 ** data.draw(st.sampled_from(powers))
    means, x = (data.draw(ordinary(rows, width, dtype=st.just(dtype))).astype(float) for rows in (count, batch))
    covariance, centre = data.draw(covariances(width)), means.mean(0).astype(dtype).astype(float)

    def given_as(array, factor):
        return data.draw(laid_out((array * factor).astype(dtype)))

    with running_on(machine):
        background = given_as(centre, scale), given_as(2 * covariance, scale**2)
        op = Mahalanobis(given_as(means, scale), given_as(covariance, scale**2), background)
        op = Mahalanobis.from_state_dict(op.state_dict())
        distances, classes, to_background = op.nearest_and_background(given_as(x, scale))
    assert_classes(distances, classes, batch, count)
    exact = quadratic_form(x[:, None] - means, covariance)
    np.testing.assert_allclose(distances, exact.min(1), rtol=1e-3)
    np.testing.assert_allclose(distances, exact[np.arange(batch), classes.numpy()], rtol=1e-3)
    np.testing.assert_allclose(to_background, quadratic_form(x - centre, 2 * covariance), rtol=1e-3)


def check_mahalanobis(op, x):
    distances, classes = op.nearest(x)
    assert_classes(distances, classes, len(x), len(op.state_dict()["means"]))
    assert_form(op.nearest_and_background(x)[2], (len(x),))


@given(data=st.data(), count=sizes(40), width=sizes(40), values=VALUES, machine=MACHINES)
def test_mahalanobis_with_bad_arguments(data, count, width, values, machine):
    symmetric = extreme(width, width, finite=True).map(lambda a: np.maximum(a, a.T))
    matrices = covariances(width) | extreme(width, finite=True).map(lambda a: np.diag(abs(a))) | symmetric
    arrays = {
        "means": data.draw(ordinary(count, width) | extreme(count, width, finite=True)),
        "covariance": data.draw(matrices),
        "background mean": data.draw(extreme(width, finite=True)),
        "background covariance": data.draw(matrices),
        "x": data.draw(values(data.draw(sizes(13, 0)), width)),
    }
    means, covariance, *background, x = data.draw(some_spoiled(arrays, spoiled)).values()
    background = data.draw(st.sampled_from([background, background, background, background[:1]]) | JUNK)
    with running_on(machine), may_refuse():
        op = Mahalanobis(means, covariance, background)
        assert all(tensor.isfinite().all() for tensor in op.state_dict().values())
        check_mahalanobis(op, x)


@given(data=st.data(), count=sizes(40), width=sizes(70), machine=MACHINES)
def test_mahalanobis_with_a_damaged_state(data, count, width, machine):
    def values(*shape, dtype=FLOATS):
        return data.draw(ordinary(*shape, dtype=dtype) | extreme(*shape, dtype=dtype, finite=True))

    arrays = {"means": values(count, width), "background_mean": values(width)}
    for name in ("factor", "background_factor"):  # a float64 one would go to the twin
        arrays[name] = np.triu(values(data.draw(sizes(width)), width, dtype=FLOAT32))
    state, x = data.draw(saved(arrays)), data.draw(extreme(data.draw(sizes(80, 0)), width))
    with running_on(machine), may_refuse(KeyError):
        check_mahalanobis(Mahalanobis.from_state_dict(state), np.concatenate([x, arrays["means"][:2]]))


@st.composite
def surprise_calls(draw, values):
    """A model, states and classes."""
    count, layers, width, hidden, batch = draw(st.tuples(sizes(4), sizes(9, 2), sizes(70), sizes(70), sizes(50, 0)))
    model = {
        "routes": draw(values(count, layers, width)),
        "depth": draw(values(layers - 1, width)),
        "w1": draw(values(hidden, width)) / width**0.5,
        "b1": draw(values(hidden)),
        "w2": draw(values(width, hidden)) / hidden**0.5,
        "b2": draw(values(width)),
        "variance": abs(draw(values(layers - 1, width))) + 0.5,
    }
    return model, draw(values(batch, layers, width)), draw(GENERATORS).integers(count, size=batch)


@given(data=st.data(), call=surprise_calls(ordinary), machine=MACHINES)
def test_surprise_matches_its_twin(data, call, machine):
    model, states, classes = call
    states[:1, :, -1] = data.draw(st.sampled_from([0, math.nan, math.inf]))
    with running_on(machine):
        op = Surprise(**{name: data.draw(laid_out(array)) for name, array in model.items()})
        terms = op(data.draw(laid_out(states)), data.draw(laid_out(classes)))
    exact = twin.pack(**tensors(model))(torch.from_numpy(states), torch.from_numpy(classes))
    finite = exact.isfinite()
    assert torch.equal(terms.isfinite(), finite)
    torch.testing.assert_close(terms[finite], exact[finite], rtol=1e-4, atol=1e-4)


@given(data=st.data(), call=surprise_calls(ordinary), from_file=st.booleans(), bfloat16=st.booleans(), machine=MACHINES)
def test_surprise_with_bad_arguments(data, call, from_file, bfloat16, machine):
    model, states, classes = call
    name, count = data.draw(st.sampled_from(list(model))), len(model["routes"])
    model[name] = abs(data.draw(st.just(model[name]) | extreme(*model[name].shape, finite=True)))
    classes[-1:] = data.draw(st.sampled_from([0, 0, count - 1, count, -1, 2**32, -(2**63)]))
    states, labels = data.draw(some_spoiled({"states": states, "classes": classes}, spoiled)).values()
    flag = data.draw(st.sampled_from([np.array([int(bfloat16)]), np.ones(2)]))
    state = data.draw(saved(model | {"bfloat16": flag}) if from_file else some_spoiled(model, spoiled))
    with running_on(machine), may_refuse():
        op = Surprise.from_state_dict(state) if from_file else Surprise(**state, bfloat16=bfloat16)
        assert all(tensor.isfinite().all() for tensor in op.state_dict().values())
        terms = op(states, labels)
        assert_form(terms, (len(states), op.state_dict()["routes"].shape[1] - 1))
        assert labels is not classes or ((classes >= 0) & (classes < len(op.state_dict()["routes"]))).all()


@st.composite
def linear_calls(draw):
    """A model, paths and classes."""
    count, widths, batch = draw(st.tuples(sizes(4), st.lists(sizes(70), min_size=2, max_size=5), sizes(100, 0)))
    model = {
        "routes": draw(ordinary(count, sum(widths))),
        "weights": [draw(ordinary(after, before)) / before**0.5 for before, after in pairwise(widths)],
        "variance": abs(draw(ordinary(sum(widths[1:])))) + 0.5,
    }
    return model, draw(ordinary(batch, sum(widths))), draw(GENERATORS).integers(count, size=batch)


@given(data=st.data(), call=linear_calls(), machine=MACHINES)
def test_linear_surprise_matches_its_twin(data, call, machine):
    model, paths, classes = call
    paths[:1, -1] = data.draw(st.sampled_from([0, math.nan, math.inf]))
    with running_on(("reference", 1)):
        exact = LinearSurprise(**model)(paths, classes)
    with running_on(machine):
        weights = [data.draw(laid_out(matrix)) for matrix in model["weights"]]
        op = LinearSurprise(data.draw(laid_out(model["routes"])), weights, data.draw(laid_out(model["variance"])))
        terms = op(data.draw(laid_out(paths)), data.draw(laid_out(classes)))
    finite = exact.isfinite()
    assert torch.equal(terms.isfinite(), finite)
    torch.testing.assert_close(terms[finite], exact[finite], rtol=1e-4, atol=1e-4)


@given(data=st.data(), call=linear_calls(), machine=MACHINES)
def test_linear_surprise_from_a_damaged_file(data, call, machine):
    model, paths, classes = call
    state = data.draw(saved({name: tensor.numpy() for name, tensor in LinearSurprise(**model).state_dict().items()}))
    paths, classes = data.draw(some_spoiled({"paths": paths, "classes": classes}, spoiled)).values()
    with running_on(machine), may_refuse():
        op = LinearSurprise.from_state_dict(state)
        assert all(tensor.isfinite().all() for tensor in op.state_dict().values())
        assert_form(op(paths, classes), (len(paths), len(state["widths"]) - 1))


@given(data=st.data(), batch=sizes(40, 0), width=sizes(70), values=VALUES, machine=MACHINES)
def test_folded_roots_match_their_twin(data, batch, width, values, machine):
    arrays = [
        data.draw(values(batch, size, dtype=FLOAT32))
        for size in data.draw(st.lists(sizes(200), min_size=1, max_size=3))
    ]
    with running_on(("reference", 1)):
        exact = fold_roots([torch.from_numpy(array).double() for array in arrays], width)
    with running_on(machine):
        path = fold_roots([data.draw(laid_out(array, TORCH_LAYOUTS)) for array in arrays], width)
    torch.testing.assert_close(path, exact, rtol=1e-5, atol=1e-5, equal_nan=True)


@given(data=st.data(), shape=st.lists(sizes(20, 0), min_size=1, max_size=4), machine=MACHINES)
def test_a_mean_is_torchs(data, shape, machine):
    x = data.draw(laid_out(data.draw(ordinary(*shape)), TORCH_LAYOUTS))
    rank = len(shape)
    usual = st.sampled_from([tuple(range(2, rank)), tuple(range(1, rank - 1))])
    axes = data.draw(usual | st.lists(st.integers(-rank - 1, rank) | st.just(64), max_size=3).map(tuple))
    try:
        exact = x.double().mean(axes).float()
    except (IndexError, RuntimeError) as error:
        with running_on(machine), pytest.raises(type(error)):
            MeanOver(axes)(x)
    else:
        with running_on(machine):
            torch.testing.assert_close(MeanOver(axes)(x), exact, rtol=0, atol=1e-5, equal_nan=True)


@given(data=st.data(), width=sizes(70), dtype=st.sampled_from([np.float16, np.float32, np.float64]))
def test_a_unit_vector_is_finite(data, width, dtype):
    x = torch.from_numpy(data.draw(extreme(3, width, dtype=st.just(dtype), finite=True)))
    assert unit(x).isfinite().all()


@st.composite
def path_calls(draw):
    """States, and a matrix for each run of one width."""
    batch, columns, widths = draw(st.tuples(sizes(80, 0), sizes(70), st.lists(sizes(70), min_size=1, max_size=3)))
    widths = list(dict.fromkeys(widths))
    states = [draw(ordinary(batch, width)) for width in widths for _ in range(draw(sizes(2)))]
    return states, [draw(ordinary(width, columns, dtype=FLOAT32)) / width**0.5 for width in widths]


@given(data=st.data(), call=path_calls(), unit_states=st.booleans(), machine=MACHINES)
def test_a_path_matches_its_twin(data, call, unit_states, machine):
    states, matrices = ([data.draw(laid_out(array, TORCH_LAYOUTS)) for array in arrays] for arrays in call)
    with running_on(machine):
        path = PathProjector()(states, matrices, unit_states=unit_states)
    torch.testing.assert_close(path, project_path(states, matrices, unit_states=unit_states), rtol=0, atol=1e-4)


@given(data=st.data(), call=path_calls(), unit_states=st.booleans(), machine=MACHINES)
def test_a_path_with_bad_arguments(data, call, unit_states, machine):
    states, matrices = (
        list(data.draw(some_spoiled(dict(enumerate(arrays)), spoiled_tensor, torch.from_numpy)).values())
        for arrays in call
    )
    states, matrices = (items[: data.draw(st.sampled_from([None, None, None, -1, 0]))] for items in (states, matrices))
    with running_on(machine), may_refuse(RuntimeError):  # as torch, in the twin, refuses a shape or a dtype
        path = PathProjector()(states, matrices, unit_states=unit_states)
        assert path.shape[:2] == (len(states[0]), len(states))
        assert path.dtype is torch.float32
