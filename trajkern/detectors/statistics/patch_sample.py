"""Keeps a random sample of bounded size of all the patches that a fit has seen."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from trajkern.core.seeds import SeedStream
from trajkern.core.tensors import checked_count


class PatchSample:
    """This statistic draws a number for each patch, and keeps the `size` patches with the lowest.

    An image's draws follow from the seed and its place in the stream, so the sample does not depend on the batches.
    After `finish` a bank holds the rows, and `state_dict` leaves them out. `resume` brings them back.
    """

    def __init__(self, size: int, width: int, seed: int, device: torch.device) -> None:
        self._size, self._seed, self._images = size, seed, 0
        self._draws, self._rows = torch.zeros(0, dtype=torch.float64), torch.zeros(0, width, device=device)

    def wanted(self, images: int, patches: int) -> tuple[Tensor, Tensor]:
        """Draws for the next images, and returns the places and the draws of the patches that could be kept."""
        numbers = range(self._images, self._images + images)
        self._images += images
        draws = np.concatenate(
            [np.random.default_rng((self._seed, SeedStream.PATCH_SAMPLE, image)).random(patches) for image in numbers]
        )
        is_full = len(self._draws) == self._size
        places = np.flatnonzero(draws < (float(self._draws[-1]) if is_full else 1))
        return torch.from_numpy(places).to(self._rows.device), torch.from_numpy(draws[places])

    def add(self, rows: Tensor, draws: Tensor) -> None:
        self._draws, order = (part[: self._size] for part in torch.cat([self._draws, draws]).sort(stable=True))
        self._rows = torch.cat([self._rows, rows.to(self._rows.device)])[order.to(self._rows.device)]

    def merge(self, other: "PatchSample") -> None:
        self._images += other._images
        self.add(other._rows, other._draws)

    def finish(self) -> Tensor:
        rows, self._rows = self._rows, self._rows.new_zeros(0, self._rows.shape[1])
        return rows

    def resume(self, rows: Tensor) -> None:
        if rows.shape != (len(self._draws), self._rows.shape[1]):
            raise ValueError(f"a bank of shape {tuple(rows.shape)} is not the sample of {len(self._draws)} patches")
        self._rows = rows.to(self._rows.device)

    def state_dict(self) -> dict[str, Any]:
        return {"images": self._images, "draws": self._draws.clone(), "rows": self._rows.to("cpu", copy=True)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        draws, rows = state["draws"], state["rows"]
        if (
            draws.ndim != 1
            or len(draws) > self._size
            or rows.shape not in [(n, self._rows.shape[1]) for n in (0, len(draws))]
        ):
            raise ValueError(f"a saved sample has draws of shape {tuple(draws.shape)}, for rows of {tuple(rows.shape)}")
        self._images, self._draws, self._rows = checked_count(state["images"]), draws.double(), rows.to(self._rows)
