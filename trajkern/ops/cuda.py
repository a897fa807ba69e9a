"""What the ops' CUDA kernels share: memory from torch's allocator, and torch's current stream."""

from functools import partial

from torch import Tensor, empty, float32
from torch.nn.functional import pad

from trajkern import _compat
from trajkern.ops import _cuda
from trajkern.ops.streams import HeldTensors, current_stream

__getattr__ = _compat.moved_from(__name__)


def device_index(tensor: Tensor) -> int:
    return tensor.device.index


def padded(matrix: Tensor) -> Tensor:
    return pad(matrix.float(), (0, -matrix.shape[1] % (_cuda.SLICE_BYTES // 4))).contiguous()


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


class CudaKernel:
    """An op that is packed on the device of `like`."""

    def __init__(self, like: Tensor) -> None:
        self._index, self._empty = device_index(like), partial(empty, dtype=float32, device=like.device)
        self._held = HeldTensors()
        # Tests and benchmarks set `tile` to one of `tiles`, to force that shape.
        self.tile, self.tiles = _cuda.CHOOSE_TILE, range(_cuda.TILE_COUNT)

    def _hold(self, *tensors: Tensor) -> list[int]:
        """Returns the tensors' addresses, which are all that the launcher has, and keeps the tensors alive."""
        self._held.tensors += tensors
        return [tensor.data_ptr() for tensor in tensors]

    def _stream(self) -> int:
        return self._held.use_on(current_stream(self._index))
