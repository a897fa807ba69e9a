"""What the three ops share: their tensors, and one packed kernel for each device that they meet."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor

from trajkern.ops import backend, custom

OpType = TypeVar("OpType", bound="Op")


def lend(tensor: Tensor) -> Tensor:
    """The same memory under another storage. torch.multiprocessing moves a storage, and a kernel keeps its address."""
    return torch.from_numpy(tensor.numpy()) if tensor.is_cpu else tensor


class Op:
    kernel_name: ClassVar[str]
    """The name of this op's factory in each back end's module."""

    def _start(self, state: dict[str, Tensor]) -> None:
        self._state = state
        self._kernels: dict[torch.device, Callable[..., Any]] = {}
        self._handle = custom.new_handle(self)
        self.to(self.device)

    @property
    def device(self) -> torch.device:
        return next(iter(self._state.values())).device

    def to(self: OpType, device: torch.device | str | int) -> OpType:
        """Move the op in place and pack it there. An op also follows its input, by keeping a second copy."""
        self._state = {name: tensor.to(device) for name, tensor in self._state.items()}
        self._kernels = {self.device: self._kernel(self.device)}
        return self

    def state_dict(self) -> dict[str, Tensor]:
        """The tensors from which `from_state_dict` rebuilds the op, on any back end. They are not copies."""
        return {name: lend(tensor) for name, tensor in self._state.items()}

    @classmethod
    def from_state_dict(cls: type[OpType], state: Mapping[str, Tensor]) -> OpType:
        return cls(**state)

    def _kernel(self, device: torch.device) -> Callable[..., Any]:
        kernel = self._kernels.get(device)
        if kernel is None:
            state = {name: tensor.to(device) for name, tensor in self._state.items()}
            kernel = self._kernels[device] = backend.pack(self.kernel_name, state, device, **self._cpu_options())
        return kernel

    def _cpu_options(self) -> dict[str, Any]:
        return {}

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_state": Op.state_dict(self), "_kernels": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _handle=custom.new_handle(self))
