"""Stores a scorer, classifier or bank as one safetensors file, with a JSON description in its header."""

import errno
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from trajkern.core.errors import FileFormatError
from trajkern.core.paths import path_hint
from trajkern.io import checksums, memory, tensor_file
from trajkern.io.atomic import FilePath, replacing

FORMAT_VERSION = 2
_WITHOUT_CHECKSUMS = 1

MAPPED_BYTES = 1 << 30
"""A tensor this large stays in its file, and is never copied whole."""

_MOST_ROWS, _MOST_COLUMNS = (1 << 31) - 1, 1 << 22

# What reading a description that makes no sense can raise.
_MALFORMED = (SafetensorError, LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError)


def write(
    path: FilePath,
    description: Mapping[str, Any],
    tensors: Mapping[str, Tensor],
    metadata: Mapping[str, str],
    content: str = "scorer",
) -> None:
    """Writes a file with checksums. If this fails or is killed, an earlier file at `path` stays whole.

    Args:
        path: The file.
        description: What to keep besides the tensors. JSON must be able to hold it.
        tensors: The tensors by name, on any device.
        metadata: The user's own strings.
        content: The kind of thing that is saved, which `read` checks.

    Raises:
        OSError: The folder is missing, `path` is a folder, or the file cannot be written.
        TypeError: `metadata` holds something other than strings.

    Examples:
        >>> import torch
        >>> write("scale.safetensors", {"unit": "cm"}, {"scale": torch.ones(2)}, {}, "scale")
        >>> with read("scale.safetensors", "scale") as (description, tensors):
        ...     print(description, tensors)
        {'unit': 'cm'} {'scale': tensor([1., 1.])}
    """
    if not all(isinstance(text, str) for item in metadata.items() for text in item):
        raise TypeError("metadata must map strings to strings")
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot save {path}: there is no folder {target.parent}")
    if target.is_dir():
        raise IsADirectoryError(f"cannot save {path}: it is a folder, so add a file name")
    dense = _dense(tensors)
    header = {
        "format": f"trajkern-{content}",
        "format_version": str(FORMAT_VERSION),
        content: json.dumps(description),
        "metadata": json.dumps(dict(metadata)),
        "tensors": json.dumps({name: checksums.of_tensor(tensor) for name, tensor in dense.items()}),
    }
    _save(path, dense, header | {"checksum": checksums.of_header(header, content)})


def write_tensors(path: FilePath, tensors: Mapping[str, Tensor], header: dict[str, str] | None = None) -> None:
    """Writes a plain safetensors file, without checksums. If this fails, an earlier file at `path` stays whole.

    Args:
        path: The file.
        tensors: The tensors by name, on any device.
        header: Strings for the file's header.

    Raises:
        OSError: The file cannot be written.
    """
    _save(path, _dense(tensors), header)


@contextmanager
def read(
    path: FilePath, content: str = "scorer", *, verify: bool = False
) -> Iterator[tuple[dict[str, Any], dict[str, Tensor]]]:
    """Opens a file that `write` wrote, as a context manager, and checks it against its checksums.

    Args:
        path: The file.
        content: The kind of thing that the file must hold.
        verify: Whether also to check the rows of a large bank, which means reading them.

    Yields:
        The description, and the tensors on the CPU.

    Raises:
        FileFormatError: The file is damaged, holds something else, or comes from a newer release. An error that the
            `with` block raises on a description that makes no sense becomes one too.
        FileNotFoundError: There is no such file.
    """
    with _opened(path, content) as file:
        large = {name for name, size in file.sizes.items() if size >= MAPPED_BYTES}
        banks = {name for name in large if name.rpartition(".")[2] == "rows"}
        for name in banks:
            _check_bank(path, file.shape(name))
        _check_memory(path, sum(size for name, size in file.sizes.items() if name not in banks))
        tensors = {name: file.mapped(name) if name in large else file.copied(name) for name in file.sizes}
        if "checksum" in file.header:
            indexed = {name for name in banks if f"{name.removesuffix('rows')}index.order" in tensors}
            _check_tensors(path, tensors, json.loads(file.header["tensors"]), unread=set() if verify else indexed)
        elif verify:
            raise FileFormatError(f"{path} has format version 1, which has no checksums to verify: load and save it")
        yield json.loads(file.header[content]), tensors


def read_metadata(path: FilePath) -> dict[str, str]:
    """Reads the user's strings from a saved scorer, without reading its tensors.

    Args:
        path: The file.

    Returns:
        The `metadata` that was given to `Scorer.save`.

    Raises:
        FileFormatError: The header is damaged, or is not a scorer's.
        FileNotFoundError: There is no such file.
    """
    with _opened(path, "scorer") as file:
        return dict(json.loads(file.header["metadata"]))


def _dense(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Returns contiguous CPU tensors. Small ones are copies, because safetensors refuses those that share memory."""
    dense = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    return {name: tensor.clone() if tensor.nbytes < MAPPED_BYTES else tensor for name, tensor in dense.items()}


def _save(path: FilePath, dense: dict[str, Tensor], header: dict[str, str] | None) -> None:
    with replacing(path) as draft:
        draft.touch()
        mode = draft.stat().st_mode  # what the umask allows; safetensors makes its files private
        try:
            save_file(dense, draft, header)
        except SafetensorError as error:
            if cause := re.search(r"([^:]*)\(os error (\d+)\)", str(error)):
                code = int(cause[2])  # on Windows, OSError translates its fourth argument into the errno
                raise OSError(code, cause[1].strip(), str(path), code) from error
            raise ValueError(f"cannot save {path}: {error}") from error
        draft.chmod(mode)


@contextmanager
def _opened(path: FilePath, content: str) -> Iterator[tensor_file.TensorFile]:
    if not Path(path).is_file():
        raise FileNotFoundError(f"there is no {content} file {path}{path_hint(path)}")
    try:
        with tensor_file.opened(path) as file:
            _check_header(path, file.header, content)
            yield file
    except FileFormatError:
        raise
    except (MemoryError, OSError) as error:
        if isinstance(error, OSError) and error.errno != errno.ENOMEM:
            raise
        limits = memory.limits()
        raise FileFormatError(
            f"{path} has {memory.gigabytes(Path(path).stat().st_size)}, and cannot be opened within the limit of "
            f"{min(limits, key=limits.__getitem__)}"
        ) from error
    except _MALFORMED as error:
        raise FileFormatError(
            f"{path} is damaged, or is not a saved {content} ({error!r}): {_give(content)}"
        ) from error


def _give(content: str) -> str:
    if content == "scorer":
        return "give a file that `trajkern fit` or Scorer.save wrote, not the model's weights"
    return "give a file that its `save` wrote"


def _check_header(path: FilePath, header: dict[str, str], content: str) -> None:
    if header.get("format") != f"trajkern-{content}":
        raise FileFormatError(f"{path} is a safetensors file, but not a saved trajkern {content}: {_give(content)}")
    if (version := int(header["format_version"])) > FORMAT_VERSION:
        raise FileFormatError(
            f"{path} has format version {version}, newer than the {FORMAT_VERSION} that this trajkern "
            "reads: upgrade trajkern"
        )
    has_checksums = version != _WITHOUT_CHECKSUMS or "checksum" in header
    if has_checksums and header["checksum"] != checksums.of_header(header, content):
        raise FileFormatError(f"{path} is damaged: its header has changed since it was saved")


def _check_bank(path: FilePath, shape: list[int]) -> None:
    if any(size > most for size, most in zip(shape, (_MOST_ROWS, _MOST_COLUMNS), strict=False)):
        raise FileFormatError(
            f"{path} declares a bank of shape {shape}, "
            f"over the limit of {_MOST_ROWS:,} rows of {_MOST_COLUMNS:,} values"
        )


def _check_memory(path: FilePath, needed: int) -> None:
    for limit, size in memory.limits().items():
        if needed > size:
            raise FileFormatError(
                f"{path} declares {memory.gigabytes(needed)} of tensors to hold in memory, over the limit of {limit}"
            )


def _check_tensors(path: FilePath, tensors: dict[str, Tensor], recorded: dict[str, Any], unread: set[str]) -> None:
    if differing := tensors.keys() ^ recorded.keys():
        raise FileFormatError(f"{path} is damaged: the tensor {min(differing)!r} is missing, or does not belong")
    for name, tensor in tensors.items():
        found = checksums.form_of(tensor) if name in unread else checksums.of_tensor(tensor)
        if recorded[name] | found != recorded[name]:
            raise FileFormatError(f"{path} is damaged: the tensor {name!r} has changed since it was saved")
