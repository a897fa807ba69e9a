"""Reads a text file as editors and spreadsheets save it."""

from pathlib import Path


def read_text(path: Path, most_bytes: int) -> str:
    """Reads a file in UTF-8, with or without a byte-order mark. Line ends are left as they are."""
    with path.open("rb") as file:
        content = file.read(most_bytes + 1)  # a pipe or a device has no size to check
    if len(content) > most_bytes:
        raise ValueError(f"{path} is over the limit of {most_bytes / 1e6:g} MB for a file of its kind")
    return decoded(content, path)


def decoded(content: bytes, path: Path, encoding: str = "utf-8-sig") -> str:
    try:
        return content.decode(encoding)
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is in another encoding: save it as UTF-8 ({error})") from error
