"""The `Surprise` class, and its form in `torch.compile`."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from trajkern.ops.base import Op
from trajkern.ops.custom import packed_op
from trajkern.ops.inputs import Array, as_batch, as_classes, as_parameter, check_finite


class Surprise(Op):
    """With r = states − routes[classes], term l is Σ_d (r[l+1] − f(r[l] + depth[l]))² / variance[l].

    f(x) = w2·gelu(w1·x + b1) + b2, with the erf form of GELU.
    Shapes: routes (C, L, D), depth and variance (L−1, D), w1 (H, D), b1 (H,), w2 (D, H), b2 (D,).

    `bfloat16` allows both products to round their operands to 8 bits, which a CPU with AVX-512 BF16 multiplies twice
    as fast. Elsewhere it changes nothing.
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
            "variance": as_parameter(variance, "variance", (layers - 1, width)),
        }
        predictor = {name: tensor.float() for name, tensor in predictor.items()}
        for name, tensor in predictor.items():
            check_finite(tensor, f"{name}, in float32,")
        if not (predictor["variance"] > 0).all():
            raise ValueError("variance must be positive everywhere: give it a floor")
        self._path_shape = (layers, width)
        self._start({"routes": routes} | predictor)

    def state_dict(self) -> dict[str, Tensor]:
        return super().state_dict() | ({"bfloat16": torch.tensor(True)} if self._bfloat16 else {})

    def _cpu_options(self) -> dict[str, Any]:
        return {"bfloat16": self._bfloat16}

    def __call__(self, states: Array, classes: Array) -> Tensor:
        """The (B, L−1) terms for states (B, L, D).

        A class out of range raises on the CPU. On a GPU, where that would mean waiting, its row is NaN.
        """
        if is_compiling() and not self._for_export:
            return custom_op(torch.as_tensor(states).detach(), torch.as_tensor(classes), self._handle)
        return self.run(states, classes)

    def run(self, states: Array, classes: Array) -> Tensor:
        """What the custom op calls."""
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
