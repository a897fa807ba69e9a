"""Coordinates the processes that run a study: a single one, or those that `torchrun` started."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar
from uuid import uuid4

import torch
from torch import distributed

from trajkern.core.devices import CPU

Item = TypeVar("Item")

_LONGEST_WAIT = timedelta(days=30)
"""A process waits for the others at the end of each stage. torchrun stops them all if one dies."""


@dataclass(frozen=True)
class ProcessGroup:
    """Connects this process to the others that run the study. By default there are no others."""

    rank: int = 0
    size: int = 1
    group: Any = None

    def share(self, items: Sequence[Item]) -> Sequence[Item]:
        """Returns the items that fall to this process."""
        return items[self.rank :: self.size]

    def gather(self, value: Item) -> list[Item]:
        """Waits for every process, and returns their values in rank order."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        distributed.all_gather_object(values, value, self.group)
        return values

    @contextmanager
    def rank_zero_first(self) -> Iterator[None]:
        """Lets the process of rank 0 finish the block before the others begin it."""
        if self.rank > 0:
            self.gather(None)
        yield
        if self.rank == 0:
            self.gather(None)

    def own_device(self, device: torch.device | str | None) -> torch.device:
        """Returns this process's device. Several processes on a machine each take another GPU."""
        device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        if device.type == "cuda" and self.size > 1:
            return torch.device("cuda", int(os.environ.get("LOCAL_RANK", self.rank)) % torch.cuda.device_count())
        return device

    def check_shared(self, folder: Path) -> None:
        """Raises `OSError` unless every process sees the same files in `folder`."""
        token = folder / self.gather(f".trajkern-{uuid4().hex}")[0]
        if self.rank == 0:
            token.touch()
        self.gather(None)
        seen = self.gather(token.name in os.listdir(folder))
        token.unlink(missing_ok=True)
        if not all(seen):
            raise OSError(f"the cache {folder} must be one folder that every machine sees: pass another")


@contextmanager
def open_process_group() -> Iterator[ProcessGroup]:
    """Joins the other processes, if there are any. Only small objects pass between them, so Gloo serves on GPUs too."""
    starts = int(os.environ.get("WORLD_SIZE", "1")) > 1 and not distributed.is_initialized()
    if starts:
        distributed.init_process_group("gloo", timeout=_LONGEST_WAIT)
    try:
        if distributed.is_available() and distributed.is_initialized():
            group = None if starts else distributed.new_group(backend="gloo", timeout=_LONGEST_WAIT)
            yield ProcessGroup(distributed.get_rank(), distributed.get_world_size(), group)
        else:
            yield ProcessGroup()
    finally:
        if starts:
            world: Any = distributed.group.WORLD
            backend = world._get_backend(CPU)  # it must outlive its group, as in pipeline/processes.py
            distributed.destroy_process_group()
            del world, backend
