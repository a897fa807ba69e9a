"""Stands in for an Apple GPU, `mps`, inside `with AppleGpu():`. Like the real one, it refuses float64.

It has the CUDA stand-in's rules for mixing devices. It cannot show an operator that torch lacks on a real one.
"""

import torch
from torch import Tensor

from stand_in import memory, streams
from stand_in.tensors import DeviceMode, _name_of

_ANSWERS = {"device": torch.device("mps", 0), "is_mps": True, "is_cuda": False}
_REFUSAL = "Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support float64 ({})"
_COPIES = ("to", "type_as", "_has_compatible_shallow_copy_type")


class AppleGpu(DeviceMode):
    operations = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = _name_of(function), kwargs or {}
        if name in ("device constructor", "_parse_to"):
            return function(*args, **kwargs)
        if name in _ANSWERS and _is_on_it(args[0]):
            return _ANSWERS[name]
        given = memory.tensors_in([*args, *kwargs.values()])
        args, kwargs = tuple(map(_renamed, args)), {key: _renamed(value) for key, value in kwargs.items()}
        result = super().__torch_function__(function, types, args, kwargs)
        results = memory.tensors_in([result])
        if any(map(_is_on_it, given + results)):
            self.operations += 1
            # A copy may narrow float64 on its way there, but not widen to it on its way back.
            if any(tensor.dtype is torch.float64 for tensor in (results if name in _COPIES else given + results)):
                raise TypeError(_REFUSAL.format(name))
        return result


def _is_on_it(tensor: Tensor) -> bool:
    return memory.device_of(tensor) != memory.CPU


def _renamed(value):
    return streams.DEVICES[0] if isinstance(value, str | torch.device) and str(value) in ("mps", "mps:0") else value
