"""The emulator's settings and counters, laid out as `Gpu` in tests/native/emulator/emulator.h."""

import ctypes
import sys


class WatchedRange(ctypes.Structure):
    _fields_ = (
        ("start", ctypes.c_size_t),
        ("size", ctypes.c_size_t),
        ("bytes", ctypes.c_int64),
        ("most_by_one_block", ctypes.c_int64),
    )


class Gpu(ctypes.Structure):
    _fields_ = (
        ("compute_capability", ctypes.c_int),
        ("launches", ctypes.c_int),
        ("selections", ctypes.c_int * 2),
        ("watched", WatchedRange * 2),
    )

    def count_reads(self, *tensors):
        """Starts every count again, and returns a live count of the bytes read from each tensor."""
        self.launches = 0
        for index, tensor in enumerate(tensors):
            self.watched[index] = WatchedRange(tensor.data_ptr(), tensor.nbytes)
        return self.watched[: len(tensors)]


def emulated_gpu():
    return Gpu.in_dll(ctypes.CDLL(sys.modules["trajkern.ops._cuda"].__file__), "emulated_gpu")
