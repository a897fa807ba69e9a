"""Compares a preprocessing that is about to be saved with the inputs that the fit saw."""

from PIL import Image

from trajkern.core.cautions import caution
from trajkern.core.errors import InputMismatchWarning
from trajkern.data.preprocessing import Preprocess, sample_images
from trajkern.input_checks.profile import Profile, sample_pixels


def compare_preprocessing(preprocess: Preprocess, profiles: dict[str, Profile]) -> None:
    """Warns if `preprocess` cannot have made the first input that is of images."""
    if (profile := next((each for each in profiles.values() if each.image_size), None)) is None:
        return
    # Unlike noise, a gradient keeps its range when it is shrunk.
    first, *others = (
        preprocess(image)[None] for image in (Image.linear_gradient("L").convert("RGB"), *sample_images())
    )
    has_one_size = all(other.shape == first.shape for other in others)
    problem = (
        profile.dtype_problem(first.dtype)
        or (has_one_size and profile.shape_problem(first.shape))
        or (first.ndim == 4 and profile.range_problem(sample_pixels(first).float().numpy()))
    )
    if problem:
        caution(
            f"what preprocess gives {problem}, but the fit's input was {profile}: pass the one that made it",
            InputMismatchWarning,
        )
