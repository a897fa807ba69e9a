"""The errors and warnings that a caller may want to tell apart."""


class NotFittedError(RuntimeError):
    """A detector or scorer was used before `fit`."""


class MissingInputError(ValueError):
    """The data lacks something that a detector needs, such as labels or logits."""


class TooLittleDataError(ValueError):
    """A setting asks for more rows or dimensions than the data has. A tuning grid skips such a setting."""


class CalibrationError(ValueError):
    """There are too few calibration samples for the false-alarm rate."""


class FileFormatError(ValueError):
    """A file is not a saved scorer, is damaged, or comes from a newer release."""


class ModelMismatchError(ValueError):
    """A saved scorer was fitted on other weights."""


class ExportError(ValueError):
    """A scorer cannot be written as a graph."""


class SmallDataWarning(UserWarning):
    """The fit went ahead by a stated rule, on less data than the method expects."""


class UnsuitableDataWarning(UserWarning):
    """The detector is known to do badly on activations like these."""
