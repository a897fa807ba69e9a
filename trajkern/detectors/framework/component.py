"""Defines what a detector or a shared statistic declares, and the four methods that it may define."""

from collections.abc import Callable
from dataclasses import MISSING, field
from typing import Any, ClassVar, TypeVar

from trajkern.detectors.framework.batch import Batch
from trajkern.detectors.framework.component_base import ComponentBase
from trajkern.detectors.framework.fitting import Fitting

ComponentType = TypeVar("ComponentType", bound="Component")


class Component(ComponentBase):
    """A component is fitted on in-distribution (ID) data, and then computes a result for each batch.

    A subclass declares what it `needs`, its settings as dataclass fields, the components that it `uses`, and what is
    `stored`. Fitting calls `start`, then `update` for each chunk of training data, then `finish`. Those three may keep
    working values in attributes with a leading underscore, which are deleted after the fit. To go on
    learning after the fit, declare what `update` adds to with `accumulated`.

    To be saved, a component needs a name that never changes: `class Mean(Component, kind="mean")`.
    """

    needs: ClassVar[tuple[str, ...]] = ()
    """The inputs that it reads itself are any of features, logits, states, labels, head, val and val_labels."""

    optional: ClassVar[tuple[str, ...]] = ()
    """These fields stay in `batch.acts` during a fit if the data has them, and may be None."""

    def start(self, fitting: Fitting) -> None:
        """Prepares for the training data.

        Args:
            fitting: The data's widths, the device, the seed and the model's head.
        """

    def update(self, batch: Batch) -> None:
        """Takes in one chunk of training data.

        Args:
            batch: The chunk, on the fit's device. Its values are finite.
        """

    def finish(self, fitting: Fitting) -> None:
        """Sets the stored fields. The components that this one uses are already finished.

        Args:
            fitting: The same object as in `start`. It now has `val`, if a component needs that.
        """

    def evaluate(self, batch: Batch) -> Any:
        """Computes this component's result, without waiting for a GPU. Other components read `batch[component]`.

        Args:
            batch: The activations to score.

        Returns:
            For a detector, the (N,) scores. Any other component may return what its users need.

        Raises:
            NotImplementedError: The subclass does not define this method.
        """
        raise NotImplementedError(f"{type(self).__name__} must define evaluate(self, batch)")


def stored(*, default: Any = MISSING) -> Any:
    """Declares a field that fitting sets and saved files keep.

    Args:
        default: The value for a file that was saved before the field was added. Without one, such a file is refused.

    Returns:
        A dataclass field. It may hold a tensor, an op, a number, a string or None, or lists, tuples and dicts of
        those. Saving refuses anything else.
    """
    return field(default=default, init=False, repr=False, metadata={"stored": True})


def accumulated(build: Callable[[Any, Fitting], Any]) -> Any:
    """Declares a field that `update` adds the training rows to, and that is kept so that more can be added later.

    A detector has `partial_fit` and a distributed fit if each of its components that defines `update` keeps all that
    it learns there in such fields. They exist from before `start` until after `finish`, which must not change them.

    Args:
        build: A function that takes the declaring component and the `Fitting`, of which it may read `layout`, `device`
            and `class_index`, and returns the value for no rows. A number or a tensor is merged by addition. Any other
            value has the methods `merge(other)`, `state_dict()` and `load_state_dict(state)`.

    Returns:
        A dataclass field.
    """
    return field(init=False, repr=False, metadata={"accumulate": build})


def uses(build: Callable[[Any], Component]) -> Any:
    """Declares a field that holds another component, which is fitted first and shared with any equal one.

    Args:
        build: A function that takes the declaring component, with its settings, and returns the one to use.

    Returns:
        A dataclass field.
    """
    return field(init=False, repr=False, metadata={"build": build})
