"""Prepares images for heat maps, which must cover the whole of each image."""

from collections.abc import Sequence

from PIL import Image
from torch import Tensor

from trajkern.core.optional import import_optional
from trajkern.data.preprocessing import Preprocess, describe_preprocessing
from trajkern.data.scale import scale_of, unscaled

_TRIED_COLOUR = (200, 90, 30)
_TRIED_SIZES = ((400, 600), (600, 400))
_TOLERANCE = 0.02


def uncropped(preprocess: Preprocess, size: int | Sequence[int] | None = None) -> Preprocess:
    """Makes a preprocessing that scales colours as a model's own does, but stretches the whole image and crops nothing.

    Args:
        preprocess: The function that turns an RGB image into the model's (C, H, W) input.
        size: The height and the width to stretch to, or one number for both. By default they are those that
            `preprocess` gives.

    Returns:
        The new function, which `Scorer.save` can keep.

    Raises:
        ValueError: `preprocess` does more to a colour than turn it grey, scale it and shift it.
        ImportError: torchvision is not installed.

    Examples:
        >>> from torchvision import transforms
        >>> cropping = transforms.Compose([transforms.CenterCrop(8), transforms.ToTensor()])
        >>> tuple(uncropped(cropping, (4, 6))(Image.new("RGB", (50, 20))).shape)
        (3, 4, 6)
        >>> tuple(uncropped(cropping, 5)(Image.new("RGB", (50, 20))).shape)
        (3, 5, 5)
    """
    if (scale := scale_of(preprocess)) is not None:
        return scale.applied_to(uncropped(unscaled(preprocess), size))
    transforms = import_optional("torchvision.transforms", "torchvision")
    black, white, tried = (
        preprocess(Image.new("RGB", _TRIED_SIZES[0], colour)) for colour in ("black", "white", _TRIED_COLOUR)
    )
    std = 1 / (_centre(white) - _centre(black))
    size = (size, size) if isinstance(size, int) else size
    steps = [
        transforms.Resize(list(size or black.shape[1:]), transforms.InterpolationMode.BICUBIC),
        *[transforms.Grayscale()] * (len(black) == 1),
        transforms.ToTensor(),
        transforms.Normalize((-_centre(black) * std).tolist(), std.tolist()),
    ]
    if len(black) in (1, 3) and std.isfinite().all():
        result = describe_preprocessing(transforms.Compose(steps))
        error = _centre(result(Image.new("RGB", _TRIED_SIZES[0], _TRIED_COLOUR))) - _centre(tried)
        if (error * std).abs().max() < _TOLERANCE:
            return result
    raise ValueError(
        "this model's preprocessing does more than scale each colour, so it cannot be rebuilt without its crop: "
        "in Python, fit and save with a transform of your own that resizes the whole image"
    )


def keeps_whole_image(preprocess: Preprocess) -> bool:
    """Tells whether a tall and a wide image are each stretched over the input, neither cropped nor padded."""
    preprocess = unscaled(preprocess)
    for width, height in _TRIED_SIZES:
        image = Image.new("RGB", (width, height))
        black = preprocess(image).float()
        image.paste("white", (0, 0, width // 8, height))
        image.paste("white", (0, 0, width, height // 8))
        change = (preprocess(image).float() - black).abs().mean(0)
        if not abs(float(change.mean() / change[0, 0]) - (1 - (7 / 8) ** 2)) < _TOLERANCE:
            return False
    return True


def _centre(image: Tensor) -> Tensor:
    return image[:, image.shape[1] // 2, image.shape[2] // 2].double()
