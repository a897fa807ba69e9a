"""Profiles the inputs of a fit as they stream by, and compares `val` with `train`."""

from collections.abc import Mapping

import torch
from torch import Tensor

from trajkern.core.cautions import caution
from trajkern.core.errors import InputMismatchWarning
from trajkern.input_checks.check import InputCheck
from trajkern.input_checks.profile import Profile, dtype_name, sample_pixels

_SAMPLED_VALUES = 4096


class InputProfiler:
    """Collects a `Profile` of each named input, for "train" and for "val"."""

    def __init__(self) -> None:
        self._profiles: dict[str, dict[str, Profile]] = {"train": {}, "val": {}}
        self._first_of_val: dict[str, tuple[torch.dtype, torch.Size, Tensor | None]] = {}

    def add(self, split: str, tensors: Mapping[str, Tensor]) -> None:
        profiles = self._profiles[split]
        for name, tensor in tensors.items():
            # A mask says nothing of its own, and an empty batch has no range.
            if "mask" in name or not tensor.numel() or tensor.is_complex() or tensor.layout != torch.strided:
                continue
            profile = _profile_of(tensor.detach())
            profiles[name] = profiles[name].merge(profile) if name in profiles else profile
            if split == "val" and name not in self._first_of_val:
                pixels = sample_pixels(tensor).to("cpu", torch.float32, copy=True) if tensor.ndim == 4 else None
                self._first_of_val[name] = (tensor.dtype, tensor.shape, pixels)

    def finish(self) -> InputCheck:
        """Returns the check of later inputs. What `val` had counts as seen, unless it was prepared unlike `train`."""
        profiles = dict(self._profiles["train"])
        for name in sorted(profiles.keys() & self._first_of_val.keys()):
            train, (dtype, shape, pixels) = profiles[name], self._first_of_val[name]
            problem = train.dtype_problem(dtype) or train.shape_problem(shape)
            if not problem and pixels is not None and train.image_size:
                problem = train.range_problem(pixels.numpy())
            if problem:
                caution(
                    f"in val, the input {name!r} {problem}, but in train it is {train}. The threshold is set on val, "
                    "so the false-alarm rate will not hold for inputs like train: prepare both in the same way",
                    InputMismatchWarning,
                )
            else:
                profiles[name] = train.merge(self._profiles["val"][name])
        return InputCheck(profiles)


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
