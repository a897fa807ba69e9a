"""Strategies for arrays that are awkward but valid, and for ways to spoil them.

Values come from a seed, because drawing them one by one would leave no time for sizes that fill a tile.
"""

import math
from contextlib import contextmanager

import numpy as np
import torch
from hypothesis import strategies as st

from trajkern.ops import _cpu

FLOATS = st.sampled_from([np.float32, np.float64])
GENERATORS = st.integers(0, 2**32).map(np.random.default_rng)
JUNK = st.sampled_from([None, "text", b"bytes", 1.5, 2**70, (), [], [[1.0], []], {}, object()])

# Either side of the limits of the int8 codes, of float32 and of float64.
_SCALES = (1, 1, 1e-320, 1e-300, 1e-44, 1e-39, 1e-20, 1e-15, 1e17, 1e19, 1e38, 1e300)
_EXTREMES = (0.0, -0.0, -1.0, 1e-45, -1e-39, 1e19, 1e38, -3.4e38, 1.7e308)
_NUMPY_DTYPES = ("f2", "f4", "f8", "g", ">f4", "i1", "i4", "i8", "u1", "u4", "u8", "?", "c8", "O", "S4", "M8[s]")
_TORCH_DTYPES = (
    *(torch.float8_e4m3fn, torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.complex64),
    *(torch.bool, torch.uint8, torch.int16, torch.int32, torch.int64, torch.uint64),
)


def sizes(most, least=1):
    """Often at the edge of a vector, a tile, a panel or a block."""
    edges = [size + step for size in (1, 4, 8, 12, 16, 32, 48, 64, 72, 96, 128) for step in (0, -1, 1)]
    return st.sampled_from([size for size in edges if least <= size <= most]) | st.integers(least, most)


def cast(array, dtype):
    with np.errstate(all="ignore"):
        return np.asarray(array).astype(dtype)


@st.composite
def ordinary(draw, *shape, dtype=FLOATS):
    return draw(GENERATORS).standard_normal(shape).astype(draw(dtype))


@st.composite
def extreme(draw, *shape, dtype=FLOATS, finite=False):
    """Of any magnitude, with ties, and with a few entries or many replaced by the worst values."""
    random, dtype = draw(GENERATORS), draw(dtype)
    values = np.asarray(random.standard_normal(shape))
    kind = draw(st.sampled_from(["normal", "few values", "constant", "offset", "mixed"]))
    with np.errstate(all="ignore"):
        if kind == "mixed":
            values *= random.choice(_SCALES, shape[:1] + (1,) * len(shape[1:]))
        else:
            values = {"few values": values.round(), "constant": 0 * values + 1, "offset": values + 1e4}.get(
                kind, values
            )
            values = np.asarray(values * draw(st.sampled_from(_SCALES)))
    worst = st.sampled_from(_EXTREMES if finite else (math.nan, -math.nan, math.inf, -math.inf, *_EXTREMES))
    for value in draw(st.lists(worst, max_size=2)) if values.size else ():
        values.flat[random.integers(values.size, size=draw(st.sampled_from([1, 3, values.size])))] = value
    values = cast(values, dtype)
    return np.nan_to_num(values) if finite else values


def _at_offset(array, offset):
    """Flush with the end of its allocation, where a sanitizer sees the first byte too many."""
    moved = np.empty(offset + array.nbytes, np.uint8)[offset:].view(array.dtype).reshape(array.shape)
    moved[...] = array
    return moved


def _read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def _in_records(array):
    records = np.zeros(array.shape, [("value", array.dtype), ("flag", "u1")])
    records["value"] = array
    return records["value"]


def _tensor(array):
    return torch.from_numpy(array.copy())


NUMPY_LAYOUTS = {
    "dense": np.copy,
    "off a cache line": lambda array: _at_offset(array, array.itemsize),
    "misaligned": lambda array: _at_offset(array, 1),
    "Fortran": lambda array: array.copy("F"),
    "strided": lambda array: np.stack([array, array], -1)[..., 0],
    "rows reversed": lambda array: array[::-1].copy()[::-1],
    "columns reversed": lambda array: array[..., ::-1].copy()[..., ::-1],
    "a field of records": _in_records,
    "byte-swapped": lambda array: array.astype(array.dtype.newbyteorder()),
    "read-only": _read_only,
}
TORCH_LAYOUTS = {
    "tensor": _tensor,
    "tensor off a cache line": lambda array: torch.from_numpy(_at_offset(array, array.itemsize)),
    "transposed tensor": lambda array: torch.from_numpy(array.copy("F")),
    "strided tensor": lambda array: torch.stack([_tensor(array)] * 2, -1)[..., 0],
    "lazily negated tensor": lambda array: torch._neg_view(_tensor(-array)),
    "tensor with a gradient": lambda array: _tensor(array).requires_grad_(array.dtype.kind == "f"),
}


@st.composite
def laid_out(draw, array, layouts=NUMPY_LAYOUTS | TORCH_LAYOUTS):
    """The same values, elsewhere in memory."""
    return layouts[draw(st.sampled_from(list(layouts)))](array)


@st.composite
def reshaped(draw, array):
    shape = list(array.shape)
    change = draw(st.sampled_from(["one off", "an empty axis", "one axis fewer", "one axis more", "reversed", "0-d"]))
    axis = draw(st.integers(0, len(shape) - 1))
    if change == "one off":
        shape[axis] = abs(shape[axis] + draw(st.sampled_from([-1, 1])))
    elif change == "an empty axis":
        shape[axis] = 0
    elif change == "one axis fewer":
        del shape[axis]
    elif change == "one axis more":
        shape.insert(axis, 1)
    else:
        shape = shape[::-1] if change == "reversed" else []
    return np.resize(array, shape)


@st.composite
def overwritten(draw, array):
    """With other values, in the same shape and dtype."""
    how = draw(st.sampled_from(["a few bytes", "every byte", "negated", "shuffled", "extreme", "partly extreme"]))
    random, array = draw(GENERATORS), array.copy()
    if how == "negated":
        return -array
    if how == "shuffled":
        return random.permutation(array.ravel()).reshape(array.shape)
    if how.endswith("extreme"):
        values = cast(draw(extreme(*array.shape)), array.dtype)
        return values if how == "extreme" else np.where(random.random(array.shape) < 0.05, values, array)
    if memory_size := array.nbytes:
        places = random.integers(memory_size, size=4) if how == "a few bytes" else np.arange(memory_size)
        array.reshape(-1).view(np.uint8)[places] = random.integers(256, size=len(places))
    return array


def _retyped(array):
    return st.sampled_from(_NUMPY_DTYPES).map(lambda dtype: cast(array, dtype))


def _without_memory(array):
    """An enormous first axis, which must be refused before anything is allocated for it."""
    return st.just(np.empty((2**40, 0, *array.shape[2:]), array.dtype))


def spoiled_array(array):
    return st.one_of(
        overwritten(array),
        reshaped(array),
        _retyped(array),
        laid_out(array, NUMPY_LAYOUTS),
        _without_memory(array),
        JUNK,
    )


def spoiled_tensor(array):
    """What a damaged file can hold."""
    retyped = st.sampled_from(_TORCH_DTYPES).map(lambda dtype: _tensor(array).to(dtype))
    return st.one_of(overwritten(array).map(_tensor), reshaped(array).map(_tensor), retyped)


_EXOTIC = {
    "sparse": lambda array: _tensor(array).to_sparse(),
    "meta": lambda array: _tensor(array).to("meta"),
    "raw bits": lambda array: torch.zeros(array.shape, dtype=torch.uint8).view(torch.bits8),
    "expanded": lambda array: _tensor(array)[:1].expand(array.shape),
    "list": np.ndarray.tolist,
}


def spoiled(array):
    return st.one_of(spoiled_tensor(array), spoiled_array(array), laid_out(array, _EXOTIC))


@st.composite
def some_spoiled(draw, arrays, spoil, keep=lambda array: array):
    """A dict with at most two entries spoiled, since the first check that fails hides all the others."""
    names = draw(st.lists(st.sampled_from(list(arrays)), max_size=2, unique=True))
    return {name: draw(spoil(array)) if name in names else keep(array) for name, array in arrays.items()}


@st.composite
def bank_shapes(draw):
    """Rows, width and head. From 1,792 rows on a search has seeds, and from 8,208 on it shortens its lists."""
    count = draw(sizes(130) | st.integers(1792, 1900) | st.integers(8300, 8400))
    head = draw(st.sampled_from([0, 32, 64] if count < 8300 else [0, 0, 32]))
    return count, head + draw(sizes(40 if count < 8300 else 9)), head


@st.composite
def blank_banks(draw, values=ordinary):
    """What `_cpu.encode_bank` takes, by name. Unlike `build_index`, it gives even a small bank a head."""
    (count, width, head), random = draw(bank_shapes()), draw(GENERATORS)
    rows, panels = draw(values(count, width)), -(-count // _cpu.PANEL)
    return {
        "rows": rows,
        "centre": rows[0].copy(),
        "mirror": np.linalg.qr(random.standard_normal((width, head))).Q.astype(np.float32, order="C"),
        "order": random.permutation(count),
        "heads": np.zeros((panels, head // 4, _cpu.PANEL), np.int32),
        "tails": np.zeros((panels, _cpu.tail_size(width, head) // 4, _cpu.PANEL), np.int32),
        "stats": np.zeros((panels, _cpu.PANEL_STATS), np.float32),
        "centroids": np.zeros((panels, head + 1), np.float32),
    }


def encoded(bank):
    _cpu.encode_bank("portable", tuple(bank.values()), 1)
    return bank


def ks(count):
    return st.sampled_from([1, min(2, count), min(7, count), count]) | st.integers(1, count)


@contextmanager
def may_refuse(*also):
    """Ends the block if the input is refused, with a reason."""
    try:
        yield
    except (ValueError, TypeError, *also) as error:
        if not str(error):
            raise
