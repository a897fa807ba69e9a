"""Exchanges values between the processes of a distributed fit, so that one's failure ends them all."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from trajkern.core.devices import CPU
from trajkern.core.errors import DistributedFitError

_Item = TypeVar("_Item")

_TIMEOUT = timedelta(hours=2)
"""This is for a process that hangs. One that dies closes its sockets, which the next exchange notices."""


@dataclass(frozen=True)
class _Failure:
    message: str


class Processes:
    """This is a gloo group of its own, which works beside any back end and can be closed without ending the user's."""

    def __init__(self) -> None:
        if not dist.is_initialized():
            if "RANK" not in os.environ:
                raise DistributedFitError(
                    "distributed=True needs a process group: start the program with torchrun, "
                    "or call torch.distributed.init_process_group first"
                )
            dist.init_process_group("gloo")
        self.rank, self.count = dist.get_rank(), dist.get_world_size()
        self._group: Any = dist.new_group(backend="gloo", timeout=_TIMEOUT)

    def gather(self, value: _Item) -> list[_Item]:
        """Waits for every process, and returns their values in rank order."""
        values: list[Any] = [None] * self.count
        try:
            dist.all_gather_object(values, value, group=self._group)
        except RuntimeError as error:
            # The traceback would keep the group's sockets open, and with that any process that waits for this one.
            problems = [f"a process died or stopped answering ({str(error).splitlines()[0]})"]
        else:
            problems = [
                f"process {rank} failed with {x.message}" for rank, x in enumerate(values) if type(x) is _Failure
            ]
        if problems:
            self.close()
            raise DistributedFitError(f"{problems[0]}. This scorer is unchanged: mend that, and fit again")
        return values

    def in_step(self, items: Iterable[_Item]) -> Iterator[_Item]:
        """Yields this process's items, and meets the others after each, so that a failure is noticed early."""
        for item in items:
            yield item
            self.gather(True)
        while any(self.gather(False)):
            pass

    def close(self, error: BaseException | None = None) -> None:
        """Leaves the group. With an error, it first takes the place of this process's next value."""
        if self._group is not None and error is not None:
            with suppress(DistributedFitError):
                self.gather(_Failure(f"{type(error).__name__}: {error}"))
        if self._group is not None:
            group, self._group = self._group, None
            # torch 2.6 frees a group with the GIL held, and then hangs on a gloo thread that needs it. A back end that
            # outlives its group is freed without the GIL.
            backend = group._get_backend(CPU)
            dist.destroy_process_group(group)
            del group, backend


@contextmanager
def joined_processes() -> Iterator[Processes]:
    """Yields the processes. The block raises in all of them if it raises in one."""
    processes = Processes()
    try:
        yield processes
        processes.gather(None)
    except Exception as error:
        processes.close(error)
        raise
    finally:
        processes.close()
