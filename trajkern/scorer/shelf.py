"""Keeps images until the head is chosen, since a perturbation follows the head's gradient."""

import io
import sqlite3
from collections.abc import Iterable, Iterator
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from trajkern.core.activations import Activations
from trajkern.models import Recorder

TICKET = "ticket"
_MAX_BATCH = 32


class Shelf:
    """Each row carries a ticket for its image, which waits in a nameless temporary file until it is dropped."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._images = sqlite3.connect("")
        self._images.execute("PRAGMA journal_mode = OFF")
        self._images.execute("CREATE TABLE images (ticket INTEGER PRIMARY KEY AUTOINCREMENT, image BLOB)")
        self._batch_size = 1

    def close(self) -> None:
        self._images.close()

    def record(self, images: Tensor) -> Activations:
        self._batch_size = min(_MAX_BATCH, max(self._batch_size, len(images)))
        tickets = [self._put(image) for image in images.detach().float().cpu().numpy()]
        acts = self._recorder(images, perturb=False)
        return acts.replace(
            readings=acts.readings
            | {TICKET: [torch.tensor(tickets, dtype=torch.float64)[:, None].to(self._recorder.device)]}
        )

    def dropping(self, chunks: Iterable[Activations]) -> Iterator[Activations]:
        for chunk in chunks:
            self._images.executemany("DELETE FROM images WHERE ticket = ?", _tickets(chunk))
            yield chunk

    def perturbed(self, rows: Activations, head: tuple[Tensor, Tensor] | None) -> Activations:
        """`rows` with the readings of the recorder's perturbations."""
        tickets, parts = _tickets(rows), []
        for start in range(0, len(tickets), self._batch_size):
            images = map(self._get, tickets[start : start + self._batch_size])
            parts += [self._recorder(np.stack(list(run)), head) for _, run in groupby(images, np.shape)]
        return rows.replace(readings=rows.readings | Activations.concatenate(parts).readings) if parts else rows

    def _put(self, image: np.ndarray) -> int | None:
        np.save(file := io.BytesIO(), image)
        return self._images.execute("INSERT INTO images (image) VALUES (?)", [file.getbuffer()]).lastrowid

    def _get(self, ticket: list[int]) -> np.ndarray:
        (image,) = self._images.execute("SELECT image FROM images WHERE ticket = ?", ticket).fetchone()
        return np.load(io.BytesIO(image))


def _tickets(rows: Activations) -> list[list[int]]:
    return rows.readings[TICKET][0].long().tolist()
