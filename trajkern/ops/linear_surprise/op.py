"""The `LinearSurprise` class, and its form in `torch.compile`."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.compiler import is_compiling

from trajkern.ops.base import Op
from trajkern.ops.custom import packed_op
from trajkern.ops.inputs import Array, as_batch, as_classes, as_filled, as_parameter, as_variance, check_finite
from trajkern.ops.linear_surprise.layout import matrices_in


class LinearSurprise(Op):
    """How far each step of a path departs from the step that a matrix predicts.

    A path is the states of L blocks side by side, each at its own width d_l, in W = Σ d_l columns. With
    r = paths − routes[classes], term l is Σ_d (r_{l+1} − weights[l] @ r_l)² / variance.

    Args:
        routes: Each class's mean path, (C, W).
        weights: The L−1 matrices, of shapes (d_{l+1}, d_l). They set the widths.
        variance: The variance of the prediction error in each column after the first block's, (W − d_0,).

    Raises:
        ValueError: If a shape is wrong, a value is not finite, or a variance is not positive.

    Examples:
        >>> op = LinearSurprise(torch.zeros(1, 3), [torch.ones(1, 2)], torch.ones(1))
        >>> op(torch.tensor([[1.0, 2.0, 5.0]]), torch.tensor([0]))
        tensor([[4.]])
    """

    kernel_name = "linear_surprise"
    _saved_name = "linear_surprise"

    def __init__(self, routes: Array, weights: Sequence[Array], variance: Array) -> None:
        if len(weights) == 0:
            raise ValueError("weights must hold at least one matrix, to make one transition")
        matrices: list[Tensor] = []
        for index, given in enumerate(weights):
            name = f"weights[{index}]"
            matrices.append(as_filled(given, name, ("D", len(matrices[-1]) if matrices else "P")).float())
            check_finite(matrices[-1], f"{name}, in float32,")
        widths = [matrices[0].shape[1], *map(len, matrices)]
        self._path_shape, self._transitions = (sum(widths),), len(matrices)
        routes = as_parameter(routes, "routes", ("C", *self._path_shape))
        self._start(
            {
                "routes": routes,
                "weights": torch.cat([matrix.flatten().to(routes.device) for matrix in matrices]),
                "variance": as_variance(variance, (sum(widths[1:]),)),
                "widths": torch.tensor(widths, device=routes.device),
            }
        )

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Tensor]) -> "LinearSurprise":
        """Builds an op from saved tensors.

        Args:
            state: What `state_dict` returned, in which the matrices are one flat tensor beside the blocks' widths.

        Returns:
            The op, on the tensors' device.

        Raises:
            ValueError: If a tensor is missing, has the wrong shape, or is not finite.
        """
        if set(state) != {"routes", "weights", "variance", "widths"}:
            raise ValueError(f"a saved LinearSurprise has routes, weights, variance and widths, not {sorted(state)}")
        return cls(state["routes"], matrices_in(state["weights"], state["widths"]), state["variance"])

    def __call__(self, paths: Array, classes: Array) -> Tensor:
        """Computes the surprise of each transition.

        Args:
            paths: The (B, W) paths, on any device.
            classes: The (B,) classes whose routes they are compared with.

        Returns:
            The (B, L−1) terms.

        Raises:
            ValueError: If a shape is wrong, or on the CPU if a class is out of range. On a GPU, where checking would
                mean waiting, such a row is NaN.
        """
        if is_compiling() and not self._for_export:
            return custom_op(torch.as_tensor(paths).detach(), torch.as_tensor(classes), self._handle, self._transitions)
        return self.run(paths, classes)

    def run(self, paths: Array, classes: Array) -> Tensor:
        """Computes outside any compiled graph. It is what the custom op calls.

        Args:
            paths: The (B, W) paths, on any device.
            classes: The (B,) classes whose routes they are compared with.

        Returns:
            The (B, L−1) terms.
        """
        paths = as_batch(paths, "paths", self._path_shape)
        device = paths.device
        return self._kernel(device)(paths, as_classes(classes, paths.shape[0], device))


@torch.library.custom_op("trajkern::linear_surprise", mutates_args=())
def custom_op(paths: Tensor, classes: Tensor, handle: int, transitions: int) -> Tensor:
    return packed_op(handle, "linear_surprise").run(paths, classes).contiguous()


@custom_op.register_fake
def _result_shapes(paths: Tensor, classes: Tensor, handle: int, transitions: int) -> Tensor:
    return paths.new_empty((paths.shape[0], transitions), dtype=torch.float32)
