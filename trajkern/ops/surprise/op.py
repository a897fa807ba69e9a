"""The `Surprise` class, and its form in `torch.compile`."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from trajkern.ops.base import Op
from trajkern.ops.custom import packed_op
from trajkern.ops.inputs import Array, as_batch, as_classes, as_parameter, as_variance, check_finite


class Surprise(Op):
    """How far each step of a path departs from the step that a small network predicts.

    With r = states − routes[classes], term l is Σ_d (r[l+1] − f(r[l] + depth[l]))² / variance[l]. The network is
    f(x) = w2·gelu(w1·x + b1) + b2, with the erf form of GELU. Where the prediction nearly equals the state, float32
    cancels, so a term's root errs in proportion to the state and not to itself. docs/methods/kernels.md bounds it.

    Args:
        routes: Each class's mean path, (C, L, D).
        depth: The embedding of each transition, (L−1, D).
        w1: The first layer's weights, (H, D).
        b1: The first layer's bias, (H,).
        w2: The second layer's weights, (D, H).
        b2: The second layer's bias, (D,).
        variance: The variance of each transition's prediction error, (L−1, D).
        bfloat16: Whether both products may round their operands to 8 bits, which a CPU with AVX-512 BF16 multiplies
            twice as fast. Elsewhere it changes nothing.

    Raises:
        ValueError: If a shape is wrong, a value is not finite, or a variance is not positive.

    Examples:
        >>> zeros = torch.zeros
        >>> op = Surprise(zeros(1, 2, 3), zeros(1, 3), zeros(4, 3), zeros(4), zeros(3, 4), zeros(3), torch.ones(1, 3))
        >>> op(torch.ones(1, 2, 3), torch.tensor([0]))
        tensor([[3.]])
    """

    kernel_name = "surprise"
    _saved_name = "surprise"

    def __init__(
        self,
        routes: Array,
        depth: Array,
        w1: Array,
        b1: Array,
        w2: Array,
        b2: Array,
        variance: Array,
        *,
        bfloat16: bool = False,
    ) -> None:
        if isinstance(bfloat16, Tensor) and bfloat16.numel() != 1:  # as a saved one comes
            raise ValueError(f"bfloat16 must be one flag, not a tensor of shape {tuple(bfloat16.shape)}")
        self._bfloat16 = bool(bfloat16)
        routes = as_parameter(routes, "routes", ("C", "L", "D"))
        self._class_count, layers, width = routes.shape
        if layers < 2:
            raise ValueError("routes must have at least two layers, to make one transition")
        w1 = as_parameter(w1, "w1", ("H", width))
        predictor = {
            "depth": as_parameter(depth, "depth", (layers - 1, width)),
            "w1": w1,
            "b1": as_parameter(b1, "b1", (len(w1),)),
            "w2": as_parameter(w2, "w2", (width, len(w1))),
            "b2": as_parameter(b2, "b2", (width,)),
            "variance": as_variance(variance, (layers - 1, width)),
        }
        predictor = {name: tensor.float() for name, tensor in predictor.items()}
        for name, tensor in predictor.items():
            check_finite(tensor, f"{name}, in float32,")
        self._path_shape = (layers, width)
        self._start({"routes": routes} | predictor)

    def state_dict(self) -> dict[str, Tensor]:
        return super().state_dict() | ({"bfloat16": torch.tensor(True)} if self._bfloat16 else {})

    def _cpu_options(self) -> dict[str, Any]:
        return {"bfloat16": self._bfloat16}

    def __call__(self, states: Array, classes: Array) -> Tensor:
        """Computes the surprise of each transition.

        Args:
            states: The (B, L, D) paths, on any device.
            classes: The (B,) classes whose routes they are compared with.

        Returns:
            The (B, L−1) terms.

        Raises:
            ValueError: If a shape is wrong, or on the CPU if a class is out of range. On a GPU, where checking would
                mean waiting, such a row is NaN.
        """
        if is_compiling() and not self._for_export:
            return custom_op(torch.as_tensor(states).detach(), torch.as_tensor(classes), self._handle)
        return self.run(states, classes)

    def run(self, states: Array, classes: Array) -> Tensor:
        """Computes outside any compiled graph. It is what the custom op calls.

        Args:
            states: The (B, L, D) paths, on any device.
            classes: The (B,) classes whose routes they are compared with.

        Returns:
            The (B, L−1) terms.
        """
        states = as_batch(states, "states", self._path_shape)
        device = states.device
        classes = as_classes(classes, states.shape[0], device)
        return self._kernel(device)(states, classes)


@torch.library.custom_op("trajkern::surprise", mutates_args=())
def custom_op(states: Tensor, classes: Tensor, handle: int) -> Tensor:
    return packed_op(handle, "surprise").run(states, classes).contiguous()


@custom_op.register_fake
def _result_shapes(states: Tensor, classes: Tensor, handle: int) -> Tensor:
    return states.new_empty((states.shape[0], states.shape[1] - 1), dtype=torch.float32)
