"""Profiles the inputs of a fit as they stream by, and compares `val` with `train`."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from trajkern.core.cautions import CALIBRATE, caution
from trajkern.core.errors import InputMismatchWarning
from trajkern.input_checks.check import InputCheck
from trajkern.input_checks.profile import Profile, dtype_name, sample_pixels

_SAMPLED_VALUES = 4096


class InputProfiler:
    """Collects a `Profile` of each named input, for "train" and for "val"."""

    def __init__(self) -> None:
        self._profiles: dict[str, dict[str, Profile]] = {"train": {}, "val": {}}
        self._first: dict[tuple[str, str], tuple[torch.dtype, torch.Size, Tensor | None]] = {}

    def add(self, split: str, tensors: Mapping[str, Tensor]) -> None:
        profiles = self._profiles[split]
        for name, tensor in tensors.items():
            # A mask says nothing of its own, and an empty batch has no range.
            if "mask" in name or not tensor.numel() or tensor.is_complex() or tensor.layout != torch.strided:
                continue
            profile = _profile_of(tensor.detach())
            profiles[name] = profiles[name].merge(profile) if name in profiles else profile
            if (split, name) not in self._first:
                pixels = sample_pixels(tensor).to("cpu", torch.float32, copy=True) if tensor.ndim == 4 else None
                self._first[split, name] = (tensor.dtype, tensor.shape, pixels)

    def finish(self) -> InputCheck:
        """Returns the check of later inputs. What `val` had counts as seen, unless it was prepared unlike `train`."""
        return combined([self])


def combined(profilers: Sequence[InputProfiler], earlier: InputCheck | None = None) -> InputCheck:
    """Returns the check of later inputs. Each part counts as seen, unless it was prepared unlike those before it."""
    profiles = {} if earlier is None else dict(earlier.profiles)
    for split in ("train", "val"):
        for profiler in profilers:
            for name, profile in profiler._profiles[split].items():
                if (seen := profiles.get(name)) is None:
                    profiles |= {name: profile} if split == "train" else {}
                    continue
                dtype, shape, pixels = profiler._first[split, name]
                problem = seen.dtype_problem(dtype) or seen.shape_problem(shape)
                if not problem and pixels is not None and seen.image_size:
                    problem = seen.range_problem(pixels.numpy())
                if problem:
                    _warn(split, name, problem, seen)
                else:
                    profiles[name] = seen.merge(profile)
    return InputCheck(profiles)


def _warn(split: str, name: str, problem: str, seen: Profile) -> None:
    if split == "val":
        caution(
            f"in the calibration data, the input {name!r} {problem}, but in the fitted data it is {seen}. So the "
            "false-alarm rate will not hold for inputs like the fitted ones: prepare both in the same way",
            InputMismatchWarning,
            until=[CALIBRATE],
        )
    else:
        caution(
            f"in part of the data, the input {name!r} {problem}, but in the rest it is {seen}. Both were learned as "
            "in distribution: prepare all inputs in the same way, and fit again",
            InputMismatchWarning,
        )


def _profile_of(tensor: Tensor) -> Profile:
    values = tensor.float() if not tensor.is_floating_point() or tensor.element_size() < 2 else tensor
    low, high = torch.stack([values.amin(), values.amax()]).nan_to_num(0, 0, 0).tolist()
    is_whole = is_8_bit = True
    if tensor.is_floating_point():
        # The odd step reaches every column of a table whose width is a power of two.
        sample = values.flatten()[:: values.numel() // _SAMPLED_VALUES | 1].float()
        errors = torch.stack([(each - each.round()).abs().amax() for each in (sample, 255 * sample)]).tolist()
        is_whole, is_8_bit = errors[0] == 0, errors[1] < 1e-3
    return Profile(dtype_name(tensor.dtype), tuple(tensor.shape[1:]), low, high, is_whole, is_8_bit)
