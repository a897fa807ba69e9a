"""Gives a model that draws random numbers in eval mode the same ones in every pass."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

# Each of these is paired with the function that makes an empty result from its arguments, and the one that fills it.
_SAMPLERS: dict[Any, tuple[Callable[..., Tensor], Callable[..., Tensor]]] = {
    torch.rand: (torch.empty, torch.rand),
    torch.randn: (torch.empty, torch.randn),
    torch.rand_like: (torch.empty_like, torch.rand),
    torch.randn_like: (torch.empty_like, torch.randn),
}
_TAKE_A_GENERATOR = {"randperm", "randint", "multinomial", "bernoulli", "normal", "uniform", "exponential"}
_DROPOUTS = {"dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout"}

NoiseCache = dict[tuple[Any, ...], Tensor]


class FixedNoise(TorchFunctionMode):
    """Replaces the random numbers of one pass, in this thread alone. torch's global generator is left untouched.

    Every row of a batch gets the same uniform or normal noise, so that an input's place in its batch does not matter.
    Dropout is switched off.

    Args:
        seed: Which numbers to give.
        cache: Where to keep the noise for later passes, which then copy nothing to a GPU.
    """

    def __init__(self, seed: int = 0, cache: NoiseCache | None = None) -> None:
        super().__init__()
        self._seed = seed << 20
        self._cache = {} if cache is None else cache
        self.drew_noise = False  # single numbers do not count: LayerDrop draws one in eval mode, and ignores it
        self.skipped_dropout = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "").rstrip("_")
        if name in _DROPOUTS and kwargs.get("training") and kwargs.get("p"):
            self.skipped_dropout = True
            return args[0]
        if name == "scaled_dot_product_attention" and kwargs.get("dropout_p"):
            self.skipped_dropout = True
            return func(*args, **kwargs | {"dropout_p": 0.0})
        if (func not in _SAMPLERS and name not in _TAKE_A_GENERATOR) or kwargs.get("generator") is not None:
            return func(*args, **kwargs)

        self._seed += 1
        kwargs.pop("generator", None)
        if func in _SAMPLERS:
            allocate, draw = _SAMPLERS[func]
            result = allocate(*args, **kwargs)
            result.detach().copy_(self._row_of_noise(draw, result))
        else:
            device = args[0].device if args and isinstance(args[0], Tensor) else kwargs.get("device") or "cpu"
            result = func(*args, **kwargs, generator=torch.Generator(device).manual_seed(self._seed))
        self.drew_noise |= result.ndim > 0
        return result

    def _row_of_noise(self, draw: Callable[..., Tensor], like: Tensor) -> Tensor:
        shape = like.shape[1:] if like.ndim > 1 else like.shape
        kept_for = (self._seed, like.device)
        if (noise := self._cache.get(kept_for)) is None or noise.shape != shape:
            # It is drawn on the CPU, so that every device gives the same scores.
            noise = draw(shape, generator=torch.Generator().manual_seed(self._seed), device="cpu").to(like.device)
            self._cache[kept_for] = noise
        return noise
