"""Reads fitting data once, checks it, and cuts it into chunks that do not depend on how it was batched."""

from collections.abc import Collection, Iterable, Iterator

from trajkern.activations import Activations
from trajkern.detectors.batch import TENSOR_FIELDS, check_layout, finite_rows, layout_of, tensors_of
from trajkern.errors import MissingInputError

Data = Activations | Iterable[Activations]

CHUNK_ROWS = 2048
"""Enough for efficient matrix products; few enough that a chunk of ResNet-50 states is about 120 MB."""


def checked_chunks(
    data: Data, name: str, needs: Collection[str], optional: Collection[str] = (), allow_empty: bool = False
) -> Iterator[Activations]:
    """Yield the labels and the fields in `needs` or `optional`. `name` is what errors call the data."""
    row = 0
    for chunk in _rechunk(_selected(data, name, needs, optional)):
        finite = finite_rows([tensor for field in TENSOR_FIELDS for tensor in tensors_of(chunk, field)])
        if not finite.all():
            raise ValueError(f"row {row + int(finite.byte().argmin())} of {name} has a NaN or an infinity")
        row += len(chunk)
        yield chunk
    if row == 0 and not allow_empty:
        raise ValueError(f"{name} is empty")


def _selected(data: Data, name: str, needs: Collection[str], optional: Collection[str]) -> Iterator[Activations]:
    first = None
    for acts in data if isinstance(data, Iterable) and not isinstance(data, Activations) else [data]:
        if not isinstance(acts, Activations):
            raise TypeError(f"{name} must be an Activations or an iterable of them, but holds a {type(acts).__name__}")
        if len(acts) == 0:
            continue
        present = {field for field in (*TENSOR_FIELDS, "labels") if tensors_of(acts, field)}
        if missing := [field for field in (*TENSOR_FIELDS, "labels") if field in needs and field not in present]:
            raise MissingInputError(f"{name} has no {' and no '.join(missing)}, which this detector needs")
        kept = present & {*needs, *optional, "labels"}
        first = first or (kept, layout_of(acts, kept))
        if kept != first[0]:
            raise ValueError(f"only some batches of {name} have {' and '.join(sorted(kept ^ first[0]))}")
        check_layout(acts, first[1])
        yield Activations(**{field: getattr(acts, field) for field in kept})


def _rechunk(batches: Iterable[Activations]) -> Iterator[Activations]:
    pending: list[Activations] = []
    room = CHUNK_ROWS
    for acts in batches:
        start = 0
        while start < len(acts):
            # A copy, because a generator may fill the same buffer again.
            pending.append(Activations.concatenate([acts[start : start + room]]))
            start += len(pending[-1])
            room -= len(pending[-1])
            if room == 0:
                yield Activations.concatenate(pending)
                pending, room = [], CHUNK_ROWS
    if pending:
        yield Activations.concatenate(pending)
