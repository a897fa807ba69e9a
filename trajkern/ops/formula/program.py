"""Defines the program that a formula's kernels run, and lays out its memory."""

from collections import defaultdict
from dataclasses import dataclass, replace
from enum import IntEnum
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from trajkern.ops.precision import wide

DTYPES = (torch.float32, torch.float64, torch.int64, torch.bool)
"""These are the dtypes that the kernels read and write, in the order of `Type` in csrc/common/formula.h."""

Operation = IntEnum(
    "Operation",
    "add subtract multiply divide minimum maximum at_most finite_or abs sqrt log log1p exp round "
    "sum largest top count_at_most slice join load gather store",
    start=0,
)
"""These are in the order of `Operation` in csrc/common/formula.h."""


@dataclass(frozen=True, eq=False)
class Node:
    """A node is one operation, which gives `width` numbers for each row. Its operands may be constant vectors."""

    operation: str
    width: int
    operands: "tuple[Node | Tensor, ...]" = ()
    index: int = 0
    """This numbers the input of a load or the output of a store, or is where a slice starts."""
    table: Tensor | None = None


class Output(NamedTuple):
    row_shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class Program:
    """A program numbers its arrays in this order: the inputs, the outputs and the tables."""

    code: Tensor
    """Each row of these int32 is an `Instruction` of csrc/common/formula.h."""
    constants: Tensor
    scratch_size: int
    tables: tuple[Tensor, ...]
    outputs: tuple[Output, ...]

    def to(self, device: torch.device) -> "Program":
        tables = tuple(table.to(device) for table in self.tables)
        return replace(self, code=self.code.to(device), constants=self.constants.to(device), tables=tables)


def assemble(results: list[Node], outputs: list[Output], input_count: int, device: torch.device) -> Program:
    """Returns the program that stores each of `results`, with only the nodes that those need."""
    nodes: dict[Node, None] = {}
    for number, result in enumerate(results):
        _add_in_order(Node("store", 1, (result,), input_count + number), nodes)
    offsets, scratch_size = _lay_out(list(nodes))
    constants, code = [torch.zeros(1, dtype=torch.float32, device=device)], []
    tables: list[Tensor] = []

    def operand(x: Node | Tensor) -> tuple[int, int]:
        if isinstance(x, Node):
            return offsets[x], x.width
        constants.append(x.to(device))
        return ~sum(map(len, constants[:-1])), len(x)

    for node in nodes:
        index, unused = node.index, (~0, 1)
        if node.table is not None:
            index = input_count + len(outputs) + len(tables)
            tables.append(node.table.to(device).contiguous())
        a, b, *_ = (*map(operand, node.operands), unused, unused)
        code.append((Operation[node.operation], index, offsets[node], node.width, *a, *b))
    instructions = torch.tensor(code, dtype=torch.int32, device=device)
    return Program(instructions, torch.cat([wide(x) for x in constants]), scratch_size, tuple(tables), tuple(outputs))


def _add_in_order(node: Node, nodes: dict[Node, None]) -> None:
    for operand in node.operands:
        if isinstance(operand, Node) and operand not in nodes:
            _add_in_order(operand, nodes)
    nodes[node] = None


def _lay_out(nodes: list[Node]) -> tuple[dict[Node, int], int]:
    """Returns where each result goes, and the size of all. A place is used again once its last reader has run."""
    last_readers = {x: node for node in nodes for x in node.operands if isinstance(x, Node)}
    widths: list[int] = []
    places: dict[Node, int] = {}
    free: defaultdict[int, list[int]] = defaultdict(list)
    for node in nodes:
        if not free[node.width]:
            free[node.width].append(len(widths))
            widths.append(node.width)
        places[node] = free[node.width].pop()
        for done in dict.fromkeys(x for x in node.operands if isinstance(x, Node) and last_readers[x] is node):
            free[done.width].append(places[done])
    order = sorted(range(len(widths)), key=widths.__getitem__)  # a GPU keeps the first ones in shared memory
    starts = dict(zip(order, accumulate((widths[place] for place in order), initial=0), strict=False))
    return {node: starts[place] for node, place in places.items()}, sum(widths)
