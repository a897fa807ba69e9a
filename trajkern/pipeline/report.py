"""Records how a fit divided its data, for `print(scorer)`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class FitReport:
    train_rows: int
    """The detector was fitted on this many rows of `train`."""
    detector_val_rows: int
    calibrated_on_val: bool
    duplicates_left_out: int
    model_has_head: bool

    def __post_init__(self) -> None:
        if not all(isinstance(value, int) for value in vars(self).values()):  # a file can hold anything
            raise TypeError(f"the report of a fit holds whole numbers, not {vars(self)}")
