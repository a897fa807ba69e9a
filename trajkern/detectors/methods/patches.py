"""The `patches` detector scores the path of every patch of an image, and so says where the image is unusual."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from trajkern.core.activations import Activations
from trajkern.core.checks import check_count
from trajkern.detectors.framework import Batch, Detector, Fitting, accumulated, register, stored
from trajkern.detectors.framework.batch import check_layout
from trajkern.detectors.statistics.linear_transitions import PathMoments, linear_surprise
from trajkern.detectors.statistics.patch_sample import PatchSample
from trajkern.models.patches import PatchLayout, PatchPaths
from trajkern.models.readings import Reading
from trajkern.ops import KnnBank, LinearSurprise, full_precision, fused

_BANK_WEIGHT = 2 / 3
_FLOOR = 1e-3
"""This is added before a logarithm, so that rounding does not decide the heat of a patch that the fit has seen."""


@register("patches")
class Patches(Detector):
    """Scores minus the peak of a heat map, which shows how unusual each part of an image is.

    A patch's heat is a geometric mean of the surprise of each step of its path, and of its distance to the nearest
    patch in a bank.

    Args:
        bank_size: The most patches in the bank, which is a random sample of the fit's. With 0 there is no bank.
        blocks: How many of the model's blocks make a patch's path.
        width: The most columns that a block's state keeps. In the bank it keeps half as many.
    """

    optional = ("features",)  # duplicate images are found by these
    makes_heat_maps = True

    bank_size: int = 65_536
    blocks: int = 4
    width: int = 192

    sums: PathMoments = accumulated(lambda self, fitting: PathMoments(self._layout_in(fitting).widths, fitting.device))
    sample: PatchSample = accumulated(
        lambda self, fitting: PatchSample(
            self.bank_size, self._bank_width(self._layout_in(fitting)), fitting.seed, fitting.device
        )
    )
    surprise: LinearSurprise = stored()
    bank: KnnBank | None = stored()
    down: Tensor = stored()
    """This (H, rows) matrix interpolates the grid's rows, as `across` does its columns."""
    across: Tensor = stored()

    @property
    def reading(self) -> PatchPaths:
        return PatchPaths(self.blocks, self.width)

    def check_settings(self) -> None:
        check_count("width", self.width)
        for name, least in (("blocks", 2), ("bank_size", 0)):
            if type(value := getattr(self, name)) is not int or value < least:
                raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}")

    def own_readings(self) -> tuple[Reading, ...]:
        return (self.reading,)

    def resume_from(self, fitted: "Patches") -> None:
        if fitted.bank is not None:
            self.sample.resume(fitted.bank.rows)

    def update(self, batch: Batch) -> None:
        paths, layout = self._paths(batch)
        self.sums.add(paths, paths.new_zeros(len(paths), dtype=torch.int64))
        if self.bank_size:
            places, draws = self.sample.wanted(len(batch.acts), math.prod(layout.grid))
            self.sample.add(self._ends(paths[places], layout), draws)

    def finish(self, fitting: Fitting) -> None:
        layout = self._layout_in(fitting)
        self.surprise = linear_surprise(self.sums, fitting.rows * math.prod(layout.grid))
        self.bank = KnnBank(self.sample.finish()).pack() if self.bank_size else None
        shifts = PatchLayout.shifts_in(fitting.sample.reading(self.reading))
        self.down, self.across = (
            _interpolation(each, pixels).to(fitting.device) for each, pixels in zip(shifts, layout.image, strict=True)
        )

    def prepare(self, layout: dict[str, list[int]]) -> None:
        zeros = [torch.zeros(1, width, device=self.down.device) for width in layout[self.reading.key]]
        self.evaluate(Batch(Activations(readings={self.reading.key: zeros})))

    def evaluate(self, batch: Batch) -> Tensor:
        return -self._heat_of_patches(batch).amax((1, 2))

    def heat_map(self, acts: Activations) -> Tensor:
        """Computes how unusual each pixel is. The peak of an image's map is exactly minus its score.

        Args:
            acts: Activations with this detector's `readings`, of images of the fit's size.

        Returns:
            The (N, H, W) maps, on the activations' device. An image with a NaN or an infinity is +∞ everywhere.

        Raises:
            NotFittedError: The detector is not fitted.
            MissingInputError: The activations lack the reading.
            ValueError: The images had another size than the fit's.
        """
        check_layout(acts, self.layout)
        self._move_components()
        device = acts.readings[self.reading.key][0].device
        with torch.no_grad(), full_precision():
            heat = self._heat_of_patches(Batch(acts if device == self._device else acts.to(self._device)))
            # Rounding must not lift a pixel over the peak, which alone is calibrated.
            pixels = (self.down @ heat @ self.across.T).minimum(heat.amax((1, 2), keepdim=True))
            return pixels.nan_to_num(math.inf, math.inf).to(device)

    def _heat_of_patches(self, batch: Batch) -> Tensor:
        paths, layout = self._paths(batch)
        terms = self.surprise(paths, paths.new_zeros(paths.shape[0], dtype=torch.int64))
        columns = math.exp(sum(map(math.log, layout.widths[1:])) / len(layout.widths[1:]))
        if self.bank is None:
            (heat,) = self._from_surprise(terms, columns)
        else:
            (heat,) = self._from_both(terms, self.bank.kth_distance(self._ends(paths, layout), 1), columns)
        return heat.reshape(-1, *layout.grid)

    @fused
    def _from_surprise(self, terms: Tensor, columns: float) -> tuple[Tensor]:
        return (_mean_log(terms, columns).exp(),)

    @fused
    def _from_both(self, terms: Tensor, distances: Tensor, columns: float) -> tuple[Tensor]:
        return (((1 - _BANK_WEIGHT) * _mean_log(terms, columns) + _BANK_WEIGHT * (distances + _FLOOR).log()).exp(),)

    def _paths(self, batch: Batch) -> tuple[Tensor, PatchLayout]:
        """Returns a row for each patch of each image."""
        tensors = batch.acts.readings[self.reading.key]
        layout = PatchLayout.of([tensor.shape[1] for tensor in tensors])
        return tensors[0].float().reshape(-1, sum(layout.widths)), layout

    def _ends(self, paths: Tensor, layout: PatchLayout) -> Tensor:
        """Returns what the bank compares: the first block, which sees texture, and the last, which sees parts."""
        blocks = paths[:, : layout.widths[0]], paths[:, -layout.widths[-1] :]
        return torch.cat([_folded(block, math.ceil(self.width / 2)) for block in blocks], 1)

    def _bank_width(self, layout: PatchLayout) -> int:
        return sum(min(layout.widths[end], math.ceil(self.width / 2)) for end in (0, -1))

    def _layout_in(self, fitting: Fitting) -> PatchLayout:
        return PatchLayout.of(fitting.layout[self.reading.key])


def _mean_log(terms: Tensor, columns: float) -> Tensor:
    """Each term is a sum over a block's `columns`, so this is near 0 for a usual patch."""
    return (terms / columns + _FLOOR).log().mean(1)


def _folded(block: Tensor, width: int) -> Tensor:
    """Adds the columns beyond `width`, of which there are at most as many, to the first ones."""
    extra = block.shape[1] - width
    return block[:, :width] + pad(block[:, width:], (0, width - extra)) if extra > 0 else block


def _interpolation(shifts: Tensor, pixels: int) -> Tensor:
    """Returns (pixels, cells) linear weights. Each cell's centre gets a pixel of its own, so no peak is lowered."""
    cells = len(shifts)
    order = np.arange(cells)
    centres = np.floor((2 * order + 1) * pixels / (2 * cells) + shifts.cpu().numpy())
    # A centre may lie in the model's padding, or share a pixel with the one before.
    centres = order + np.maximum.accumulate((centres - order).clip(0, pixels - cells))
    return torch.from_numpy(np.stack([np.interp(np.arange(pixels), centres, one) for one in np.eye(cells)], 1)).float()
