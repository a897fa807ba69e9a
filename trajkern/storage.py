"""The container of a saved scorer or bank: one safetensors file, with a JSON description in its header."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from trajkern.errors import FileFormatError

FORMAT_VERSION = 1

MAPPED_BYTES = 1 << 30
"""A tensor this large stays in its file, and is never copied whole."""

FilePath = str | os.PathLike[str]


def write(
    path: FilePath,
    description: Mapping[str, Any],
    tensors: Mapping[str, Tensor],
    metadata: Mapping[str, str],
    content: str = "scorer",
) -> None:
    """Write atomically: if this fails or is killed, an earlier file at `path` is still whole."""
    if not all(isinstance(text, str) for item in metadata.items() for text in item):
        raise TypeError("metadata must map strings to strings")
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot save {path}: there is no folder {target.parent}")
    if target.is_dir():
        raise IsADirectoryError(f"cannot save {path}: it is a folder, so add a file name")
    header = {
        "format": f"trajkern-{content}",
        "format_version": str(FORMAT_VERSION),
        content: json.dumps(description),
        "metadata": json.dumps(dict(metadata)),
    }
    write_tensors(target, tensors, header)


def write_tensors(path: FilePath, tensors: Mapping[str, Tensor], header: dict[str, str] | None = None) -> None:
    """A plain safetensors file, atomically."""
    # Copies, because safetensors refuses tensors that share memory.
    dense = {name: _own(tensor.cpu().contiguous()) for name, tensor in tensors.items()}
    with replacing(path) as draft:
        draft.touch()
        mode = draft.stat().st_mode  # what the umask allows; safetensors makes its files private
        save_file(dense, draft, header)
        draft.chmod(mode)


@contextmanager
def replacing(path: FilePath) -> Iterator[Path]:
    """Give a draft to write, which takes the place of `path` only if the block ends well."""
    target = Path(path).resolve()
    with TemporaryDirectory(prefix=".trajkern-", dir=target.parent) as folder:
        yield (draft := Path(folder, target.name))
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.replace(target)


@contextmanager
def read(path: FilePath, content: str = "scorer") -> Iterator[tuple[dict[str, Any], dict[str, Tensor]]]:
    """Give the description and the tensors, on the CPU. Failing to make sense of them is a `FileFormatError`."""
    with _opened(path, content) as file:
        names = file.keys()
        # Copied out of the mapped file, which someone may overwrite.
        yield json.loads(file.metadata()[content]), {name: _own(file.get_tensor(name)) for name in names}


def read_metadata(path: FilePath) -> dict[str, str]:
    """The `metadata` that was given to `Scorer.save`. It reads only the header."""
    with _opened(path, "scorer") as file:
        return dict(json.loads(file.metadata()["metadata"]))


def _own(tensor: Tensor) -> Tensor:
    return tensor.clone() if tensor.nbytes < MAPPED_BYTES else tensor


@contextmanager
def _opened(path: FilePath, content: str) -> Iterator[Any]:
    if not Path(path).is_file():
        raise FileNotFoundError(f"there is no {content} file {path}")
    try:
        with safe_open(path, framework="pt") as file:
            header = file.metadata() or {}
            if header.get("format") != f"trajkern-{content}":
                raise FileFormatError(f"{path} is a safetensors file, but not a saved trajkern {content}")
            if (version := int(header["format_version"])) > FORMAT_VERSION:
                raise FileFormatError(
                    f"{path} has format version {version}, newer than the {FORMAT_VERSION} that this trajkern "
                    "reads: upgrade trajkern"
                )
            yield file
    except FileFormatError:
        raise
    except (SafetensorError, LookupError, TypeError, ValueError) as error:
        raise FileFormatError(f"{path} is damaged, or is not a saved {content} ({error!r})") from error
