"""The raw `_cpu` extension, which must be safe without the checks that Python makes before it."""

import math

import numpy as np
import pytest
from awkward import (
    GENERATORS,
    JUNK,
    NUMPY_LAYOUTS,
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
    spoiled_array,
)
from expectations import assert_classes, assert_exact_neighbours, assert_form, assert_neighbours
from hypothesis import given
from hypothesis import strategies as st

from trajkern.ops import _cpu

TARGETS = st.sampled_from(_cpu.targets())
FLOAT32 = st.just(np.float32)
VALUES = st.sampled_from([ordinary, extreme])
THREADS = st.sampled_from([1, 2, 3, 5, 0, -1, -(2**31)])
WILD_INTEGERS = st.sampled_from([0, -1, 1, 2**31 - 1, -(2**31), 2**31, 2**63 - 1, -(2**63), 2**64])


def spoil(value):
    if isinstance(value, np.ndarray):
        return spoiled_array(value)
    return st.sampled_from([value - 1, value + 1]) | WILD_INTEGERS | JUNK


def spoiled_call(data, **arguments):
    return data.draw(some_spoiled(arguments, spoil))


@given(width=WILD_INTEGERS | sizes(200), head=WILD_INTEGERS | sizes(200))
def test_tail_size(width, head):
    with may_refuse():
        assert 0 <= _cpu.tail_size(width, head) - (width - head) < 16


@given(name=st.sampled_from(["", "avx", "Portable", "portable\0"]) | JUNK)
def test_an_unknown_target(name):
    with pytest.raises((ValueError, TypeError), match=r"has no|incompatible"):
        _cpu.Projection(name, np.ones((1, 1), np.float32))


@given(target=TARGETS, data=st.data(), values=VALUES, threads=THREADS)
def test_a_sound_bank_with_any_head(target, data, values, threads):
    bank = data.draw(blank_banks(ordinary if values is ordinary else lambda *shape: extreme(*shape, finite=True)))
    rows = bank["rows"]
    queries = np.concatenate([rows[:2], data.draw(values(data.draw(sizes(50, 0)), rows.shape[1]))])
    k = data.draw(ks(len(rows)))
    _cpu.encode_bank(target, tuple(bank.values()), threads)
    op = _cpu.Knn(target, tuple(bank.values()))
    distances, indices = op.run(queries, k, False, threads)
    assert_exact_neighbours(distances, indices, queries, k, rows)
    np.testing.assert_array_equal(op.run(queries, k, True, 1)[0], distances[:, -1:])


@given(target=TARGETS, data=st.data(), bank=blank_banks(extreme), length=st.sampled_from([8, 8, 8, 8, 0, 7, 9]))
def test_encoding(target, data, bank, length):
    *parts, threads = spoiled_call(data, **bank, threads=data.draw(THREADS)).values()
    with may_refuse():
        assert _cpu.encode_bank(target, tuple(2 * parts)[:length], threads) is None


def search(data, bank):
    count, width = bank["rows"].shape
    queries = data.draw(data.draw(VALUES)(data.draw(sizes(50, 0)), width))
    return {"queries": queries, "k": data.draw(ks(count)), "threads": data.draw(THREADS)}


def check_search(target, parts, queries, k, threads):
    with may_refuse():
        op = _cpu.Knn(target, tuple(parts))
        assert_neighbours(*op.run(queries, k, False, threads), queries, k, len(parts[0]))
        assert_form(op.run(queries, k, True, threads)[0], (len(queries), 1))


@given(target=TARGETS, data=st.data(), bank=blank_banks().map(encoded))
def test_searching(target, data, bank):
    *parts, queries, k, threads = spoiled_call(data, **bank, **search(data, bank)).values()
    check_search(target, parts, queries, k, threads)


@given(target=TARGETS, data=st.data(), bank=blank_banks().map(encoded))
def test_searching_an_index_that_lies(target, data, bank):
    for name in data.draw(st.lists(st.sampled_from(sorted(bank)), min_size=1, max_size=3)):
        bank[name] = data.draw(overwritten(bank[name]))
    check_search(target, list(bank.values()), **search(data, bank))


@given(target=TARGETS, bank=blank_banks().map(encoded), random=GENERATORS, value=st.sampled_from([-1, math.nan]))
def test_stats_that_bound_nothing_are_refused(target, bank, random, value):
    bank["stats"].flat[random.integers(bank["stats"].size)] = value
    with pytest.raises(ValueError, match="negative or NaN"):
        _cpu.Knn(target, tuple(bank.values()))


@given(target=TARGETS, data=st.data(), bank=blank_banks().map(encoded), values=VALUES, with_background=st.booleans())
def test_mahalanobis(target, data, bank, values, with_background):
    classes, rank = bank["rows"].shape
    width = rank + data.draw(sizes(33, 0))
    background_rank, float64 = data.draw(sizes(width, 0)), st.just(np.float64)
    means, centre, *arrays, x, threads = spoiled_call(
        data,
        means=data.draw(values(classes, width)),
        centre=data.draw(values(width)),
        weights=data.draw(values(classes, width, dtype=float64)),
        offsets=data.draw(values(classes, dtype=float64)),
        factor=data.draw(values(rank, width, dtype=FLOAT32)),
        exact_factor=data.draw(values(rank * data.draw(st.booleans()), width, dtype=float64)),
        background=data.draw(values(background_rank, width, dtype=FLOAT32)),
        exact_background=data.draw(values(background_rank * data.draw(st.booleans()), width, dtype=float64)),
        x=data.draw(values(data.draw(sizes(80 if classes < 1000 else 4, 0)), width)),
        threads=data.draw(THREADS),
    ).values()
    with may_refuse():
        op = _cpu.Mahalanobis(target, means, centre, _cpu.Knn(target, tuple(bank.values())), *arrays)
        distances, labels, to_background = op.run(x, with_background, threads)
        assert_classes(distances, labels, len(x), classes)
        assert_form(to_background, (len(x) * with_background,))


@given(target=TARGETS, data=st.data(), values=VALUES, bfloat16=st.booleans())
def test_surprise(target, data, values, bfloat16):
    count, layers, width, hidden, batch = data.draw(
        st.tuples(sizes(4), sizes(9, 2), sizes(70), sizes(70), sizes(50, 0))
    )
    shapes = {"w1": (hidden, width), "bias1": (layers - 1, hidden), "w2": (width, hidden), "b2": (width,)}
    classes = data.draw(GENERATORS).integers(count, size=batch)
    classes[-1:] = data.draw(st.sampled_from([0, count - 1, count - 1, count, -1]))
    *model, states, classes, threads = spoiled_call(
        data,
        routes=data.draw(values(count, layers, width)),
        **{name: data.draw(values(*shape, dtype=FLOAT32)) for name, shape in shapes.items()},
        scale=data.draw(values(layers - 1, width, dtype=FLOAT32)),
        states=data.draw(values(batch, layers, width)),
        classes=classes,
        threads=data.draw(THREADS),
    ).values()
    with may_refuse():
        terms = _cpu.Surprise(target, *model, bfloat16).run(states, classes, threads)
        assert_form(terms, (len(states), states.shape[1] - 1))
        assert ((classes >= 0) & (classes < len(model[0]))).all()


@given(target=TARGETS, data=st.data(), values=VALUES)
def test_linear_surprise(target, data, values):
    count, widths, batch = data.draw(st.tuples(sizes(4), st.lists(sizes(70), min_size=2, max_size=5), sizes(100, 0)))
    classes = data.draw(GENERATORS).integers(count, size=batch)
    classes[-1:] = data.draw(st.sampled_from([0, count - 1, count - 1, count, -1]))
    *model, paths, classes, threads = spoiled_call(
        data,
        routes=data.draw(values(count, sum(widths))),
        weights=data.draw(values(int(np.dot(widths[1:], widths[:-1])), dtype=FLOAT32)),
        scale=data.draw(values(sum(widths[1:]), dtype=FLOAT32)),
        widths=np.array(widths),
        paths=data.draw(values(batch, sum(widths))),
        classes=classes,
        threads=data.draw(THREADS),
    ).values()
    with may_refuse():
        terms = _cpu.LinearSurprise(target, *model).run(paths, classes, threads)
        assert_form(terms, (len(paths), len(model[-1]) - 1))
        assert ((classes >= 0) & (classes < len(model[0]))).all()


@given(target=TARGETS, data=st.data(), values=VALUES, batch=sizes(40, 0), widths=st.lists(sizes(200), max_size=3))
def test_folding(target, data, values, batch, widths):
    arrays = [data.draw(laid_out(data.draw(values(batch, size, dtype=FLOAT32)), NUMPY_LAYOUTS)) for size in widths]
    width, threads, *states = spoiled_call(
        data, width=data.draw(sizes(70)), threads=data.draw(THREADS), **{f"state {i}": x for i, x in enumerate(arrays)}
    ).values()
    with may_refuse():
        if (path := _cpu.fold_roots(target, tuple(states), width, threads)) is not None:
            assert_form(path, (len(states[0]), sum(min(state.shape[1], width) for state in states)))


@given(target=TARGETS, data=st.data(), values=VALUES, unit=st.booleans())
def test_projection(target, data, values, unit):
    width, columns, batch, count, spare = data.draw(
        st.tuples(sizes(100), sizes(70), sizes(80, 0), sizes(3, 0), sizes(2, 0))
    )
    matrix, path, first, threads, *states = spoiled_call(
        data,
        matrix=data.draw(values(width, columns, dtype=FLOAT32)),
        path=np.zeros((batch, count + spare, columns), np.float32),
        first=data.draw(st.integers(-1, spare + 1) | st.just(spare)),
        threads=data.draw(THREADS),
        **{f"state {i}": data.draw(values(batch, width, dtype=FLOAT32)) for i in range(count)},
    ).values()
    with may_refuse():
        op, before = _cpu.Projection(target, matrix), np.copy(path) if np.size(path) else None
        op.run(tuple(states), unit, path, first, threads)
        assert 0 <= first <= path.shape[1] - count
        if before is not None:
            others = [layer for layer in range(path.shape[1]) if not first <= layer < first + count]
            np.testing.assert_array_equal(path[:, others], before[:, others])


@given(
    target=TARGETS,
    data=st.data(),
    shape=st.lists(sizes(40), min_size=3, max_size=5).filter(lambda shape: math.prod(shape) < 3e5),
)
def test_pooling(target, data, shape):
    maps = data.draw(laid_out(data.draw(ordinary(*shape, dtype=FLOAT32)), NUMPY_LAYOUTS) | extreme(*shape))
    if data.draw(st.booleans()):
        maps = np.moveaxis(data.draw(ordinary(*shape, dtype=FLOAT32)), -1, 1)
    channels = data.draw(st.sampled_from([1, len(shape) - 1]) | st.integers(0, len(shape)))
    axes, maps, threads = spoiled_call(
        data, axes=(2 ** len(shape) - 2) ^ 2**channels, maps=maps, threads=data.draw(THREADS)
    ).values()
    with may_refuse():
        if (means := _cpu.pool(target, axes, maps, threads)) is None:
            return
        with np.errstate(all="ignore"):
            exact = maps.mean(tuple(axis for axis in range(64) if axes >> axis & 1), dtype=float)
        assert_form(means, exact.shape)
        if (abs(maps) < 10).all():
            np.testing.assert_allclose(means, exact, rtol=0, atol=1e-4)
