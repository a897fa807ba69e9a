"""Lists the images in a folder or a text file, before any is decoded."""

import codecs
import os
import stat
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trajkern.core.cautions import caution
from trajkern.core.errors import ImageFileWarning, plain_text
from trajkern.core.paths import path_hint
from trajkern.data.images import IMAGE_SUFFIXES, is_image
from trajkern.data.text import decoded

# Where archivers, file servers and Windows keep thumbnails and deleted files.
_SYSTEM_FOLDERS = {
    *("__MACOSX", "@eaDir", "#recycle", "#snapshot", "@Recycle", "@Recently-Snapshot", "lost+found"),
    *("$RECYCLE.BIN", "$Recycle.Bin", "System Volume Information"),
}
_SYSTEM_FILES = {"thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r"}
_ADVICE = dict.fromkeys((".zip", ".tar", ".gz", ".tgz", ".7z", ".rar"), ": unpack it first")
_ADVICE |= dict.fromkeys((".csv", ".tsv"), ": vectors go in an .npy, .npz or Parquet file")
_MOST_NAMED, _MOST_KINDS = 5, 12


@dataclass(frozen=True)
class ImageFiles:
    """Holds what `find_images` found.

    Attributes:
        paths: The image files.
        folders: The name of each image's class folder, or "" if it is in none.
    """

    paths: list[Path]
    folders: list[str]

    def classes(self) -> list[str] | None:
        """Returns the class of each image, or None if no image is in a class folder.

        Raises:
            ValueError: Some images are in class folders, and others are not.
        """
        if not any(self.folders):
            return None
        if not all(self.folders):
            stray = self.paths[self.folders.index("")]
            raise ValueError(f"{stray} is in no class folder, although other images are: move it into one")
        return self.folders


def find_images(source: str | os.PathLike[str]) -> ImageFiles:
    """Lists image files and their class folders, without decoding any image.

    Args:
        source: A folder, a `.txt` list or one image. In a folder, an image's class is the subfolder at the top of its
            path. A list has one path on each line, relative to the list, and the class is the folder that holds the
            image.

    Returns:
        The images of a folder in sorted order, or those of a list in its order.

    Raises:
        FileNotFoundError: The source, or a file that it lists, does not exist.
        ValueError: The source is another kind of file, holds no images, or is a list in an unknown encoding.

    Warns:
        ImageFileWarning: The folder has files that are passed over. One without a suffix is judged by its content.

    Examples:
        >>> Path("pets/cat").mkdir(parents=True)
        >>> Path("pets/cat/1.jpg").touch()
        >>> find_images("pets").classes()
        ['cat']
    """
    source = Path(source)
    if source.is_dir():
        paths = _images_in(source)
        folders = ["".join(path.parent.relative_to(source).parts[:1]) for path in paths]
    elif not source.exists():
        raise FileNotFoundError(f"{source} does not exist{path_hint(source)}")
    elif source.suffix.lower() == ".txt":
        entries = _read_list(source)
        paths, folders = [source.parent / entry for entry in entries], [entry.parent.name for entry in entries]
        check_listed(paths, source)
    elif source.suffix.lower() in IMAGE_SUFFIXES or (not source.suffix and _holds_image(source)):
        paths, folders = [source], [""]
    else:
        advice = _ADVICE.get(source.suffix.lower(), "")
        raise ValueError(f"{source} is not a folder, an image or a .txt list of images{advice}")

    if not paths:
        raise ValueError(f"{source} holds no images ({' '.join(IMAGE_SUFFIXES)})")
    return ImageFiles(paths, match_spelling(folders, folders))


def composed(name: str) -> str:
    """Returns the name in Unicode's composed form (NFC), since macOS may store é as e and an accent."""
    return unicodedata.normalize("NFC", name)


def match_spelling(labels: Iterable[Any], known: Iterable[Any]) -> list[Any]:
    """Returns the labels, with each name in the Unicode form that it first has in `known`.

    Composing all names instead would change their sorted order, which a head's columns follow.
    """
    spellings = {composed(name): name for name in reversed(dict.fromkeys(known)) if isinstance(name, str)}
    return [spellings.get(composed(label), label) if isinstance(label, str) else label for label in labels]


def check_disjoint(first: list[Path], second: list[Path], rule: str) -> None:
    """Raises an error that starts with `rule` if a file is in both lists."""
    if shared := {path.resolve() for path in first} & {path.resolve() for path in second}:
        raise ValueError(f"{rule}, but {len(shared)} images are in both, such as {min(shared)}")


def check_listed(paths: list[Path], source: Path) -> None:
    """Raises an error if a file that `source` lists does not exist."""
    if missing := [path for path in paths if not path.is_file()]:
        others = f" (nor do {len(missing) - 1} more)" if len(missing) > 1 else ""
        if missing[0].is_symlink():
            raise FileNotFoundError(f"{missing[0]} links to {missing[0].readlink()}, which does not exist{others}")
        raise FileNotFoundError(f"{missing[0]}, named in {source}, does not exist{others}")


def _images_in(folder: Path) -> list[Path]:
    """Returns the images under a folder, and warns of its other files."""
    images, others = list[Path](), list[Path]()
    for path in _walk(folder, frozenset()):
        # Reading a pipe would block for ever. A dangling link stays, to be reported as unreadable.
        is_named = path.suffix.lower() in IMAGE_SUFFIXES and (path.is_file() or not path.exists())
        (images if is_named or (not path.suffix and _holds_image(path)) else others).append(path)
    if others:
        counts, first = Counter(path.suffix.lower() for path in others), dict[str, Path]()
        for path in others:
            first.setdefault(path.suffix.lower(), path.relative_to(folder))
        # By kind, so that a thousand annotations do not hide one image of an unknown format.
        kinds = [f"{first[kind]}{f' and {n - 1:,} more like it' * (n > 1)}" for kind, n in counts.most_common()]
        names = [str(path.relative_to(folder)) for path in others] if len(others) <= _MOST_NAMED else kinds
        message = (
            f"passed over {len(others):,} {'files' if others[1:] else 'file'} in {folder}, of no known image type: "
            f"{', '.join(names[:_MOST_KINDS])}{', ...' * (len(names) > _MOST_KINDS)}"
        )
        caution(plain_text(message), ImageFileWarning)
    return images


def _holds_image(path: Path) -> bool:
    return path.is_file() and is_image(path)


def _walk(folder: Path, parents: frozenset[Path]) -> Iterator[Path]:
    """Yields the files under a folder. It follows links, as data sets often hold them, but not around a loop."""
    real = folder.resolve()
    if real in parents:
        return
    for path in sorted(folder.iterdir()):
        if _is_hidden(path):
            continue
        if path.is_dir():
            yield from _walk(path, parents | {real})
        else:
            yield path


def _is_hidden(path: Path) -> bool:
    """Tells whether a file is hidden, by its name or by the flag that macOS keeps beside it."""
    if path.name.startswith(".") or path.name in _SYSTEM_FOLDERS or path.name.lower() in _SYSTEM_FILES:
        return True
    with suppress(FileNotFoundError):  # it may have gone since the listing
        return bool(getattr(path.lstat(), "st_flags", 0) & stat.UF_HIDDEN)
    return True


def _read_list(path: Path) -> list[Path]:
    """Returns the paths in a list, without the quotes and backslashes that Windows tools add."""
    return [Path(name.replace("\\", "/")) for line in read_lines(path) if (name := line.strip().strip('"'))]


def read_lines(path: Path) -> list[str]:
    """Returns the lines of a file in UTF-8, or in the UTF-16 that PowerShell's `dir > list.txt` writes."""
    content = path.read_bytes()
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return decoded(content, path, "utf-16" if is_utf16 else "utf-8-sig").splitlines()
