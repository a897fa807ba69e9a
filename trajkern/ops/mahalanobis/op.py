"""The `Mahalanobis` class, and its form in `torch.compile`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from trajkern.ops.base import Op
from trajkern.ops.custom import packed_op
from trajkern.ops.inputs import Array, as_batch, as_parameter
from trajkern.ops.mahalanobis.whitening import whitening_state


class Mahalanobis(Op):
    """The squared Mahalanobis distance to the nearest class mean, under one shared covariance.

    A sample with a NaN or an infinity gets NaN distances and class 0.

    Args:
        means: The (C, D) class means.
        covariance: The (D, D) covariance within classes. Its pseudo-inverse is used, so it may be singular. Its
            columns may be in any units.
        background: The (mean, covariance) of the second Gaussian that the relative distance needs.
        rtol: Directions whose variance is at most this share of the largest column's are ignored too. It is for
            columns in one unit, such as a network's features, where a tiny one is a dead unit or only rounding.

    Raises:
        ValueError: If a shape is wrong, a value is not finite, a covariance is not positive semi-definite, or `rtol`
            is not in [0, 1).

    Examples:
        >>> op = Mahalanobis(torch.tensor([[0.0, 0.0], [10.0, 0.0]]), 4 * torch.eye(2))
        >>> op.nearest(torch.tensor([[10.0, 6.0]]))
        (tensor([9.]), tensor([1]))
    """

    kernel_name = "mahalanobis"
    _saved_name = "mahalanobis"

    def __init__(
        self, means: Array, covariance: Array, background: tuple[Array, Array] | None = None, *, rtol: float = 0
    ) -> None:
        if not 0 <= rtol < 1:
            raise ValueError(f"rtol must be at least 0 and below 1, not {rtol!r}")
        means = as_parameter(means, "means", ("C", "D"))
        width = means.shape[1]
        state = {"means": means} | whitening_state(covariance, "covariance", means, rtol)
        if background is not None:
            if len(background) != 2:
                raise ValueError("background must be a pair: (mean, covariance)")
            mean, background_covariance = background
            state["background_mean"] = as_parameter(mean, "the background mean", (width,))
            whitening = whitening_state(
                background_covariance, "the background covariance", state["background_mean"], rtol
            )
            state |= {f"background_{name}": tensor for name, tensor in whitening.items()}
        self._start(state)

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Tensor]) -> "Mahalanobis":
        checked = {"means": as_parameter(state["means"], "means", ("C", "D"))}
        width = checked["means"].shape[1]
        shapes: dict[str, tuple[int | str, ...]] = {"factor": ("R", width)}
        if "background_mean" in state:
            shapes |= {"background_mean": (width,), "background_factor": ("R", width)}
        checked |= {name: as_parameter(state[name], name, shape) for name, shape in shapes.items()}
        for name, factor in {"remainder": "factor", "background_remainder": "background_factor"}.items():
            if name in state and factor in checked:
                checked[name] = as_parameter(state[name], name, tuple(checked[factor].shape))
        for name, matrix in checked.items():
            if name.endswith(("factor", "remainder")) and (len(matrix) > width or matrix.tril(-1).any()):
                raise ValueError(f"{name} must be upper triangular, with at most {width} rows")
        op = cls.__new__(cls)
        op._start(checked)
        return op

    def _start(self, state: dict[str, Tensor]) -> None:
        self._row_shape = (state["means"].shape[1],)
        super()._start(state)

    @property
    def rank(self) -> int:
        """The number of directions of the covariance that count. The others are ignored."""
        return int(torch.count_nonzero(self._state["factor"].any(1)))

    def nearest(self, x: Array) -> tuple[Tensor, Tensor]:
        """Finds each sample's nearest class.

        Args:
            x: The (B, D) samples, on any device.

        Returns:
            The (B,) squared distances, and the (B,) classes. Ties go to the lower class.

        Raises:
            ValueError: If `x` has another shape.
        """
        return self._nearest(x, False)

    def nearest_and_background(self, x: Array) -> tuple[Tensor, Tensor, Tensor]:
        """Finds each sample's nearest class, and in the same pass its distance to the background.

        Args:
            x: The (B, D) samples, on any device.

        Returns:
            What `nearest` returns, and then the (B,) squared distances to the background.

        Raises:
            ValueError: If `x` has another shape, or the op has no background.
        """
        if "background_mean" not in self._state:
            raise ValueError("this Mahalanobis has no background: pass background=(mean, covariance)")
        return self._nearest(x, True)

    def _nearest(self, x: Array, with_background: bool) -> Any:
        if is_compiling() and not self._for_export:
            return tuple(custom_op(torch.as_tensor(x).detach(), self._handle, with_background))
        return self.run(x, with_background)

    def run(self, x: Array, with_background: bool) -> tuple[Tensor, ...]:
        """Measures outside any compiled graph. It is what the custom op calls.

        Args:
            x: The (B, D) samples, on any device.
            with_background: Whether to measure the distance to the background too.

        Returns:
            What `nearest` or `nearest_and_background` returns.
        """
        x = as_batch(x, "x", self._row_shape)
        return self._kernel(x.device)(x, with_background)


@torch.library.custom_op(
    "trajkern::mahalanobis", mutates_args=(), schema="(Tensor x, SymInt handle, bool with_background) -> Tensor[]"
)
def custom_op(x: Tensor, handle: int, with_background: bool) -> list[Tensor]:
    # Copies, as a back end may return views of one buffer, and an op's results must not share memory.
    return [result.clone() for result in packed_op(handle, "mahalanobis").run(x, with_background)]


@custom_op.register_fake
def _result_shapes(x: Tensor, handle: int, with_background: bool) -> list[Tensor]:
    dtypes = (torch.float32, torch.int64, torch.float32)[: 2 + with_background]
    return [x.new_empty(x.shape[:1], dtype=dtype) for dtype in dtypes]
