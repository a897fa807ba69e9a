"""Reads fitting data once, checks it, and cuts it into chunks that do not depend on how it was batched."""

from collections.abc import Collection, Iterable, Iterator
from itertools import chain

from torch import Tensor

from trajkern.core.activations import Activations
from trajkern.core.errors import MissingInputError
from trajkern.detectors.framework.batch import (
    TENSOR_FIELDS,
    advice_on,
    check_layout,
    first_bad_row,
    layout_of,
    tensor_names,
    tensors_of,
)

Data = Activations | Iterable[Activations]

CHUNK_ROWS = 2048
"""This many rows make matrix products efficient, and a chunk of ResNet-50 states about 120 MB."""
_CHUNK_VALUES = 40_000_000
"""Wider rows, such as GRAM's, come in shorter chunks."""


def peek(data: Data, name: str) -> tuple[Activations, Data]:
    """Returns the first batch that has rows, and what to read in place of `data`. Errors call the data `name`."""
    batches = _batches(data, name)
    if (first := next(batches, None)) is None:
        raise ValueError(f"{name} is empty")
    return first, data if isinstance(data, Activations) else chain([first], batches)


def checked_chunks(
    data: Data, name: str, needs: Collection[str], optional: Collection[str] = (), *, may_be_empty: bool = False
) -> Iterator[Activations]:
    """Yields checked chunks that hold the labels, and the fields and readings in `needs` or `optional`."""
    row = 0
    # A generator may fill the same buffer again.
    for chunk in _rechunk(_selected(data, name, needs, optional), copy=not isinstance(data, Activations)):
        _check_finite(chunk, name, row)
        row += len(chunk)
        yield chunk
    if row == 0 and not may_be_empty:
        raise ValueError(f"{name} is empty")


def checked_whole(
    data: Data, name: str, needs: Collection[str], reader: str = "this detector", optional: Collection[str] = ()
) -> Activations:
    """Returns all that `checked_chunks` would yield in one piece, which may be empty."""
    pieces = _selected(data, name, needs, optional, reader)
    chunks = list(pieces if isinstance(data, Activations) else _rechunk(pieces, copy=True))
    if not chunks:
        return Activations()
    _check_finite(whole := _joined(chunks), name, 0)
    return whole


def _batches(data: Data, name: str) -> Iterator[Activations]:
    for acts in data if isinstance(data, Iterable) and not isinstance(data, Activations) else [data]:
        if not isinstance(acts, Activations):
            raise TypeError(f"{name} must be an Activations or an iterable of them, but holds a {type(acts).__name__}")
        if len(acts):
            yield acts


def _selected(
    data: Data, name: str, needs: Collection[str], optional: Collection[str], reader: str = "this detector"
) -> Iterator[Activations]:
    first, wanted = None, [*tensor_names({*needs, *optional}), "labels"]
    for acts in _batches(data, name):
        kept = {field for field in wanted if tensors_of(acts, field)}
        if missing := [field for field in wanted if field in needs and field not in kept]:
            advice = max(map(advice_on, missing))
            if missing == ["labels"]:
                advice = ": give them with the data, as in batches of (inputs, labels)"
            raise MissingInputError(f"{name} has no {' and no '.join(missing)}, which {reader} needs{advice}")
        first = first or (kept, layout_of(acts, kept))
        if kept != first[0]:
            raise ValueError(f"only some batches of {name} have {' and '.join(sorted(kept ^ first[0]))}")
        check_layout(acts, first[1])
        fields = {field: getattr(acts, field) for field in (*TENSOR_FIELDS, "labels") if field in kept}
        fields["ids"] = acts.ids if "ids" in optional else None
        yield Activations(**fields, readings={key: value for key, value in acts.readings.items() if key in kept})


def _tensors(acts: Activations) -> list[Tensor]:
    return [tensor for name in (*TENSOR_FIELDS, *acts.readings) for tensor in tensors_of(acts, name)]


def _check_finite(acts: Activations, name: str, first_row: int) -> None:
    if (row := first_bad_row(_tensors(acts))) is not None:
        raise ValueError(f"row {first_row + row} of {name} has a NaN or an infinity")


def _joined(chunks: list[Activations]) -> Activations:
    return chunks[0] if len(chunks) == 1 else Activations.concatenate(chunks)


def _rechunk(batches: Iterable[Activations], copy: bool) -> Iterator[Activations]:
    pending: list[Activations] = []
    rows = 0
    for acts in batches:
        width = sum(tensor.shape[1] for tensor in _tensors(acts)) + (acts.ids is not None)
        size = max(1, min(CHUNK_ROWS, _CHUNK_VALUES // width))
        start = 0
        while start < len(acts):
            piece = acts[start : start + size - rows]
            pending.append(Activations.concatenate([piece]) if copy else piece)
            start, rows = start + len(piece), rows + len(piece)
            if rows == size:
                yield _joined(pending)
                pending, rows = [], 0
    if pending:
        yield _joined(pending)
