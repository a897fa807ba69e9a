"""Derives a component's settings, state and identity from its declaration, and holds the hooks that few need."""

from copy import copy
from dataclasses import Field, dataclass, fields, replace
from inspect import get_annotations
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import numpy as np
import torch

from trajkern.core.activations import Activations
from trajkern.core.errors import hint
from trajkern.detectors.framework.batch import Batch, Layout, tensor_names, tensors_of
from trajkern.detectors.framework.fitting import CPU, Fitting
from trajkern.models.readings import Reading
from trajkern.ops.formula.op import forget_traces

_Self = TypeVar("_Self", bound="ComponentBase")

KINDS: dict[str, type[Any]] = {}
"""This maps each kind that a saved file can name to its class."""


@dataclass(eq=False, kw_only=True)
class ComponentBase:
    """This base makes each subclass a dataclass whose settings cannot change. Subclass `Component`, not this."""

    kind: ClassVar[str]
    """Saved files name the class by its kind, which must never change."""
    needs: ClassVar[tuple[str, ...]]
    optional: ClassVar[tuple[str, ...]]

    def __init_subclass__(cls, kind: str | None = None) -> None:
        if isinstance(needs := vars(cls).get("needs"), str):
            raise TypeError(f"{cls.__name__}.needs must be a tuple, with a comma: needs = ({needs!r},)")
        dataclass(eq=False, kw_only=True)(cls)
        if kind is not None:
            cls.claim_kind(kind)

    if TYPE_CHECKING:

        def __init__(self, **settings: Any) -> None: ...

    def __post_init__(self) -> None:
        # A file or a command line gives a list, which `identity` could not hash.
        self.__dict__.update({name: tuple(value) for name, value in self.settings.items() if isinstance(value, list)})
        self.check_settings()
        self.__dict__.update({f.name: f.metadata["build"](self) for f in self._fields("build")}, device=CPU)

    def __setattr__(self, name: str, value: Any) -> None:
        declared = self.__dataclass_fields__.get(name)
        constructed = "device" in self.__dict__
        if constructed and not name.startswith("_") and (declared is None or declared.init):
            if name not in self.setting_names() and not type(self).__module__.startswith("trajkern."):
                raise AttributeError(
                    f"{type(self).__name__} declares no {name}: to keep it after the fit, add `{name}: Tensor = "
                    f"stored()` to the class, and for the fit alone, call it _{name}"
                )
            raise AttributeError(
                f"{name} cannot be changed on an existing detector: fit the one that with_settings({name}=...) returns"
            )
        super().__setattr__(name, value)

    # Optional hooks, in the order in which they are called.

    def check_settings(self) -> None:
        """Checks the settings when the component is constructed.

        Raises:
            ValueError: A setting is out of range.
        """

    def own_readings(self) -> tuple[Reading, ...]:
        """Returns what this component needs from the running model, besides features, logits and states."""
        return ()

    def adapt(self, first: Activations) -> None:
        """Lets the component choose its inputs by what the data has, before the fit asks for `requirements`.

        Args:
            first: The first batch of training data.
        """

    def requirements(self) -> set[str]:
        """Returns `needs` and the keys of the component's readings. Override it where they depend on a setting."""
        return {*self.needs, *(reading.key for reading in self.own_readings() if not reading.awaits_fit)}

    def absorb(self: _Self, other: _Self) -> None:
        """Adopts the settings of a component that this one replaces, so that it can serve the users of both.

        Args:
            other: A component that differs from this one only in settings declared with `compare=False`.
        """

    def simplify(self, fitting: Fitting) -> None:
        """Resets a setting that has no effect on this data, so that more components are equal and finish once.

        Args:
            fitting: The fit, after the last `update`.
        """

    def prepare(self, layout: Layout) -> None:
        """Packs what the first call on a GPU would otherwise pack, and so make the host wait for.

        Args:
            layout: The widths of the activations that the detector reads.
        """

    def announce(self, batch: Batch) -> None:
        """Says what this component will ask of a shared one, which can then serve all its users in one computation.

        Args:
            batch: The batch that is about to be evaluated. Add to its `requests`.
        """

    def held_out_fields(self, batch: Batch) -> dict[str, list[torch.Tensor]]:
        """Selects what is kept of held-out rows, so that they can be scored again after an update.

        Args:
            batch: The rows, which may already be what this method kept of them.

        Returns:
            The tensors of each field that the component reads. In place of the states it may return something smaller,
            under a key that starts with "kept-", which `evaluate` then finds in `batch.acts.readings`.
        """
        return {name: tensors_of(batch.acts, name) for name in tensor_names({*self.requirements(), *self.optional})}

    def resume_from(self: _Self, fitted: _Self) -> None:
        """Takes over, before an update, what the earlier fit holds in a stored field and not in a statistic.

        Args:
            fitted: The component that this one will replace, which must not be changed.
        """

    def nearest_learned(self, batch: Batch) -> torch.Tensor | None:
        """Looks up the training features nearest to each row, so that an update does not hold out their duplicates.

        Args:
            batch: New rows.

        Returns:
            The (N, D) features, or None if the component does not keep them.
        """
        return None

    # What follows from the declaration.

    @classmethod
    def claim_kind(cls, kind: str) -> None:
        """Gives this class its name in saved files.

        Args:
            kind: The name.

        Raises:
            ValueError: Another class has that name.
        """
        if kind in KINDS:
            raise ValueError(f"the kind {kind!r} is taken by {KINDS[kind].__name__}")
        cls.kind = kind
        KINDS[kind] = cls

    @property
    def learns(self) -> bool:
        """Returns whether the class overrides `update`. If no component does, a fit reads only the first chunk."""
        return sum("update" in vars(base) for base in type(self).__mro__) > 1

    @property
    def accumulates(self) -> bool:
        """Returns whether each class that overrides `update` declares an `accumulated` field of its own."""
        overriding = [base for base in type(self).__mro__ if "update" in vars(base)][:-1]
        return all(get_annotations(base).keys() & self.statistic_builders().keys() for base in overriding)

    def statistic_builders(self) -> dict[str, Any]:
        """Returns the function of each field that is declared with `accumulated`, by the field's name."""
        return {f.name: f.metadata["accumulate"] for f in self._fields("accumulate")}

    def drop_working_values(self) -> None:
        """Deletes what only a fit needs: the statistics, and the attributes with a leading underscore."""
        for name in [name for name in vars(self) if name.startswith("_") or name in self.statistic_builders()]:
            delattr(self, name)

    @property
    def settings(self) -> dict[str, Any]:
        """Returns the constructor's arguments, by name."""
        return {f.name: getattr(self, f.name) for f in fields(self) if f.init}

    @property
    def used(self) -> dict[str, Any]:
        """Returns the components that are declared with `uses`, by field name."""
        return {f.name: getattr(self, f.name) for f in self._fields("build")}

    @property
    def state(self) -> dict[str, Any]:
        """Returns the values of a fitted component's `stored` fields, by name."""
        return {name: getattr(self, name) for name in self.stored_names()}

    def stored_names(self) -> list[str]:
        """Returns the names of the fields that are declared with `stored`."""
        return [f.name for f in self._fields("stored")]

    def setting_names(self) -> set[str]:
        """Returns the names that `with_settings` accepts."""
        return set(self.settings)

    def with_settings(self: _Self, **changes: Any) -> _Self:
        """Makes an unfitted copy with some settings changed.

        Args:
            **changes: The new values. NumPy's and torch's become plain Python values.

        Returns:
            The copy.

        Raises:
            TypeError: There is no setting of a given name.
            ValueError: A value is out of range.
        """
        known = self.setting_names()
        if unknown := sorted(set(changes) - known):
            has, close = ", ".join(sorted(known)) or "none", hint(unknown[0], known, "")
            raise TypeError(f"there is no setting {unknown[0]!r}: this detector has {has}" + (close and f"; {close}"))
        return self.replaced({name: _plain(value) for name, value in changes.items()})

    def replaced(self: _Self, changes: dict[str, Any]) -> _Self:
        """Builds the copy for `with_settings`. A detector that passes settings on to others overrides it.

        Args:
            changes: The new values, whose names are already checked.

        Returns:
            An unfitted copy.
        """
        return replace(self, **changes)

    def identity(self) -> tuple[Any, ...]:
        """Returns the class and its settings. Components of equal identity give the same fit on the same data."""
        values = (getattr(self, f.name) for f in fields(self) if f.init and f.compare)
        return (type(self), *(value.identity() if isinstance(value, ComponentBase) else value for value in values))

    def move(self, device: torch.device) -> None:
        """Moves this component's stored fields, but not those of the components that it uses.

        Args:
            device: Where to move them.
        """
        if device != self.__dict__["device"]:
            self.__dict__.update({name: _moved(value, device) for name, value in self.state.items()}, device=device)
            forget_traces(self)

    def _fields(self, marker: str) -> list[Field[Any]]:
        return [f for f in fields(self) if marker in f.metadata]


def _plain(value: Any) -> Any:
    """Converts NumPy's and torch's values, as a grid may hold, to ones that a file's JSON can store."""
    if isinstance(value, tuple | list):
        return tuple(map(_plain, value))
    return value.tolist() if isinstance(value, np.generic | np.ndarray | torch.Tensor) else value


def _moved(value: Any, device: torch.device) -> Any:
    if isinstance(value, list):
        return [_moved(item, device) for item in value]
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(_moved(item, device) for item in value)
    if isinstance(value, dict):
        moved = copy(value)  # keeps a subclass, such as defaultdict
        for key, item in value.items():
            moved[key] = _moved(item, device)
        return moved
    return value.to(device) if hasattr(value, "to") else value
