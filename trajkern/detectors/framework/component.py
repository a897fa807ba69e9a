"""The declaration that detectors and their statistics share. Fitting, sharing, moving and saving work from it."""

from collections.abc import Callable, Iterable
from dataclasses import Field, dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import numpy as np
import torch

from trajkern.core.activations import Activations
from trajkern.models.readings import Reading

if TYPE_CHECKING:
    from trajkern.detectors.framework.batch import Batch
    from trajkern.detectors.framework.fitting import Fitting

ComponentType = TypeVar("ComponentType", bound="Component")

CPU = torch.device("cpu")

KINDS: dict[str, type["Component"]] = {}
"""Every class that a saved file can name."""


def stored() -> Any:
    """Declare what `finish` sets and files keep: a tensor, an op, a number, a string, None, or a list of those."""
    return field(init=False, repr=False, metadata={"stored": True})


def uses(build: Callable[[Any], "Component"]) -> Any:
    """Declare another part, built from this one's settings. It is fitted first, and shared with any equal part."""
    return field(init=False, repr=False, metadata={"build": build})


@dataclass(eq=False, kw_only=True)
class Component:
    """Something fitted on ID data. A subclass is a dataclass of its settings, what it `uses`, and what is `stored`.

    Fitting calls `start`, `update` for each chunk of training data, then `finish`. Attributes with a leading
    underscore are scratch space for those three, and are dropped afterwards.
    """

    kind: ClassVar[str]
    """The name of this class in saved files, which must never change."""
    needs: ClassVar[tuple[str, ...]] = ()
    """What it reads itself: any of features, logits, states, labels, head, val and val_labels."""

    def __init_subclass__(cls, kind: str | None = None) -> None:
        dataclass(eq=False, kw_only=True)(cls)
        if kind is not None:
            cls.claim_kind(kind)

    if TYPE_CHECKING:

        def __init__(self, **settings: Any) -> None: ...

    @classmethod
    def claim_kind(cls, kind: str) -> None:
        if kind in KINDS:
            raise ValueError(f"the kind {kind!r} is taken by {KINDS[kind].__name__}")
        cls.kind = kind
        KINDS[kind] = cls

    def __post_init__(self) -> None:
        # A file or a command line gives a list, which `identity` could not hash.
        self.__dict__.update({name: tuple(value) for name, value in self.settings.items() if isinstance(value, list)})
        self.check_settings()
        self.__dict__.update({f.name: f.metadata["build"](self) for f in self._fields("build")}, device=CPU)

    def __setattr__(self, name: str, value: Any) -> None:
        declared = self.__dataclass_fields__.get(name)
        constructed = "device" in self.__dict__
        if constructed and not name.startswith("_") and (declared is None or declared.init):
            raise AttributeError(
                f"{name} cannot be changed on an existing detector: fit the one that with_settings({name}=...) returns"
            )
        super().__setattr__(name, value)

    def check_settings(self) -> None:
        """Raise if a setting is out of range."""

    def own_readings(self) -> tuple[Reading, ...]:
        """What it needs from the running model, besides the usual fields."""
        return ()

    def requirements(self) -> set[str]:
        """`needs` and the keys of its readings. Override it where they depend on a setting."""
        return {*self.needs, *(reading.key for reading in self.own_readings())}

    @property
    def learns(self) -> bool:
        """Whether it goes through the training data. If no part does, only the first chunk is read."""
        return type(self).update is not Component.update

    def adapt(self, first: Activations) -> None:
        """Look at the first training batch, before `requirements` is asked."""

    def start(self, fitting: "Fitting") -> None:
        """Prepare for the training data."""

    def update(self, batch: "Batch") -> None:
        """Take in one chunk of training data."""

    def simplify(self, fitting: "Fitting") -> None:
        """Before `finish`, drop a setting that this data makes moot, so that more parts turn out equal."""

    def finish(self, fitting: "Fitting") -> None:
        """Set the stored fields. The parts that this one uses are finished."""

    def announce(self, batch: "Batch") -> None:
        """Add to `batch.requests`, so that a shared part can serve several detectors in one go."""

    def evaluate(self, batch: "Batch") -> Any:
        """This part's result. Ask for it as `batch[part]`, which computes it once. It must not wait for a GPU."""
        raise NotImplementedError

    def absorb(self: ComponentType, other: ComponentType) -> None:
        """Take over from a part that is equal but for settings declared with `compare=False`."""

    @property
    def settings(self) -> dict[str, Any]:
        return {f.name: getattr(self, f.name) for f in fields(self) if f.init}

    @property
    def used(self) -> dict[str, "Component"]:
        return {f.name: getattr(self, f.name) for f in self._fields("build")}

    @property
    def state(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.stored_names()}

    def stored_names(self) -> list[str]:
        return [f.name for f in self._fields("stored")]

    def with_settings(self: ComponentType, **changes: Any) -> ComponentType:
        """An unfitted copy with some settings changed."""
        known = self.setting_names()
        if unknown := sorted(set(changes) - known):
            raise TypeError(
                f"there is no setting {unknown[0]!r}: this detector has {', '.join(sorted(known)) or 'none'}"
            )
        return self.replaced({name: _plain(value) for name, value in changes.items()})

    def setting_names(self) -> set[str]:
        return set(self.settings)

    def replaced(self: ComponentType, changes: dict[str, Any]) -> ComponentType:
        return replace(self, **changes)

    def identity(self) -> tuple[Any, ...]:
        """Parts with the same identity come out the same from the same data."""
        values = (getattr(self, f.name) for f in fields(self) if f.init and f.compare)
        return (type(self), *(value.identity() if isinstance(value, Component) else value for value in values))

    def move(self, device: torch.device) -> None:
        """Move this part's own stored fields."""
        if device != self.__dict__["device"]:
            self.__dict__.update({name: _moved(value, device) for name, value in self.state.items()}, device=device)

    def _fields(self, marker: str) -> list[Field[Any]]:
        return [f for f in fields(self) if marker in f.metadata]


def _plain(value: Any) -> Any:
    """NumPy's and torch's values, as from a grid, would not go into a file's JSON."""
    if isinstance(value, tuple | list):
        return tuple(map(_plain, value))
    return value.tolist() if isinstance(value, np.generic | np.ndarray | torch.Tensor) else value


def _moved(value: Any, device: torch.device) -> Any:
    if isinstance(value, list):
        return [_moved(item, device) for item in value]
    return value.to(device) if hasattr(value, "to") else value


def walk(roots: Iterable[Component]) -> list[Component]:
    """Every part under `roots`, once, each after those that it uses."""
    seen: dict[Component, None] = {}

    def visit(parts: Iterable[Component]) -> None:
        for part in parts:
            if part not in seen:
                visit(part.used.values())
                seen[part] = None

    visit(roots)
    return list(seen)


def height(part: Component) -> int:
    return 1 + max(map(height, part.used.values()), default=0)


def share(roots: Iterable[ComponentType]) -> list[ComponentType]:
    """Rewire the graph so that equal parts are one object, and return what stands for each root."""
    known: dict[tuple[Any, ...], Any] = {}

    def visit(part: Component) -> Any:
        survivor = known.setdefault(part.identity(), part)
        if survivor is part:
            part.__dict__.update({name: visit(child) for name, child in part.used.items()})
        else:
            survivor.absorb(part)
        return survivor

    return [visit(root) for root in roots]
