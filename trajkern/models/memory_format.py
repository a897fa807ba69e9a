"""Stores a model's convolutions channels-last where that is faster."""

import torch
from torch import Tensor, nn

from trajkern.models.hooks import eval_with_hooks
from trajkern.models.precision import autocast


def prefer_channels_last(model: nn.Module, example: Tensor, precision: str | None = None) -> None:
    """Converts the model's 2-D convolutions in place, unless that would be slower or the model fails on `example`.

    The choice follows a rule and not a timing, so that the same command always gives the same scores.
    """
    convolutions = [module for module in model.modules() if isinstance(module, nn.Conv2d)]
    if not convolutions or not _gains(device := convolutions[0].weight.device, precision):
        return
    _convert(convolutions, torch.channels_last)
    try:
        with eval_with_hooks(list(model.modules()), {}), autocast(precision, device):
            model(example.to(device))
    except (RuntimeError, AssertionError):  # such as a `view` that takes the usual strides for granted
        _convert(convolutions, torch.contiguous_format)


def _gains(device: torch.device, precision: str | None) -> bool:
    """oneDNN and the tensor cores work channels-last. The latter take float32 only from compute capability 8 on."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= (7 if precision == "float16" else 8)
    return device.type == "cpu" and torch.backends.mkldnn.is_available()


def _convert(convolutions: list[nn.Conv2d], memory_format: torch.memory_format) -> None:
    for convolution in convolutions:
        convolution.weight.data = convolution.weight.data.to(memory_format=memory_format)
