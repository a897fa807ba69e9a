"""Builds models with weights that hide no fault, and without the time that their own initialisation takes."""

import torch
from torch.overrides import TorchFunctionMode

_NOISE = torch.randn(1_000_003, generator=torch.Generator().manual_seed(0))
_INITIALISERS = {"uniform_", "normal_", "erfinv_", "trunc_normal_", "kaiming_uniform_", "kaiming_normal_"}


class _SkippingInitialisation(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        if getattr(func, "__name__", "") in _INITIALISERS:
            return (args[0] if args else kwargs["tensor"]).detach().zero_()
        return func(*args, **kwargs or {})


def with_random_weights(build):
    """Default initialisation zeroes some heads and branches, so that wrong logits or states would equal right ones."""
    torch.manual_seed(0)
    with _SkippingInitialisation():
        model = build()
    for name, parameter in model.named_parameters():
        if parameter.is_floating_point() and parameter.numel():
            count, start = parameter.numel(), int(torch.randint(1000, ()))
            noise = _NOISE[start:] if count + start <= len(_NOISE) else _NOISE.repeat(count // len(_NOISE) + 1)
            noise = noise[:count].view(parameter.shape)
            if parameter.ndim > 1:
                torch.mul(noise, parameter[0].numel() ** -0.5, out=parameter.data)
            else:
                parameter.data.copy_(0.1 * noise + (0 if "bias" in name else 0.8))
    return model.eval()
