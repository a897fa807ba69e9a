"""Defines the reading that keeps the path of every patch of an image, and says how it is laid out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from trajkern.models.readings import MapReading


@dataclass(frozen=True)
class PatchPaths(MapReading):
    """Gives each patch's states in up to `blocks` blocks, as `ops.fold_roots` folds them to `width` columns."""

    name = "patch-paths"
    blocks: int
    width: int


class PatchLayout(NamedTuple):
    """This says how a row of `PatchPaths` divides into patches and blocks, and how large its image was.

    The reading's first tensor has the paths, row by row of the grid. Each further one has one of these numbers as its
    width. So the sizes follow the rows through every store, are checked wherever widths are, and can be read without
    waiting for a GPU. The two for the grid hold its shifts: by how many pixels each row's and each column's centre
    lies beyond that of an even division of the image. The others are zero.
    """

    image: tuple[int, int]
    grid: tuple[int, int]
    widths: tuple[int, ...]

    @staticmethod
    def of(reading_widths: Sequence[int]) -> "PatchLayout":
        _, height, width, rows, columns, *widths = reading_widths
        return PatchLayout((height, width), (rows, columns), tuple(widths))

    @staticmethod
    def shifts_in(reading: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        return reading[3][0], reading[4][0]

    def reading(self, paths: Tensor, shifts: Sequence[Tensor]) -> list[Tensor]:
        """Returns the reading's tensors, for (N, patches × Σ widths) paths and the shifts of the rows and columns."""
        zeros = paths.new_zeros(paths.shape[0], 1)
        image, widths = ([zeros.expand(-1, size) for size in sizes] for sizes in (self.image, self.widths))
        return [paths, *image, *(zeros + each for each in shifts), *widths]


def check_image_size(found: Sequence[int], fitted: Sequence[int]) -> None:
    """Refuses a reading of images of another size than the fit's, given the widths of both."""
    (height, width), expected = PatchLayout.of(found).image, PatchLayout.of(fitted).image
    if (height, width) != expected:
        raise ValueError(
            f"these images have {height} × {width} pixels, but patches is fitted on {expected[0]} × {expected[1]}, "
            "and its threshold holds only at one size: resize them all to that"
        )
