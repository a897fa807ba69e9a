"""Records how a fit divided its data, for `print(scorer)`."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class FitReport:
    train_rows: int
    """The detector was fitted on this many rows of `train`."""
    detector_val_rows: int
    calibrated_on_val: bool
    duplicates_left_out: int
    model_has_head: bool
    also_calibrated_on_train: bool = False
    """Some calibration rows come from a `val` and others from a `train`."""
    recalibrated: bool = False
    """The calibration rows are just those that `calibrate` was given."""
    updates: int = 0
    processes: int = 1

    def __post_init__(self) -> None:
        if not all(isinstance(value, int) for value in vars(self).values()):  # a file can hold anything
            raise TypeError(f"the report of a fit holds whole numbers, not {vars(self)}")

    def with_calibration_from(self, *, val: bool, train: bool) -> "FitReport":
        """Returns the report after an update has added calibration rows from these."""
        on_train = train or self.also_calibrated_on_train or not self.calibrated_on_val
        on_val = val or self.calibrated_on_val
        return replace(self, calibrated_on_val=on_val, also_calibrated_on_train=on_val and on_train, recalibrated=False)
