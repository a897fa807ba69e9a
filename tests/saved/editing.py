"""Changes a saved file behind trajkern's back."""

import json

from safetensors import safe_open
from safetensors.torch import save_file

from trajkern.io import checksums


def contents(path):
    with safe_open(path, "pt", backend="pread") as file:
        return file.metadata(), file.get_tensors()


def rewrite(path, change, *, reseal=False):
    """`change` gets the header and the tensors. `reseal` writes new checksums, so the file looks as if saved so."""
    header, tensors = contents(path)
    content = header["format"].removeprefix("trajkern-")
    change(header, tensors)
    if reseal:
        header["tensors"] = json.dumps({name: checksums.of_tensor(tensor) for name, tensor in tensors.items()})
        header["checksum"] = checksums.of_header(header, content)
    save_file(tensors, path, header)


def flip(path, position, bit=0):
    with open(path, "rb+") as file:
        file.seek(position)
        (byte,) = file.read(1)
        file.seek(position)
        file.write(bytes([byte ^ 1 << bit]))


def layout(path):
    """The JSON header, and where the data starts."""
    with open(path, "rb") as file:
        return json.loads(file.read(int.from_bytes(file.read(8), "little"))), file.tell()


def write_hollow(path, header, shapes):
    """A version 1 file of float32 zeros, which takes no room on the disk."""
    entries, end = {"__metadata__": {"format_version": "1", "metadata": "{}"} | header}, 0
    for name, (rows, width) in shapes.items():
        entries[name] = {"dtype": "F32", "shape": [rows, width], "data_offsets": [end, end := end + 4 * rows * width]}
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    with open(path, "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)
