"""Read a text file as editors and spreadsheets save it."""

import codecs
from pathlib import Path


def read_text(path: Path, most_bytes: int | None = None) -> str:
    """Windows tools add byte-order marks, and PowerShell writes UTF-16. Line ends are left as they are."""
    with path.open("rb") as file:
        content = file.read(-1 if most_bytes is None else most_bytes + 1)  # a pipe or a device has no size to check
    if most_bytes is not None and len(content) > most_bytes:
        raise ValueError(f"{path} is over the limit of {most_bytes / 1e6:g} MB for a file of its kind")
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return content.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not Unicode text: save it as UTF-8 ({error})") from error
