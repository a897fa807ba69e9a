"""Finds the grid of patches in each block's output, and records the patches' paths during a pass."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, avg_pool2d

from trajkern.core.cautions import caution
from trajkern.core.errors import UnsuitableDataWarning
from trajkern.models.patch_centres import Line, measured_lines
from trajkern.models.patch_sizes import cell_size, steps_to, tiles
from trajkern.models.patches import PatchLayout, PatchPaths
from trajkern.models.structure import Tap
from trajkern.models.trace import Call, Value
from trajkern.ops import fold_roots

Size = tuple[int, int]

_LARGEST_CELL = 16
"""Blocks with coarser cells than this many pixels blur a map more than they add to it."""
_SMALLEST_CELL, _MOST_SMALL_CELLS = 8, 1024
"""A finer grid than this is pooled, since memory and time grow with the patches."""
_FIRST_DEPTH = 1 / 3
_MOST_LEADING_TOKENS = 16
_PROBED = (slice(1, 3), slice(5, 7))
"""These eighths of the height and the width are off the diagonal, so that a transposed grid shows too."""
_FEWEST_PROBED_CELLS = 4
_BETTER_FIT = 1.15
"""A grid that starts at another token must explain the probe this much better, for ours to count as wrong."""
_EDGE = slice(-2, None)
"""Convolutions without padding often drop one pixel, which hides nothing."""
_HARMLESS_PADDING = 1 / 4
"""A map that is out of place by at most this share of a cell is as exact as the grid allows."""
_ROUNDING = 1e-5
"""Two rows of a batch whose paths differ by less than this are the same to the model."""


class PatchBlocks:
    """This holds the blocks that one `PatchPaths` reads, and the number of tokens before the patches in each.

    Args:
        reading: The reading.
        taps: All the recorded blocks.
        shape: The shape of the batch that the model was traced with.
    """

    _lines: tuple[Size, Sequence[Line]] = (0, 0), ()  # with the size of image that they were measured at

    def __init__(self, reading: PatchPaths, taps: Sequence[Tap], shape: Sequence[int]) -> None:
        self.reading, image = reading, _image_size(shape)
        leading, fine = {}, []
        for tap in taps:
            if len(tap.pooling.spatial_axes) in (1, 2):
                leading[tap] = count = _leading_tokens(tap)
                patches = math.prod(_traced(tap).shape[axis] for axis in tap.pooling.spatial_axes) - count
                fine += [tap] * (patches >= math.prod(side // _LARGEST_CELL for side in image))
        if len(leading) < 2:
            raise ValueError(
                f"patches needs two blocks whose outputs are feature maps or tokens, but the model has {len(leading)}: "
                "name some with layers="
            )
        chosen = _spread(fine if len(fine) > 1 else list(leading), reading.blocks)
        self.leading = {tap.call: leading[tap] for tap in chosen}
        self._chosen = chosen
        self._has_tokens = any(len(tap.pooling.spatial_axes) == 1 for tap in chosen)

    def cells(self, tap: Tap, output: Tensor, shape: Sequence[int]) -> Tensor:
        """Returns a float32 (N, rows, columns, channels) copy of a block's patches. `shape` is that of the images."""
        axes, image = tap.pooling.spatial_axes, _image_size(shape)
        cells = output.movedim(axes, tuple(range(1, len(axes) + 1)))
        if len(axes) == 1:
            cells = cells[:, self.leading[tap.call] :]
            cells = cells.unflatten(1, _grid_of(cells.shape[1], image, tap.name))
        if cells.shape[1] > image[0] or cells.shape[2] > image[1]:
            raise ValueError(
                f"layer {tap.name!r} has a grid of {cells.shape[1]} × {cells.shape[2]}, which is finer than images of "
                f"shape {tuple(shape)}: patches takes (N, channels, height, width)"
            )
        return cells.to(torch.float32, copy=True, memory_format=torch.contiguous_format)

    def paths(self, cells: dict[Call, Tensor], shape: Sequence[int]) -> list[Tensor]:
        """Returns the reading, on the coarsest grid of the blocks."""
        blocks, image = [cells[call] for call in self.leading], _image_size(shape)
        rows, columns = (min(block.shape[axis] for block in blocks) for axis in (1, 2))
        while rows * columns > _MOST_SMALL_CELLS and rows * _SMALLEST_CELL > image[0] and min(rows, columns) > 1:
            rows, columns = rows // 2, columns // 2
        path = fold_roots([_pooled(block, (rows, columns)).flatten(0, 2) for block in blocks], self.reading.width)
        widths = tuple(min(block.shape[3], self.reading.width) for block in blocks)
        layout = PatchLayout(image, (rows, columns), widths)
        return layout.reading(path.reshape(-1, rows * columns * sum(widths)), self._shifts(layout, path))

    def check(self, image: Tensor, record: Callable[[Tensor], list[Tensor]]) -> None:
        """Tries the model on a (1, C, H, W) image, to find where a heat map must draw its patches."""
        image = image.nan_to_num(0, 0, 0)
        change, layout = _change(image, _probed(image.shape[2:]), record)
        if self._has_tokens:
            first = change[..., : layout.widths[0]].square().sum(2)
            _check_order(first, layout)
            _check_start(first, layout, next(iter(self.leading.values())))
        # The coarsest grid reaches farthest beyond the image, or stops soonest.
        tap = min(reversed(self._chosen), key=lambda tap: math.prod(self._grid(tap, layout.image)))
        steps, grid = [*steps_to(_traced(tap)), _traced(tap)], self._grid(tap, layout.image)
        cell = cell_size(steps, grid, layout.image)
        _check_edges(image, record, layout, cell)
        if tiles(steps, grid, layout.image):
            return
        strides = cell and [size * cells / pooled for size, cells, pooled in zip(cell, grid, layout.grid, strict=True)]
        if lines := measured_lines(layout, strides, image, record):
            self._lines = layout.image, lines
        elif cell is not None:
            _check_padding(layout.image, grid, cell)

    def _shifts(self, layout: PatchLayout, like: Tensor) -> list[Tensor]:
        shifts = [like.new_zeros(cells) for cells in layout.grid]
        measured_at, lines = self._lines
        for side, (start, stride) in enumerate(lines):
            pixels, cells = layout.image[side], layout.grid[side]
            # At another size, a line holds unless the model resizes its input or the grid is pooled.
            if pixels == measured_at[side] or abs(cells * stride - pixels) < stride:
                shifts[side] += start + (stride - pixels / cells) * torch.arange(0.5, cells, device=like.device)
        return shifts

    def _grid(self, tap: Tap, image: Size) -> tuple[int, ...]:
        sizes = tuple(_traced(tap).shape[axis] for axis in tap.pooling.spatial_axes)
        return sizes if len(sizes) == 2 else _grid_of(sizes[0] - self.leading[tap.call], image, tap.name)


def _check_edges(
    image: Tensor, record: Callable[[Tensor], list[Tensor]], layout: PatchLayout, cell: Sequence[int] | None
) -> None:
    """Warns of an edge that the model does not see."""
    beyond = [pixels % divisor for pixels, divisor in zip(layout.image, cell or layout.grid, strict=True)]
    edges = {"bottom": (_EDGE, slice(None)), "right": (slice(None), _EDGE)}
    unseen = [
        name
        for (name, edge), extra, pixels, cells in zip(edges.items(), beyond, layout.image, layout.grid, strict=True)
        if (extra or pixels % cells)
        and _change(image, edge, record)[0][..., -layout.widths[-1] :].abs().max() < _ROUNDING
    ]
    if unseen:
        height, width = (pixels - extra for pixels, extra in zip(layout.image, beyond, strict=True))
        caution(
            f"this model drops the {' and '.join(unseen)} edge of images of {layout.image[0]} × {layout.image[1]} "
            "pixels, so a defect there is missed: use a multiple of its patch size, "
            f"such as {height} × {width}",
            UnsuitableDataWarning,
        )


def _check_padding(image: Size, grid: Sequence[int], cell: Sequence[int]) -> None:
    """Warns of a grid that reaches beyond the image and could not be measured, since a map spreads it evenly."""
    padded = [cells * size for cells, size in zip(grid, cell, strict=True)]
    extra = [whole - pixels for whole, pixels in zip(padded, image, strict=True)]
    if any(pixels > _HARMLESS_PADDING * size for pixels, size in zip(extra, cell, strict=True)):
        caution(
            f"this model pads images of {image[0]} × {image[1]} pixels, so its heat maps and masks are up to "
            f"{max(extra)} pixels out of place: use a multiple of its patch size, such as {padded[0]} × {padded[1]}",
            UnsuitableDataWarning,
        )


def _change(
    image: Tensor, where: tuple[slice, ...], record: Callable[[Tensor], list[Tensor]]
) -> tuple[Tensor, PatchLayout]:
    """Returns how the (rows, columns, Σ widths) paths change when noise is added to part of the image."""
    pair = image.repeat(2, 1, 1, 1)
    part = pair[1][(slice(None), *where)]
    noise = torch.randn(part.shape, generator=torch.Generator().manual_seed(0), device="cpu")
    part += (noise * (float(pair.float().std()) or 1)).to(part)
    reading = record(pair)
    layout = PatchLayout.of([tensor.shape[1] for tensor in reading])
    return (reading[0][0] - reading[0][1]).view(*layout.grid, -1).cpu(), layout


def _check_order(change: Tensor, layout: PatchLayout) -> None:
    """Refuses tokens that are not in the order of the image's rows, given how much the probe changed each."""
    count = change[_probed(layout.grid)].numel()
    near = torch.zeros_like(change, dtype=torch.bool)
    near[tuple(slice(max(0, side.start - 1), side.stop + 1) for side in _probed(layout.grid))] = True
    hits = near.flatten()[change.flatten().topk(count).indices]
    if count >= _FEWEST_PROBED_CELLS and change.sum() > 0 and 2 * hits.sum() <= count:
        raise ValueError(
            "this model's tokens are not in the order of the image's rows, so its heat maps would point at the "
            "wrong place: name layers whose outputs are feature maps with layers=, or use another model"
        )


def _check_start(change: Tensor, layout: PatchLayout, leading: int) -> None:
    """Refuses a model in which some of the `leading` tokens that are no patches come after the patches."""
    probe = torch.zeros(1, *layout.image, device="cpu")
    probe[0][_probed(layout.image)] = 1
    shares = adaptive_avg_pool2d(probe, layout.grid).flatten()
    fits = [float((shares * change.flatten().roll(shift)).sum()) for shift in range(leading + 1)]
    if change[_probed(layout.grid)].numel() >= _FEWEST_PROBED_CELLS and max(fits) > _BETTER_FIT * fits[0]:
        raise ValueError(
            "this model has other tokens after its patches, so its heat maps would point at the wrong place: "
            "name layers whose outputs are feature maps with layers=, or use another model"
        )


def _probed(size: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(side * part.start // 8, side * part.stop // 8) for side, part in zip(size, _PROBED, strict=True))


def _image_size(shape: Sequence[int]) -> Size:
    if len(shape) != 4:
        raise ValueError(f"patches takes images of shape (N, channels, height, width), not {tuple(shape)}")
    return shape[2], shape[3]


def _traced(tap: Tap) -> Value:
    assert tap.call.output is not None
    return tap.call.output


def _spread(taps: list[Tap], count: int) -> list[Tap]:
    """Picks the last block, and others from a third of the depth on, closer together at first."""
    if len(taps) <= count:
        return taps
    places = [math.ceil(len(taps) * _FIRST_DEPTH ** (1 - step / (count - 1)) - 0.25) - 1 for step in range(count)]
    for step in reversed(range(count - 1)):
        places[step] = max(step, min(places[step], places[step + 1] - 1))
    return [taps[place] for place in places]


def _leading_tokens(tap: Tap) -> int:
    """Counts the class and register tokens: those beyond the cells of the last convolution that made the patches."""
    if len(tap.pooling.spatial_axes) != 1:
        return 0
    tokens = _traced(tap).shape[tap.pooling.spatial_axes[0]]
    for step in reversed(steps_to(_traced(tap))):
        cells = math.prod(step.shape[2:])
        if step.operation == "conv2d" and cells > 1 and 0 <= tokens - cells <= _MOST_LEADING_TOKENS:
            return tokens - cells
    return tap.pooling.first_patch or int(tap.pooling.class_token)


def _grid_of(patches: int, image: Size, name: str) -> Size:
    """Returns the rows and columns of square cells. The model may have dropped or padded a cell at an edge."""
    grids = [(rows, patches // rows) for rows in range(1, patches + 1) if patches % rows == 0]
    gap, grid = min((abs(rows * image[1] - columns * image[0]), (rows, columns)) for rows, columns in grids)
    if gap > max(image):
        raise ValueError(
            f"the {patches} tokens of layer {name!r} do not form a grid over an image of {image[0]} × {image[1]} "
            "pixels: name layers that keep every patch with layers="
        )
    return grid


def _pooled(cells: Tensor, grid: Size) -> Tensor:
    if cells.shape[1:3] == grid:
        return cells
    maps, (rows, columns) = cells.permute(0, 3, 1, 2), cells.shape[1:3]
    if rows % grid[0] or columns % grid[1]:
        return adaptive_avg_pool2d(maps, grid).permute(0, 2, 3, 1)
    return avg_pool2d(maps, (rows // grid[0], columns // grid[1])).permute(0, 2, 3, 1)
