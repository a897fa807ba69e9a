"""Holds the arguments of one call of a model."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Inputs:
    """Holds the arguments for `model(*args, **kwargs)`. Tensors may lie inside dicts, lists and tuples.

    `names` are the parameters that `args` fill, as far as the model's `forward` names them.
    """

    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    names: tuple[str, ...] = ()

    @property
    def tensors(self) -> dict[str, Tensor]:
        """This gives each tensor under its parameter's name, whether it was passed by position or by keyword."""
        if len(self.args) == 1 and not self.kwargs and isinstance(self.args[0], Tensor):
            return {self.names[0] if self.names else "0": self.args[0]}
        names = (*self.names, *map(str, range(len(self.names), len(self.args))))
        return dict(_named_tensors({**dict(zip(names, self.args, strict=False)), **self.kwargs}))

    @property
    def main(self) -> Tensor:
        """This is the first tensor, such as the images or the token ids. Its first axis is the batch."""
        return self.args[0] if self.args and isinstance(self.args[0], Tensor) else next(iter(self.tensors.values()))

    def map(self, convert: Callable[[Tensor], Tensor]) -> Inputs:
        """Returns the same call with each tensor converted."""
        return Inputs(_mapped(convert, self.args), _mapped(convert, self.kwargs) if self.kwargs else {}, self.names)

    def map_rows(self, convert: Callable[[Tensor], Tensor]) -> Inputs:
        """Converts only the tensors that have a row for each input."""
        rows = self.main.shape[:1]
        return self.map(lambda tensor: convert(tensor) if tensor.shape[:1] == rows else tensor)

    def with_main(self, tensor: Tensor) -> Inputs:
        main = self.main
        return self.map(lambda each: tensor if each is main else each)

    def repeat_first(self, rows: int) -> Inputs:
        """Returns a new batch with `rows` copies of the first input. An empty batch gives zeros, or integer ones."""

        def repeat(tensor: Tensor) -> Tensor:
            if not len(tensor):
                return tensor.new_full((rows, *tensor.shape[1:]), not tensor.is_floating_point())
            return torch.cat(rows * [tensor[:1].detach()])

        return self.map_rows(repeat)


def _named_tensors(values: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    for key, value in values.items():
        if isinstance(value, Tensor):
            yield f"{prefix}{key}", value
        elif isinstance(value, Mapping | tuple | list):
            yield from _named_tensors(
                value if isinstance(value, Mapping) else dict(enumerate(value)), f"{prefix}{key}."
            )


def _mapped(convert: Callable[[Tensor], Tensor], value: Any) -> Any:
    if isinstance(value, Tensor):
        return convert(value)
    if type(value) in (tuple, list):
        return type(value)([_mapped(convert, item) for item in value])
    if isinstance(value, Mapping):
        return {key: _mapped(convert, item) for key, item in value.items()}
    return value
