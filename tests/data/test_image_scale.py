"""One scale serves a data set, and no level is rounded away before the model sees it."""

import io
import warnings

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

from trajkern.data import ImageScale, choose_scale, read_image
from trajkern.data.preprocessing import ProcessorCall, in_grey
from trajkern.data.scale import EIGHT_BITS, HIGH_BYTE
from trajkern.errors import ImageFileWarning

v1, v2 = pytest.importorskip("torchvision.transforms"), pytest.importorskip("torchvision.transforms.v2")
pytestmark = pytest.mark.filterwarnings("error::trajkern.errors.ImageFileWarning")
PLAIN = v1.ToTensor()


def image_of(array, **options):
    tifffile.imwrite(file := io.BytesIO(), array, photometric="rgb" if array.ndim == 3 else None, **options)
    return read_image(file)


def scale_of(folder, arrays, *levels):
    for number, array in enumerate(arrays):
        tifffile.imwrite(folder / f"{number}.tif", array)
    return choose_scale([folder / f"{number}.tif" for number in range(len(arrays))], *levels)


def frames(low, high, dtype, count=20):
    return list(np.random.default_rng(0).uniform(low, high, (count, 40, 40)).astype(dtype))


@pytest.mark.parametrize(
    ("low", "high", "dtype"),
    [(0, 1000, "u2"), (29000, 29100, "u2"), (-700, 300, "i2"), (20, 35, "f4"), (0, 1e-5, "f4"), (-3, 3, "f8")],
)
def test_the_scale_spans_the_data_despite_hot_pixels_and_a_stray_image(tmp_path, low, high, dtype):
    arrays, span = frames(low, high, dtype), high - low
    arrays[0][:] = low + 25 * span
    for array in arrays:
        array[3, 3] = low + 30 * span
        array[5, 5] = np.nan if dtype[0] == "f" else low
    scale = scale_of(tmp_path, arrays)
    assert low - 0.15 * span <= scale.black <= low < high < scale.white <= high + 0.15 * span


def test_small_bright_spots_stay_inside_the_scale(tmp_path):
    array = np.full((300, 300), 100, np.uint16)
    array[7:10, 7:10] = 3000
    assert 3000 < scale_of(tmp_path, [array]).white < 3500


def test_the_declared_range_serves_where_the_data_fill_it(tmp_path):
    assert scale_of(tmp_path, frames(5000, 60000, "u2")) == ImageScale(0, 65535)
    assert scale_of(tmp_path, frames(0.1, 0.9, "f4")) == ImageScale(0, 1, "float")
    assert scale_of(tmp_path, frames(7, 7, "u2")) == ImageScale(0, 65535)
    assert scale_of(tmp_path, frames(0, 9, "u1") + frames(0, 9, "u2", 3)) == EIGHT_BITS
    assert scale_of(tmp_path, frames(0, 9, "f4"), (2, 5)) == ImageScale(2, 5, "float")
    assert choose_scale([tmp_path / "missing.png"]) == EIGHT_BITS


@pytest.mark.parametrize("arguments", [(5, 5), (9, 1), (0, np.inf), (np.nan, 1), (0, 1, "uint"), (0, 1, "int999")])
def test_a_wrong_scale_is_refused(arguments):
    with pytest.raises(ValueError, match="image scale"):
        ImageScale(*arguments)


def preprocessings():
    import timm.data
    import torchvision
    import transformers

    for crop in ("center", "squash", "border"):
        yield timm.data.create_transform(32, crop_mode=crop, interpolation="bicubic")
    yield torchvision.models.ResNet18_Weights.DEFAULT.transforms(crop_size=32, resize_size=36)
    yield v1.Compose([v1.Resize(20, v1.InterpolationMode.LANCZOS), v1.Pad(2, (9, 99, 199)), v1.Grayscale(3), PLAIN])
    yield in_grey(v1.Compose([v1.CenterCrop(70), PLAIN, v1.Normalize([0.5], [0.2])]))
    yield v2.Compose([v2.ToImage(), v2.Resize(24), v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.5], [2])])
    yield v1.Compose([v1.PILToTensor(), v1.ConvertImageDtype(torch.float32)])
    for name in ("ViTImageProcessor", "CLIPImageProcessor", "ConvNextImageProcessor", "BitImageProcessorPil"):
        if hasattr(transformers, name):
            yield ProcessorCall(getattr(transformers, name)())


def test_every_usual_preprocessing_does_the_same_in_floats_and_sees_one_count():
    coarse = Image.fromarray(np.random.default_rng(1).integers(30, 220, (5, 6, 3), dtype=np.uint8))
    for preprocess in preprocessings():
        scaled = ImageScale(0, 65535).applied_to(preprocess)
        black, white = (preprocess(Image.new("RGB", (80, 60), colour)) for colour in ("black", "white"))
        level = (white - black).max() / 255
        for mode in ("RGB", "L"):
            picture = coarse.convert(mode).resize((80, 60), Image.Resampling.BILINEAR)
            counts = np.asarray(picture) * np.uint16(257)
            found = scaled(image_of(counts))
            torch.testing.assert_close(found, preprocess(picture.convert("RGB")), atol=2 * float(level), rtol=0)
            change = (scaled(image_of(counts + 1)) - found).max() / level
            assert 0.8 / 257 < change < 1.3 / 257, preprocess


def test_an_exposure_fault_shows_and_clipping_is_named_once():
    scaled, counts = ImageScale(100, 1100).applied_to(PLAIN), np.array([[100, 350, 1100]], np.uint16)
    assert scaled(image_of(counts))[0, 0].tolist() == pytest.approx([0, 0.25, 1])
    with pytest.warns(ImageFileWarning, match="33% of its levels outside 100 to 1100"):
        assert scaled(image_of(2 * counts))[0, 0].tolist() == pytest.approx([0.1, 0.6, 1])
    scaled(image_of(2 * counts))


@pytest.mark.parametrize("array", [np.uint8([[51]]), np.float32([[0.2]]), np.int16([[-19661]])])
def test_another_depth_goes_by_its_declared_range(array):
    with pytest.warns(ImageFileWarning, match="not by the fit's scale"):
        assert ImageScale(100, 1100).applied_to(PLAIN)(image_of(array)).mean() == pytest.approx(0.2)


def test_a_function_without_a_description_gets_the_scaled_picture_with_a_warning():
    scaled = ImageScale(0, 1000).applied_to(lambda image: PLAIN(image))
    with pytest.warns(ImageFileWarning, match="rounded to 8 bits"):
        assert scaled(image_of(np.uint16([[200]]))).mean() == pytest.approx(0.2)


def test_a_scorer_from_before_scales_reads_as_it_did():
    counts = frames(0, 4000, "u2", 1)[0]
    for dtype in ("u2", "i2", "i4"):
        assert np.array_equal(np.asarray(HIGH_BYTE.picture(image_of(counts.astype(dtype))))[..., 0], counts >> 8)
    stretched = HIGH_BYTE.picture(read_image(io.BytesIO(b"P5 1 1 1000\n\x01\xf4")))
    assert stretched.getpixel((0, 0)) == (128, 128, 128)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert HIGH_BYTE.applied_to(PLAIN)(image_of(np.float64([[0.2]]))).mean() == pytest.approx(0.2)
