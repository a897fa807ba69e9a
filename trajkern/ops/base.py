"""What the ops share: their tensors, and one packed kernel for each device that they meet."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor

from trajkern.core.devices import scoring_device
from trajkern.ops import backend, custom
from trajkern.ops.implementations import implementation

OpType = TypeVar("OpType", bound="Op")

SAVED_OPS: dict[str, type["Op"]] = {}
"""Each op's class, by its name in saved files."""


def lend(tensor: Tensor) -> Tensor:
    """Returns the same memory under another storage, so that torch.multiprocessing cannot move a kernel's."""
    return torch.from_numpy(tensor.numpy()) if tensor.is_cpu else tensor


class Op:
    """The base class of the ops. A subclass checks its arguments, and hands its tensors to `_start`."""

    kernel_name: ClassVar[str]
    """The name of this op's folder, which has its code for each back end."""
    _saved_name: ClassVar[str]
    _for_export = False

    def __init_subclass__(cls) -> None:
        if "_saved_name" in vars(cls):
            SAVED_OPS[cls._saved_name] = cls
            backend.OPS.append(cls.kernel_name)

    def _start(self, state: dict[str, Tensor]) -> None:
        self._state = state
        self._kernels: dict[torch.device, Callable[..., Any]] = {}
        self._handle = custom.new_handle(self)
        self._move(self.device)

    @property
    def device(self) -> torch.device:
        """The device that the op's tensors are on."""
        return next(iter(self._state.values())).device

    def to(self: OpType, device: torch.device | str | int) -> OpType:
        """Moves the op in place and packs it there. Without this, an op follows its input by keeping a second copy.

        Args:
            device: Where the op's tensors are to be. For a device without float64, such as `mps`, they go to the CPU.

        Returns:
            The op itself.
        """
        self._move(scoring_device(device))
        self._prepare()
        return self

    def _move(self, device: torch.device | str | int) -> None:
        self._state = {name: tensor.to(device) for name, tensor in self._state.items()}
        self._kernels = {self.device: self._kernel(self.device)}

    def _prepare(self) -> None:
        """Does any work that the op would otherwise leave to a later call."""

    def state_dict(self) -> dict[str, Tensor]:
        """Returns the tensors from which `from_state_dict` rebuilds the op, on any back end. They are not copies."""
        return {name: lend(tensor) for name, tensor in self._state.items()}

    @classmethod
    def from_state_dict(cls: type[OpType], state: Mapping[str, Tensor]) -> OpType:
        """Builds an op from saved tensors.

        Args:
            state: What `state_dict` returned.

        Returns:
            The op, on the tensors' device.

        Raises:
            ValueError: If a tensor has the wrong shape, or is not finite.
        """
        return cls(**state)

    def _kernel(self, device: torch.device) -> Callable[..., Any]:
        kernels = self._kernels  # read first, since another thread may replace the state and then the kernels
        kernel = kernels.get(device)
        if kernel is None:
            state = {name: tensor.to(device) for name, tensor in self._state.items()}
            kernel = kernels[device] = self._pack(state, device)
        return kernel

    def _pack(self, state: dict[str, Tensor], device: torch.device) -> Callable[..., Any]:
        return backend.pack(self.kernel_name, state, device, **self._cpu_options())

    def _pack_for_export(self) -> Callable[..., Any]:
        return implementation(self.kernel_name, "twin").pack_for_export(**Op.state_dict(self))

    def _cpu_options(self) -> dict[str, Any]:
        return {}

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_state": Op.state_dict(self), "_kernels": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _handle=custom.new_handle(self))


def exportable(op: OpType) -> OpType:
    """Returns a copy of `op` that computes in standard float32 operators, with no branch on the data."""
    exported = copy.copy(op)
    with torch.no_grad():
        kernel = op._pack_for_export()
    exported._kernels, exported._for_export = {op.device: kernel}, True
    return exported
