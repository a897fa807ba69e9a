"""Turns torch code into a program, by running it on placeholders that record what is done to them."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from trajkern.ops.formula.program import DTYPES, Node, Output, Program, assemble

_KEEP_INTEGERS = ("add", "subtract", "multiply", "minimum", "maximum", "abs")


def _binary(operation: str, *, swap: bool = False) -> Callable[..., "Placeholder"]:
    return lambda self, other: _elementwise(operation, *((other, self) if swap else (self, other)))


def _unary(operation: str) -> Callable[..., "Placeholder"]:
    return lambda self: _elementwise(operation, self)


def _in_place(method: Callable[..., "Placeholder"]) -> Callable[..., "Placeholder"]:
    def in_place(self: "Placeholder", *arguments: Any) -> "Placeholder":
        if self.is_shared or not self.dtype.is_floating_point:
            raise TypeError("a fused formula can only work in place on floats that share their memory with no view")
        self.node = method(self, *arguments).node
        return self

    return in_place


class Placeholder:
    """A placeholder stands for an (N,) or (N, width) tensor, and has those of its methods that keep the rows apart.

    Other operands are numbers, or tensors of at most one dimension. `torch.stack`, `torch.searchsorted`,
    `torch.linalg.vector_norm` and `table.index_select(0, placeholder)` work too.
    """

    def __init__(self, node: Node, ndim: int, dtype: torch.dtype) -> None:
        self.node, self.ndim, self.dtype, self.is_shared = node, ndim, dtype, False

    __add__, __radd__ = _binary("add"), _binary("add", swap=True)
    __sub__, __rsub__ = _binary("subtract"), _binary("subtract", swap=True)
    __mul__, __rmul__ = _binary("multiply"), _binary("multiply", swap=True)
    __truediv__, __rtruediv__ = _binary("divide"), _binary("divide", swap=True)
    __iadd__, __isub__, __imul__, __itruediv__ = map(_in_place, (__add__, __sub__, __mul__, __truediv__))
    __le__, clamp_min, clamp_max = _binary("at_most"), _binary("maximum"), _binary("minimum")
    abs, sqrt, log, log1p, exp = map(_unary, ("abs", "sqrt", "log", "log1p", "exp"))

    def __getattr__(self, name: str) -> Any:
        """Gives each method its form that works in place, such as `abs_`."""
        if not name.endswith("_") or (method := vars(Placeholder).get(name[:-1])) is None:
            raise AttributeError(f"a fused formula cannot use Tensor.{name}")
        return partial(_in_place(method), self)

    def __eq__(self, other: object) -> bool:
        raise TypeError("a fused formula cannot use == or !=")

    def __bool__(self) -> bool:
        raise TypeError("a fused formula cannot branch on a tensor's values")

    def __neg__(self) -> "Placeholder":
        return self * -1

    def __getitem__(self, key: tuple[slice, int | None]) -> "Placeholder":
        rows, column = key
        if rows == slice(None) and column is None and self.ndim == 1:
            return self._view(self.node, 2)
        if rows != slice(None) or type(column) is not int or self.ndim != 2:
            raise IndexError("a fused formula can only take a column, x[:, i], or make one, x[:, None]")
        return self._view(Node("slice", 1, (self.node,), range(self.node.width)[column]), 1)

    def square(self) -> "Placeholder":
        return self * self

    def nan_to_num(self, nan: float, posinf: float, neginf: float) -> "Placeholder":
        if not nan == posinf == neginf:
            raise ValueError("a fused formula replaces every value that is not finite by the same one")
        return _elementwise("finite_or", self, nan)

    def new_tensor(self, value: float) -> float:
        return value

    def sum(self, dim: int, keepdim: bool = False, dtype: torch.dtype | None = None) -> "Placeholder":
        if dtype not in (None, torch.float32, torch.float64):
            raise TypeError(f"a fused formula cannot sum in {dtype}")
        own = torch.int64 if self.dtype is torch.bool else self.dtype
        return Placeholder(Node("sum", 1, (self._along(dim),)), 1 + keepdim, dtype or own)

    def amax(self, dim: int, keepdim: bool = False) -> "Placeholder":
        return Placeholder(Node("largest", 1, (self._along(dim),)), 1 + keepdim, self.dtype)

    def mean(self, dim: int) -> "Placeholder":
        return self.sum(dim) / self.node.width

    def logsumexp(self, dim: int) -> "Placeholder":
        shift = self.amax(dim).nan_to_num(0, 0, 0)
        return (self - shift[:, None]).exp().sum(dim).log() + shift

    def topk(self, k: int, *, sorted: bool) -> SimpleNamespace:
        if sorted or self.dtype is not torch.float32 or not 1 <= k <= self.node.width:
            raise ValueError("a fused formula takes the largest of float32 values, unsorted and at most all of them")
        node = self._along(1) if k == self.node.width else Node("top", k, (_elementwise("round", self)._along(1),))
        return SimpleNamespace(values=Placeholder(node, 2, self.dtype))

    def to(self, dtype: torch.dtype) -> "Placeholder":
        if dtype not in (torch.float32, torch.float64):
            raise TypeError(f"a fused formula cannot convert to {dtype}")
        node = self.node if dtype is torch.float64 else _elementwise("round", self).node
        return self._view(node, self.ndim) if dtype is self.dtype else Placeholder(node, self.ndim, dtype)

    def double(self) -> "Placeholder":
        return self.to(torch.float64)

    def float(self) -> "Placeholder":
        return self.to(torch.float32)

    def _view(self, node: Node, ndim: int) -> "Placeholder":
        """Returns what in torch shares this one's memory, so that a change to either would have to reach both."""
        view = Placeholder(node, ndim, self.dtype)
        self.is_shared = view.is_shared = True
        return view

    def _along(self, dim: int) -> Node:
        if self.ndim != 2 or dim not in (1, -1):
            raise ValueError("a fused formula can only reduce the columns of an (N, width) tensor")
        return self.node

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (known := _FUNCTIONS.get(function.__name__)) is None:
            raise TypeError(f"a fused formula cannot use {function.__name__}")
        return known(*args, **kwargs or {})


def _operand(x: Placeholder | Tensor | float) -> tuple[Node | Tensor, int]:
    if isinstance(x, Placeholder):
        return x.node, x.node.width
    constant = x.detach() if isinstance(x, Tensor) else torch.tensor(x, dtype=torch.float64, device="cpu")
    if constant.ndim > 1:
        raise ValueError(f"a fused formula cannot broadcast a constant of shape {tuple(constant.shape)}")
    return constant.flatten(), constant.numel()


def _elementwise(operation: str, *values: Any) -> Placeholder:
    operands, widths = zip(*map(_operand, values), strict=True)
    ranks, width = {x.ndim for x in values if isinstance(x, Placeholder)}, max(widths)
    if len(ranks) > 1 or {*widths} - {1, width} or (ranks == {1} and width > 1):
        raise ValueError(f"a fused formula cannot {operation} rows of {' and '.join(map(str, widths))} values")
    dtype = reduce(torch.promote_types, (x.dtype for x in values if getattr(x, "ndim", 0)))
    if not dtype.is_floating_point:
        numbers = [x for x in values if not getattr(x, "ndim", 0)]
        if operation not in _KEEP_INTEGERS or any(torch.as_tensor(x).is_floating_point() for x in numbers):
            dtype = torch.float32
        elif dtype is torch.bool and not numbers and operation != "multiply":
            raise TypeError("a fused formula can only multiply booleans by booleans: convert them with float()")
        elif numbers:
            dtype = torch.int64
    return Placeholder(Node(operation, width, operands), ranks.pop(), torch.bool if operation == "at_most" else dtype)


def _stack(columns: Sequence[Placeholder], dim: int) -> Placeholder:
    nodes = (Placeholder(column.node, column.ndim + 1, column.dtype)._along(dim) for column in columns)
    joined = reduce(lambda left, right: Node("join", left.width + 1, (left, right)), nodes)
    return Placeholder(joined, 2, reduce(torch.promote_types, (column.dtype for column in columns)))


def _index_select(table: Tensor, dim: int, index: Placeholder) -> Placeholder:
    if dim != 0 or table.ndim > 2 or table.dtype not in DTYPES or index.ndim != 1:
        raise ValueError("a fused formula can only select rows, from a table of at most two dimensions")
    return Placeholder(Node("gather", table[0].numel(), (index.node,), table=table.detach()), table.ndim, table.dtype)


def _searchsorted(ascending: Placeholder | Tensor, values: Placeholder, *, right: bool) -> Placeholder:
    if not right or values.node.width != 1:
        raise ValueError("a fused formula can only search for one value in each row, with right=True")
    return Placeholder(Node("count_at_most", 1, (_operand(ascending)[0], values.node)), values.ndim, torch.int64)


def _vector_norm(x: Placeholder, *, dim: int, keepdim: bool = False, dtype: torch.dtype | None = None) -> Placeholder:
    return x.square().sum(dim, keepdim, dtype).sqrt()


_FUNCTIONS: dict[str, Callable[..., Placeholder]] = {
    "stack": _stack,
    "index_select": _index_select,
    "searchsorted": _searchsorted,
    "linalg_vector_norm": _vector_norm,
    # A tensor on the left of an operator asks for these.
    "add": _binary("add"),
    "sub": _binary("subtract"),
    "mul": _binary("multiply"),
    "div": _binary("divide"),
}


def trace(function: Callable[..., Any], arguments: Sequence[Any], device: torch.device) -> Program:
    """Returns the program of a function that gives a tuple of tensors. Arguments that are not tensors are constants."""
    given, count = list(arguments), 0
    for place, x in enumerate(given):
        if isinstance(x, Tensor):
            if x.ndim not in (1, 2) or x.dtype not in DTYPES or x.shape[1:] == (0,):
                raise ValueError(f"a fused formula cannot take a {x.dtype} tensor of shape {tuple(x.shape)}")
            given[place] = Placeholder(Node("load", x.shape[1:].numel(), index=count), x.ndim, x.dtype)
            count += 1
    results = function(*given)
    outputs = [Output((x.node.width,) * (x.ndim - 1), x.dtype) for x in results]
    return assemble([x.node for x in results], outputs, count, device)
