"""Defines the errors and warnings that a caller may want to tell apart, and helps to word their messages."""

import re
from collections.abc import Iterable

from trajkern.core.spelling import closest

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_MOST_LISTED = 24


class NotFittedError(RuntimeError):
    """A detector or scorer was used before `fit`."""


class MissingInputError(ValueError):
    """The data lacks something that a detector needs, such as labels or logits."""


class TooLittleDataError(ValueError):
    """A setting asks for more rows or dimensions than the data has. A tuning grid skips such a setting."""


class CalibrationError(ValueError):
    """There are too few calibration samples for the false-alarm rate."""


class NotUpdatableError(ValueError):
    """A detector, or a scorer's file, does not have what it would need to go on learning or to be fitted in shares."""


class DistributedFitError(RuntimeError):
    """Another process of a distributed fit failed or died, or the processes do not agree on what to fit."""


class FileFormatError(ValueError):
    """A file is not what trajkern saved, is damaged, or comes from a newer release."""


class ModelMismatchError(ValueError):
    """A saved scorer was fitted on other weights."""


class ExportError(ValueError):
    """A scorer cannot be written as a graph."""


class StudyError(ValueError):
    """A study file or a results table has mistakes.

    Args:
        problems: A message for each mistake that was found. The attribute of this name keeps them.
    """

    def __init__(self, problems: list[str]) -> None:
        super().__init__(problems)
        self.problems = problems

    def __str__(self) -> str:
        if len(self.problems) == 1:
            return self.problems[0]
        return "\n  ".join([f"there are {len(self.problems)} problems:", *self.problems])


class SmallDataWarning(UserWarning):
    """The fit went ahead by a stated rule, on less data than the method expects."""


class CalibrationWarning(UserWarning):
    """The fit went ahead on samples that are probably not drawn like new inputs, so the rate may not hold."""


class UnsuitableDataWarning(UserWarning):
    """The detector is known to do badly on activations like these."""


class CheckpointWarning(UserWarning):
    """A file does not settle which weights, network or preprocessing is meant, so one was chosen."""


class ImageFileWarning(UserWarning):
    """A file was passed over, or the model does not see all that an image file holds."""


class InputMismatchWarning(UserWarning):
    """An input cannot have been prepared as the fit's inputs were, so its score may mean nothing."""


class FittedInputWarning(UserWarning):
    """The inputs that are scored are those that were fitted, so their scores are too good."""


class PaddingWarning(UserWarning):
    """A score may depend on how its input was padded."""


def describe(error: Exception, advice: str = "") -> str:
    """Words an error for a user.

    Args:
        error: The exception that was caught.
        advice: What to append if the error is of an unexpected type, such as a `KeyError`.

    Returns:
        The error's own message, or its `repr` and the advice where the message alone would say little.

    Examples:
        >>> describe(KeyError("logits"), "; please report it")
        "KeyError('logits'); please report it"
    """
    if isinstance(error, IsADirectoryError) and error.filename:
        return f"{error.filename}: {error.strerror}, where a file is needed: add the file's name"
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    speaks_for_itself = isinstance(error, OSError | ValueError | TypeError | RuntimeError | ImportError)
    return str(error) if speaks_for_itself else f"{error!r}{advice}"


def plain_text(text: str, encoding: str = "utf-8") -> str:
    """Escapes the characters that would control a terminal, or that it could not encode.

    Args:
        text: Any text, such as a file's name.
        encoding: The encoding of the stream that will show it.

    Returns:
        The text, with a backslash escape for each such character. Tabs and newlines stay.
    """
    escaped = _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)
    return escaped.encode(encoding, "backslashreplace").decode(encoding)


def hint(word: object, known: Iterable[str], otherwise: str | None = None) -> str:
    """Suggests the name that a misspelt word was meant to be, whatever the letter case.

    Args:
        word: What the user wrote.
        known: The names that would have been right.
        otherwise: What to return if no name is much like the word. Without it, the names are listed.

    Returns:
        The question, or the advice, that ends an error message.

    Examples:
        >>> hint("Mnist", ["CIFAR10", "MNIST"])
        "did you mean 'MNIST'?"
        >>> hint("kitti", ["CIFAR10", "MNIST"], otherwise="see the list")
        'see the list'
    """
    names = sorted({name.lower(): name for name in known}.values())
    if (nearest := closest(word, names)) is not None:
        return f"did you mean {nearest!r}?"
    if otherwise is not None:
        return otherwise
    more = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    return f"choose from {', '.join(names[:_MOST_LISTED])}{more}" if names else "there is none to choose from"
