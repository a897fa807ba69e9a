"""Reads the columns of .npy, .npz and Parquet files a batch at a time. An array of an .npz counts as a column."""

import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal, Protocol

import numpy as np
from numpy.lib import format as npy

from trajkern.core.optional import import_optional
from trajkern.data.vectors import BATCH_ROWS

Kind = Literal["vectors", "floats", "integers", "other"]
"""A column has a vector in each row, or one number, or anything else. Booleans count as integers."""

_PARQUET_SUFFIXES = (".parquet", ".pq")
_BUFFER_BYTES = 1 << 20


class Table(Protocol):
    path: Path
    kinds: dict[str, Kind]
    index: Sequence[str]
    """These columns are a pandas index."""

    def rows(self, column: str) -> int: ...

    def batches(self, columns: Sequence[str]) -> Iterator[dict[str, np.ndarray]]:
        """Yields `BATCH_ROWS` rows at a time. A missing number is a NaN, and any other missing value is None."""


def is_vector_file(path: Path) -> bool:
    return path.suffix.lower() in (".npy", ".npz", *_PARQUET_SUFFIXES) and not path.is_dir()


def open_table(path: Path) -> Table:
    """Reads a file's header. Nothing is ever unpickled."""
    if not path.is_file():
        raise FileNotFoundError(f"{path} does not exist")
    with _reading(path):
        return _Parquet(path) if path.suffix.lower() in _PARQUET_SUFFIXES else _Arrays(path)


def map_array(path: Path) -> np.ndarray:
    """Opens an .npy file without reading it."""
    with _reading(path):
        return npy.open_memmap(path, "r")


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        if str(path) in str(error):
            raise
        if "magic string is not correct" in str(error):
            raise ValueError(f"cannot read {path}: it is not an .npy file, so write it with numpy.save") from error
        if "Python objects" in str(error):
            raise ValueError(
                f"{path} holds Python objects, which only pickle can read: save numbers, or text with dtype=str"
            ) from error
        raise ValueError(f"cannot read {path}: {error}") from error


class _Arrays:
    """This is an .npz, or an .npy as its only array."""

    index: Sequence[str] = ()

    def __init__(self, path: Path) -> None:
        self.path, self._is_archive = path, path.suffix.lower() == ".npz"
        if self._is_archive:
            with zipfile.ZipFile(path) as archive:
                headers = {name[:-4]: _header(archive, name) for name in archive.namelist() if name.endswith(".npy")}
        else:
            array = npy.open_memmap(path, "r")
            headers = {path.stem: (array.shape, array.dtype)}
            if _array_kind(array.shape, array.dtype) != "vectors":
                raise ValueError(f"{path} holds {array.dtype} of shape {array.shape}, but vectors are (N, D) numbers")
        self._shapes = {name: shape for name, (shape, _) in headers.items()}
        self.kinds = {name: _array_kind(*header) for name, header in headers.items()}

    def rows(self, column: str) -> int:
        return int(self._shapes[column][0]) if self._shapes[column] else 0

    def batches(self, columns: Sequence[str]) -> Iterator[dict[str, np.ndarray]]:
        with _reading(self.path), TemporaryDirectory() as folder:
            arrays = {column: npy.open_memmap(self._file(column, folder), "r") for column in columns}
            # Windows deletes no file that is mapped, so no view of an extracted one may outlive the folder.
            take = np.array if self._is_archive else np.asanyarray
            try:
                for start in range(0, self.rows(columns[0]), BATCH_ROWS):
                    yield {column: take(array[start : start + BATCH_ROWS]) for column, array in arrays.items()}
            finally:
                arrays.clear()

    def _file(self, column: str, folder: str) -> Path:
        if not self._is_archive:
            return self.path
        with zipfile.ZipFile(self.path) as archive:  # NumPy would read the whole array into memory
            return Path(archive.extract(f"{column}.npy", folder))


def _header(archive: zipfile.ZipFile, name: str) -> tuple[tuple[int, ...], np.dtype]:
    with archive.open(name) as file:
        read = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = read(file)
    return shape, dtype


def _array_kind(shape: tuple[int, ...], dtype: np.dtype) -> Kind:
    if dtype.kind not in "biuf" or len(shape) not in (1, 2):
        return "other"
    return "vectors" if len(shape) == 2 else "floats" if dtype.kind == "f" else "integers"


class _Parquet:
    def __init__(self, path: Path) -> None:
        import_optional("pyarrow")
        from pyarrow import parquet

        self.path = path
        # Without these, whole row groups are read ahead.
        self._file = parquet.ParquetFile(path, pre_buffer=False, buffer_size=_BUFFER_BYTES)
        schema = self._file.schema_arrow
        self.kinds = {field.name: _arrow_kind(field.type) for field in schema}
        if len(self.kinds) < len(schema):
            raise ValueError("two of its columns have one name")
        index = (schema.pandas_metadata or {}).get("index_columns", ())
        self.index: Sequence[str] = [name for name in index if isinstance(name, str)]
        self._widths: dict[str, int] = {}

    def rows(self, column: str) -> int:
        return int(self._file.metadata.num_rows)

    def batches(self, columns: Sequence[str]) -> Iterator[dict[str, np.ndarray]]:
        start = 0
        with _reading(self.path):
            for batch in self._file.iter_batches(BATCH_ROWS, columns=list(columns)):
                yield {column: self._converted(batch.column(column), column, start) for column in columns}
                start += batch.num_rows

    def _converted(self, values: Any, column: str, start: int) -> np.ndarray:
        if self.kinds[column] == "other":
            return np.fromiter(values.to_pylist(), object)
        if self.kinds[column] != "vectors":
            return _numbers(values)
        values = getattr(values, "storage", values)  # of a tensor type
        present = np.flatnonzero(values.is_valid().to_numpy(zero_copy_only=False))
        if not len(present) and column not in self._widths:
            raise ValueError(f"its first {len(values)} rows have no vector in {column!r}")
        values, count = values.drop_null(), len(values)
        lengths = import_optional("pyarrow.compute").list_value_length(values).to_numpy()
        width = self._widths.setdefault(column, int(lengths[0])) if len(present) else self._widths[column]
        if len(odd := np.flatnonzero(lengths != width)):
            raise ValueError(f"row {start + present[odd[0]]} has {lengths[odd[0]]} numbers, and the first has {width}")
        vectors = _numbers(values.flatten()).reshape(len(present), width)
        if len(present) == count:
            return vectors
        filled = np.full((count, width), np.nan, np.promote_types(vectors.dtype, np.float32))
        filled[present] = vectors
        return filled


def _numbers(values: Any) -> np.ndarray:
    array = values.to_numpy(zero_copy_only=False)
    return array.astype(np.float64) if array.dtype == object else array  # decimals, and booleans with a gap


def _arrow_kind(kind: Any) -> Kind:
    from pyarrow import types

    kind = getattr(kind, "storage_type", kind)
    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        return "vectors" if _arrow_kind(kind.value_type) in ("floats", "integers") else "other"
    if types.is_floating(kind) or types.is_decimal(kind):
        return "floats"
    return "integers" if types.is_integer(kind) or types.is_boolean(kind) else "other"
