"""Applies torch's rules for devices to every torch function: where a result goes, and which inputs may be mixed."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from stand_in import graphs, memory, streams
from stand_in.memory import CPU, device_of, tensors_in
from stand_in.operators import run_on

Function = Callable[..., Any]
Arguments = tuple[Any, ...]
Options = dict[str, Any]

# These neither make a tensor nor read one's values.
_METADATA = {
    *("shape", "dtype", "ndim", "layout", "requires_grad", "is_leaf", "is_meta", "is_nested", "is_sparse", "grad_fn"),
    *("size", "dim", "numel", "stride", "element_size", "is_contiguous", "is_floating_point", "is_complex", "is_neg"),
    *("__len__", "__hash__", "untyped_storage", "_has_compatible_shallow_copy_type", "_parse_to", "set data"),
    *("is_same_size", "result_type", "device constructor"),
}
_ANSWERS: dict[str, Callable[[torch.device], Any]] = {
    "device": lambda device: device,
    "is_cuda": lambda device: True,
    "is_cpu": lambda device: False,
    "get_device": lambda device: device.index,
}
_SHAPED_LIKE_ANOTHER = {"expand_as", "view_as", "reshape_as"}
# Unlike elementwise functions, these refuse even a 0-dim CPU tensor.
_REFUSE_HOST_NUMBERS = {
    *("cat", "concat", "concatenate", "stack", "hstack", "vstack", "column_stack", "equal", "set grad"),
    *("index_select", "gather", "clamp", "clamp_"),
}
_FROM_DATA = {"tensor": 0, "as_tensor": 0, "asarray": 0, "new_tensor": 1}


class Generator(torch.Generator):
    """It draws as the CPU's does, on any device."""

    def __new__(cls, device: Any = "cpu") -> "Generator":
        generator = super().__new__(cls)
        generator._device = _named_device(device)
        return generator

    def __init__(self, device: Any = "cpu") -> None:
        pass

    @property
    def device(self) -> torch.device:
        return self._device


class DeviceMode(TorchFunctionMode):
    def __torch_function__(
        self, function: Function, types: Any, args: Arguments = (), kwargs: Options | None = None
    ) -> Any:
        name, kwargs = _name_of(function), kwargs or {}
        if name in _METADATA:
            return function(*args, **kwargs)
        if name in _ANSWERS:
            device = device_of(args[0])
            return function(*args) if device == CPU else _ANSWERS[name](device)
        return _RULES.get(name, _compute)(name, function, args, kwargs)


@cache
def _name_of(function: Function) -> str:
    if function is torch.device:
        return "device constructor"
    name = getattr(function, "__name__", "")
    if name in ("__get__", "__set__"):
        attribute = getattr(function.__self__, "__name__", "")
        return attribute if name == "__get__" else f"set {attribute}"
    return name


def _named_device(device: Any) -> torch.device:
    if isinstance(device, int) or torch.device(device).type == "cuda":
        return streams.DEVICES[streams.index_of(device)]
    return CPU if torch.device(device).type == "cpu" else torch.device(device)


def _mixed(name: str, first: torch.device, second: torch.device) -> RuntimeError:
    return RuntimeError(
        f"Expected all tensors to be on the same device, but found at least two devices, {first} and {second}! ({name})"
    )


def _compute(name: str, function: Function, args: Arguments, kwargs: Options) -> Any:
    if kwargs.get("pin_memory"):
        kwargs = kwargs | {"pin_memory": False}
    if name in _FROM_DATA or kwargs.get("device") is not None:
        return _create(name, function, args, kwargs)
    device, host = CPU, []
    for tensor in tensors_in(args[:1] if name in _SHAPED_LIKE_ANOTHER else (*args, *kwargs.values())):
        if (place := device_of(tensor)) is CPU:
            host.append(tensor)
        elif device is CPU:
            device = place
        elif place != device:
            raise _mixed(name, device, place)
    _check_generator(kwargs, device)
    if device is CPU:
        return function(*args, **kwargs)
    written = args[0] if args and name.endswith("_") and not name.endswith("__") else kwargs.get("out")
    if any(tensor.ndim or tensor is written or name in _REFUSE_HOST_NUMBERS for tensor in host):
        raise _mixed(name, device, CPU)
    return run_on(device, function, args, kwargs, host)


def _check_generator(kwargs: Options, device: torch.device) -> None:
    if (generator := kwargs.get("generator")) is not None and generator.device.type != device.type:
        raise RuntimeError(f"Expected a '{device.type}' device type for generator but found '{generator.device.type}'")


def _create(name: str, function: Function, args: Arguments, kwargs: Options) -> Any:
    """A function that takes a `device`."""
    like = args[0] if args and isinstance(args[0], Tensor) else None
    if kwargs.get("device") is not None:
        device = _named_device(kwargs["device"])
    else:
        device = CPU if like is None else device_of(like)
    if device.type == "cuda":
        kwargs = kwargs | {"device": "cpu"}
    if device.type != "meta":
        _check_generator(kwargs, device)
    if name not in _FROM_DATA:
        return run_on(device, function, args, kwargs) if device.type == "cuda" else function(*args, **kwargs)
    data = args[_FROM_DATA[name]] if len(args) > _FROM_DATA[name] else kwargs.get("data", kwargs.get("obj"))
    if isinstance(data, Tensor):
        return _moved(data, device, False, lambda: function(*args, **kwargs))
    for source in {device_of(tensor) for tensor in tensors_in([data])} - {CPU}:
        streams.wait_for(source, f"{name} of tensors")
    result = function(*args, **kwargs)
    return _moved(result, device, False, lambda: result)


def _moved(tensor: Tensor, target: torch.device, non_blocking: bool, convert: Callable[[], Tensor]) -> Tensor:
    """The result of `convert`, which may be `tensor` itself, as it would be on `target`."""
    source = device_of(tensor)
    if source == target or target.type == "meta":
        return run_on(target, convert, (), {}) if target.type == "cuda" else convert()

    def copy() -> Tensor:
        result = convert()
        return result.clone() if memory.storage_of(result) is memory.storage_of(tensor) else result

    _note_copy(source, target, non_blocking)
    return copy() if target == CPU else run_on(target, copy, (), {})


def _note_copy(source: torch.device, target: torch.device, non_blocking: bool) -> None:
    if (source == CPU) != (target == CPU) and (not non_blocking or graphs.is_capturing()):
        streams.wait_for(target if source == CPU else source, f"a copy from {source} to {target}")


def _to(name: str, function: Function, args: Arguments, kwargs: Options) -> Tensor:
    tensor, *rest = args
    non_blocking = kwargs.get("non_blocking", next((value for value in rest if isinstance(value, bool)), False))
    kwargs = dict(kwargs)
    if rest and isinstance(rest[0], Tensor):
        target = device_of(rest[0])
    elif rest and isinstance(rest[0], str | int | torch.device):
        target = _named_device(rest[0])
        rest[0] = CPU if target.type == "cuda" else target
    elif kwargs.get("device") is not None:
        target = _named_device(kwargs["device"])
        kwargs["device"] = CPU if target.type == "cuda" else target
    else:
        target = device_of(tensor)
    return _moved(tensor, target, non_blocking, lambda: function(tensor, *rest, **kwargs))


def _cpu(name: str, function: Function, args: Arguments, kwargs: Options) -> Tensor:
    return _moved(args[0], CPU, False, lambda: function(*args, **kwargs))


def _cuda(name: str, function: Function, args: Arguments, kwargs: Options) -> Tensor:
    options = dict(zip(("device", "non_blocking"), args[1:], strict=False)) | kwargs
    options["device"] = streams.index_of(options.get("device"))
    return _to(name, Tensor.to, args[:1], options)


def _copy(name: str, function: Function, args: Arguments, kwargs: Options) -> Tensor:
    target, source = device_of(args[0]), device_of(args[1]) if isinstance(args[1], Tensor) else CPU
    _note_copy(source, target, kwargs.get("non_blocking", any(args[2:])))
    return function(*args, **kwargs) if target == CPU else run_on(target, function, args, kwargs)


def _index(name: str, function: Function, args: Arguments, kwargs: Options) -> Any:
    """Indices may come from the host, and are then copied. So may a value that is assigned to a slice."""
    tensor, index, *value = args
    device = device_of(tensor)
    parts = index if isinstance(index, tuple) or (isinstance(index, list) and "index_put" in name) else (index,)
    source = device_of(value[0]) if value and isinstance(value[0], Tensor) else device
    is_advanced = False
    for part in parts:
        if isinstance(part, Tensor) and part.ndim == 0 and part.dtype is not torch.bool:
            if device == CPU and device_of(part) != CPU:
                streams.wait_for(device_of(part), "a tensor as an index")
        elif isinstance(part, Tensor | list | tuple | range | np.ndarray):
            is_advanced = True
            place = device_of(part) if isinstance(part, Tensor) else CPU
            if place not in (CPU, device):
                raise RuntimeError(
                    f"indices should be either on cpu or on the same device as the indexed tensor ({device})"
                )
            _note_copy(place, device, False)
    if source != device:
        if is_advanced and value[0].ndim:
            raise _mixed(name, device, source)
        if value[0].ndim or source != CPU:
            _note_copy(source, device, False)
    if device == CPU:
        return function(*args, **kwargs)
    host = [other for other in tensors_in(args[1:]) if device_of(other) == CPU]
    return run_on(device, function, args, kwargs, host)


def _read(name: str, function: Function, args: Arguments, kwargs: Options) -> Any:
    if (device := device_of(args[0])) != CPU:
        streams.wait_for(device, name)
    return function(*args, **kwargs)


def _numpy(name: str, function: Function, args: Arguments, kwargs: Options) -> Any:
    if (device := device_of(args[0])) == CPU:
        return function(*args, **kwargs)
    if kwargs.get("force"):
        return _cpu(name, Tensor.cpu, args, {}).numpy(force=True)
    raise TypeError(
        f"can't convert {device} device type tensor to numpy. Use Tensor.cpu() to copy the tensor to host memory first."
    )


def _beside_first(name: str, function: Function, args: Arguments, kwargs: Options) -> Any:
    result = function(*args, **kwargs)
    if result is not None:
        memory.place(result, device_of(args[0]))
    return result


def _grad(name: str, function: Function, args: Arguments, kwargs: Options) -> Any:
    """Both `Tensor.grad` and `torch.autograd.grad`."""
    if function is not torch.autograd.grad:
        return _beside_first(name, function, args, kwargs)
    if len(set(map(device_of, tensors_in(args)))) == 1:
        return _compute(name, function, args, kwargs)
    gradients = function(*args, **kwargs)
    for tensor, gradient in zip(args[1], gradients, strict=True):
        if gradient is not None:
            memory.place(gradient, device_of(tensor))
    return gradients


def record_stream(tensor: Tensor, stream: streams.Stream) -> None:
    """Replaces the method, which would refuse a stand-in stream before any mode saw the call."""
    if (allocation := memory.allocation_of(tensor)) is None:
        raise NotImplementedError("Could not run 'aten::record_stream' with arguments from the 'CPU' backend")
    allocation.streams.add(stream)


_RULES: dict[str, Callable[[str, Function, Arguments, Options], Any]] = {
    "to": _to,
    "type_as": _to,
    "cpu": _cpu,
    "cuda": _cuda,
    "copy_": _copy,
    **dict.fromkeys(("__getitem__", "__setitem__", "index_put", "index_put_"), _index),
    **dict.fromkeys(("tolist", "__repr__", "__format__"), _read),
    **dict.fromkeys(("numpy", "__array__"), _numpy),
    "__deepcopy__": _beside_first,
    "grad": _grad,
    "data_ptr": lambda name, function, args, kwargs: memory.address_of(args[0]),
    "pin_memory": lambda name, function, args, kwargs: args[0].clone(),
}
