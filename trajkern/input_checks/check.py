"""Compares the inputs of each call with the fit's, and never waits for a GPU to do so."""

from collections.abc import Mapping
from dataclasses import asdict
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trajkern.core.cautions import caution
from trajkern.core.errors import InputMismatchWarning
from trajkern.input_checks.profile import Profile, sample_on_host, sample_pixels

_MAX_WARNINGS = 4
_GPU_PERIOD = 16
"""On a GPU the values of the first calls are sampled, this many of them, and then those of one call in as many."""


class InputCheck:
    """Warns of an input that cannot have been prepared as the fit's were, once for each kind of difference.

    Threads share it without a lock: each change of its state is one atomic operation on a dict or a counter.
    """

    def __init__(self, profiles: dict[str, Profile]) -> None:
        self.profiles = profiles
        self._warned: dict[tuple[str, str], object] = {}
        self._in_flight: dict[str, tuple[Tensor, Any]] = {}
        self._calls = count()

    def __reduce__(self) -> tuple[Any, ...]:
        return InputCheck, (self.profiles,)  # a CUDA event cannot be copied

    def dump(self) -> dict[str, Any]:
        return {name: asdict(profile) for name, profile in self.profiles.items()}

    @staticmethod
    def restore(saved: dict[str, Any]) -> "InputCheck":
        return InputCheck({name: Profile.restore(profile) for name, profile in saved.items()})

    def __call__(self, tensors: Mapping[str, Tensor]) -> None:
        if torch.compiler.is_compiling() or torch.jit.is_tracing():
            return
        call = next(self._calls)
        for name, tensor in tensors.items():
            if (profile := self.profiles.get(name)) is None or not tensor.numel():
                continue
            if problem := profile.shape_problem(tensor.shape):
                self._warn(name, str(tensor.shape[1:]), problem, is_shape=True)
            if problem := profile.dtype_problem(tensor.dtype):
                self._warn(name, "dtype", problem)
            elif profile.image_size and tensor.ndim == 4 and tensor.layout == torch.strided and not tensor.is_complex():
                if tensor.is_cuda:
                    self._check_later(name, tensor, samples=call < _GPU_PERIOD or call % _GPU_PERIOD == 0)
                elif not tensor.is_meta:
                    self._check_range(name, sample_on_host(tensor))

    def explain_failure(self, tensors: Mapping[str, Tensor], error: RuntimeError) -> None:
        """Raises the model's error again in the caller's terms, if an input has another shape than in the fit."""
        if type(error) is not RuntimeError:  # a caller may be waiting for a subclass, such as OutOfMemoryError
            return
        for name, tensor in tensors.items():
            profile = self.profiles.get(name)
            if profile and (tensor.ndim != len(profile.shape) + 1 or profile.shape_problem(tensor.shape)):
                how = ", as in torch.stack([preprocess(image) for image in images])" if profile.image_size else ""
                raise RuntimeError(
                    f"the model failed on the input {name!r}, which is {str(tensor.dtype).removeprefix('torch.')} of "
                    f"shape {tuple(tensor.shape)}, while in the fit it was {profile}: prepare it as the fit's inputs "
                    f"were{how}. The model said: {error}"
                ) from error

    def _check_later(self, name: str, images: Tensor, samples: bool) -> None:
        """Judges the sample of an earlier call if it has reached the host, and sends off another."""
        if not samples and name not in self._in_flight:
            return
        with torch.cuda.device(images.device):
            if torch.cuda.is_current_stream_capturing():  # an event may not even be queried then
                return
            if (sent := self._in_flight.pop(name, None)) is not None:
                pixels, arrival = sent
                if not arrival.query():
                    self._in_flight[name] = sent
                    return
                self._check_range(name, pixels.float().numpy())
            if samples:
                pixels = sample_pixels(images).contiguous().to("cpu", non_blocking=True)
                self._in_flight[name] = (pixels, torch.cuda.current_stream().record_event())

    def _check_range(self, name: str, pixels: np.ndarray) -> None:
        if problem := self.profiles[name].range_problem(pixels):
            self._warn(name, problem.rpartition("as if")[2], problem)

    def _warn(self, name: str, kind: str, problem: str, is_shape: bool = False) -> None:
        # Shapes are without number, unlike the other kinds.
        if is_shape and len(self._warned) >= _MAX_WARNINGS:
            return
        token = object()
        if self._warned.setdefault((name, kind), token) is token:
            caution(
                f"the input {name!r} {problem}, but in the fit it was {self.profiles[name]}. Its scores, and the "
                "false-alarm rate, mean little: prepare it as the fit's inputs were, or fit on inputs like it. "
                "This is said once",
                InputMismatchWarning,
            )
