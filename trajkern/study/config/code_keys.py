"""Hashes the code that some objects would run: their classes and functions, and all that those refer to.

It reads the code that is loaded, not its files. So it also serves for a notebook, and is not misled by a file that was
edited after its import.
"""

import dis
import hashlib
import inspect
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from importlib import import_module
from importlib.util import resolve_name
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from trajkern.study.config.digests import digest, file_hash
from trajkern.study.config.installed_code import installed_key, is_installed, trajkern_key

_BOOKKEEPING = {
    *("__doc__", "__dict__", "__weakref__", "__module__", "__annotations__", "__firstlineno__", "__slotnames__"),
    *("__annotate_func__", "__annotations_cache__", "_abc_impl", "kind"),
}
"""These attributes of a class do not change what it computes, and Python sets some of them only on first use."""


def code_key(*roots: Any, inside: tuple[str, ...] = ()) -> str:
    """Returns a hash of `roots`, of the code that they reach, and of the constants and other values that it reads.

    The user's code is followed, and so are trajkern's modules whose names start with one of `inside`. Any other module
    counts as a whole: see `installed_code`.
    """
    walk = _Walk(roots, inside, with_values=True)
    libraries = {package: installed_key(package, True) for package in walk.packages}
    # A user's code may ask trajkern for anything by name.
    return digest(walk.hashed.hexdigest(), libraries, walk.has_users_code and trajkern_key())


def model_code_key(*roots: Any) -> str:
    """Returns a hash of the code that `roots` reach and of the user's files that hold it, but of no value in memory.

    Activations are costly to lose, so a counter or a new release of torch must not change their key. What such things
    do to a model shows in its outputs, which are in the key too.
    """
    walk = _Walk(roots, ("trajkern.data", "trajkern.study.config.models"), with_values=False)
    libraries = {key for package in walk.packages if (key := installed_key(package, False))}
    return digest(sorted(walk.functions | libraries | {file_hash(path).hex() for path in walk.files}))


class _Walk:
    """Visits each object that the roots lead to once, in an order that depends only on their content."""

    def __init__(self, roots: tuple[Any, ...], inside: tuple[str, ...], with_values: bool) -> None:
        self.hashed = hashlib.sha256()
        self.functions: set[str] = set()
        self.packages: set[str] = set()
        self.files: set[Path] = set()
        self.has_users_code = False
        self._inside, self._with_values, self._is_installed = inside, with_values, cache(is_installed)
        seen: dict[int, tuple[int, Any]] = {}  # it holds each object, so that no other gets its id
        stack: list[Any] = [roots]
        while stack:
            value = stack.pop()
            if type(value) in (type(None), bool, int, float, complex, str, bytes, type(...)):
                self._note(value)
            elif id(value) in seen:
                self._note(("again", seen[id(value)][0]))
            else:
                if type(value) not in (tuple, frozenset):  # whether equal ones are one object is the compiler's choice
                    seen[id(value)] = len(seen), value
                parts = list(self._parts(value))
                self._note(len(parts))
                stack += reversed(parts)

    def _note(self, value: Any) -> None:
        self.hashed.update(ascii(value).encode() + b"\n")

    def _follows(self, module: str) -> bool:
        if module.startswith(self._inside):
            return True
        if installed := self._is_installed(package := module.partition(".")[0]):
            self.packages.add(package)
        self.has_users_code |= not installed
        return not installed

    def _parts(self, value: Any) -> Iterator[Any]:
        """Yields what `value` is made of."""
        if isinstance(value, FunctionType):
            yield from self._function_parts(value)
        elif isinstance(value, type):
            yield value.__qualname__
            if self._follows(str(value.__module__)):
                yield from (value.__bases__, {k: v for k, v in vars(value).items() if k not in _BOOKKEEPING})
            else:
                yield str(value.__module__)
        elif isinstance(value, ModuleType):
            yield value.__name__
            if self._follows(value.__name__):
                self._add_file(vars(value))
                yield _public(vars(value))
        elif isinstance(value, torch.Tensor | np.ndarray):
            yield _array_key(value) if self._with_values else None
        elif type(value) in (tuple, list):
            yield from (type(value).__name__, *value)
        elif isinstance(value, set | frozenset):
            yield from sorted(value, key=repr)
        elif isinstance(value, dict | type(type.__dict__)):
            yield from (type(value), *(part for item in value.items() for part in item))
        else:
            yield from (type(value), *_state(value))

    def _function_parts(self, function: FunctionType) -> Iterator[Any]:
        names, cells = function.__globals__, []
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # a variable that is not yet set
                cells.append(cell.cell_contents)
        if not self._follows(module := str(names.get("__name__"))):
            # It may be a decorator's wrapper around the user's function.
            wrapped = [each for each in cells if isinstance(each, FunctionType)]
            yield from (module, function.__qualname__, vars(function).get("__wrapped__"), *wrapped)
            return
        codes = list(_nested(function.__code__))
        key = digest([_code_text(code, function.__doc__) for code in codes])
        self.functions.add(key)
        if not module.startswith("trajkern."):
            self._add_file(names)
        used = dict.fromkeys(name for code in codes for name in code.co_names)
        read = _public(names) if "globals" in used else {name: names[name] for name in used if name in names}
        yield from (key, function.__defaults__, function.__kwdefaults__, vars(function), cells, read)
        for name in dict.fromkeys(name for code in codes for name in _imports(code, names.get("__package__"))):
            if self._follows(name):
                with suppress(ImportError):  # it is an attribute, or the code will say so when it runs
                    yield import_module(name)

    def _add_file(self, names: Mapping[str, Any]) -> None:
        if (file := names.get("__file__")) and Path(file).is_file():
            self.files.add(Path(file))


def _public(names: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in names.items() if not name.startswith("__")}


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _code_text(code: CodeType, docstring: str | None) -> str:
    """Returns what a code object does, without its place in a file or its docstring."""
    constants = [
        sorted(map(repr, each)) if isinstance(each, frozenset) else None if isinstance(each, CodeType) else each
        for each in code.co_consts
    ]
    if docstring and constants[:1] == [docstring]:
        constants[0] = None
    arguments = code.co_argcount, code.co_kwonlyargcount, code.co_flags, code.co_varnames, code.co_freevars
    return ascii((code.co_code, getattr(code, "co_exceptiontable", b""), constants, code.co_names, arguments))


def _imports(code: CodeType, package: str | None) -> Iterator[str]:
    """Yields the modules that the import statements inside a function may name."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname == "IMPORT_NAME":
            with suppress(ImportError):
                module = resolve_name("." * level.argval + step.argval, package)
                yield from (module, *(f"{module}.{member}" for member in members.argval or ()))


def _array_key(array: torch.Tensor | np.ndarray) -> str:
    if isinstance(array, np.ndarray):
        return ascii(array.tolist()) if array.dtype.hasobject else digest(array)
    if array.is_meta or torch.nn.parameter.is_lazy(array):
        return repr(array)
    flat = (array.dequantize() if array.is_quantized else array).detach().to_dense().cpu().flatten().contiguous()
    return digest(str(array.dtype), tuple(array.shape), flat.view(torch.uint8).numpy())


def _state(value: Any) -> list[Any]:
    """Returns what any other object holds: the functions that it wraps, or else what pickle would save of it."""
    if inspect.ismethod(value):
        return [value.__func__, value.__self__]
    if isinstance(value, property):
        return [value.fget, value.fset]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    attributes = getattr(value, "__dict__", {})
    if "__wrapped__" in attributes:
        return [attributes["__wrapped__"]]
    try:
        reduced = value.__reduce_ex__(4)
    except Exception:  # a lock or an open file, say; any class may raise what it likes
        return [] if type(value).__module__ in sys.stdlib_module_names else [attributes]
    return [reduced] if isinstance(reduced, str) else [*reduced[:3], *(list(items or ()) for items in reduced[3:5])]
