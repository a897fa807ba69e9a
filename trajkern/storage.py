"""The container of a saved scorer: one safetensors file, with a JSON description in its header."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from trajkern.errors import FileFormatError

FORMAT = "trajkern-scorer"
FORMAT_VERSION = 1

FilePath = str | os.PathLike[str]


def write(
    path: FilePath, description: Mapping[str, Any], tensors: Mapping[str, Tensor], metadata: Mapping[str, str]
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
        "format": FORMAT,
        "format_version": str(FORMAT_VERSION),
        "scorer": json.dumps(description),
        "metadata": json.dumps(dict(metadata)),
    }
    # Copies, because safetensors refuses tensors that share memory.
    dense = {name: t.to("cpu", copy=True, memory_format=torch.contiguous_format) for name, t in tensors.items()}
    with TemporaryDirectory(prefix=".trajkern-", dir=target.parent) as folder:
        draft = Path(folder, target.name)
        draft.touch()
        mode = draft.stat().st_mode  # what the umask allows; safetensors makes its files private
        save_file(dense, draft, header)
        draft.chmod(mode)
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.replace(target)


@contextmanager
def read(path: FilePath) -> Iterator[tuple[dict[str, Any], dict[str, Tensor]]]:
    """Give the description and the tensors, on the CPU. Failing to make sense of them is a `FileFormatError`."""
    with _opened(path) as file:
        names = file.keys()
        # Cloned out of the mapped file, which someone may overwrite.
        yield json.loads(file.metadata()["scorer"]), {name: file.get_tensor(name).clone() for name in names}


def read_metadata(path: FilePath) -> dict[str, str]:
    """The `metadata` that was given to `Scorer.save`. It reads only the header."""
    with _opened(path) as file:
        return dict(json.loads(file.metadata()["metadata"]))


@contextmanager
def _opened(path: FilePath) -> Iterator[Any]:
    if not Path(path).is_file():
        raise FileNotFoundError(f"there is no scorer file {path}")
    try:
        with safe_open(path, framework="pt") as file:
            header = file.metadata() or {}
            if header.get("format") != FORMAT:
                raise FileFormatError(f"{path} is a safetensors file, but not a saved trajkern scorer")
            if (version := int(header["format_version"])) > FORMAT_VERSION:
                raise FileFormatError(
                    f"{path} has format version {version}, newer than the {FORMAT_VERSION} that this trajkern "
                    "reads: upgrade trajkern"
                )
            yield file
    except FileFormatError:
        raise
    except (SafetensorError, LookupError, TypeError, ValueError) as error:
        raise FileFormatError(f"{path} is damaged, or is not a saved scorer ({error!r})") from error
