"""An image reads the same however it was stored, and a bad one is named."""

import io
import random
import threading
import weakref

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from trajkern.data import ImageBatches, UnreadableImageError, read_image

COLOUR = np.random.default_rng(0).integers(256, size=(12, 20, 3), dtype=np.uint8)
GREY = COLOUR[..., 0]
DEEP_GREY = GREY.astype(np.uint16) * 257


def stored(folder, image, name, **options):
    image.save(folder / name, **options)
    return np.asarray(read_image(folder / name))


@pytest.mark.parametrize("suffix", ["png", "tiff", "bmp", "webp"])
@pytest.mark.parametrize("mode", ["RGB", "RGBA"])
def test_lossless_colour(tmp_path, suffix, mode):
    assert np.array_equal(stored(tmp_path, Image.fromarray(COLOUR).convert(mode), f"a.{suffix}", lossless=True), COLOUR)


@pytest.mark.parametrize(
    ("levels", "suffix"),
    [
        (GREY, "png"),
        (np.dstack([GREY, np.full_like(GREY, 255)]), "png"),
        (DEEP_GREY, "png"),
        (DEEP_GREY, "tiff"),
        (GREY.astype(np.uint16) * 256, "png"),
        (DEEP_GREY.astype(">u2"), "tiff"),
        (DEEP_GREY.astype(np.int32), "pgm"),
        (GREY.astype(np.float32) / 255, "tiff"),
    ],
)
def test_grey_of_any_depth(tmp_path, levels, suffix):
    assert np.array_equal(stored(tmp_path, Image.fromarray(levels), f"a.{suffix}"), np.dstack([GREY] * 3))


@pytest.mark.parametrize("suffix", ["png", "gif"])
def test_palette(tmp_path, suffix):
    image = Image.fromarray(COLOUR).quantize(16)
    colours = np.reshape(image.getpalette(), (-1, 3))
    assert np.array_equal(stored(tmp_path, image, f"a.{suffix}"), colours[np.asarray(image)])


def test_transparent_pixels_are_white_whatever_colour_they_hide(tmp_path):
    opaque = GREY > 127
    image = Image.fromarray(np.dstack([COLOUR, opaque * np.uint8(255)]))
    assert np.array_equal(stored(tmp_path, image, "a.png"), np.where(opaque[..., None], COLOUR, 255))


@pytest.mark.parametrize("suffix", ["png", "tiff", "webp"])
@pytest.mark.parametrize(
    ("orientation", "pixels"),
    [(2, COLOUR[:, ::-1]), (3, COLOUR[::-1, ::-1]), (6, np.rot90(COLOUR)), (8, np.rot90(COLOUR, -1))],
)
def test_exif_orientation(tmp_path, suffix, orientation, pixels):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    assert np.array_equal(stored(tmp_path, Image.fromarray(pixels), f"a.{suffix}", exif=exif, lossless=True), COLOUR)


def test_a_transparent_level_of_16_bit_grey_is_white(tmp_path):
    pixels = stored(tmp_path, Image.fromarray(DEEP_GREY), "a.png", transparency=int(DEEP_GREY[0, 0]))
    assert np.array_equal(pixels[..., 0], np.where(GREY[0, 0] == GREY, 255, GREY))


def test_cmyk_jpeg(tmp_path):
    pixels = stored(tmp_path, Image.new("CMYK", (16, 16), (255, 128, 0, 0)), "a.jpg", quality=100)
    np.testing.assert_allclose(pixels[8, 8], (0, 127, 255), atol=2)


def test_the_content_decides_the_format(tmp_path):
    assert np.array_equal(stored(tmp_path, Image.fromarray(COLOUR), "a.jpg", format="PNG"), COLOUR)


@pytest.mark.parametrize(
    ("write", "reason"),
    [
        (lambda path: None, "No such file"),
        (lambda path: path.touch(), "not an image"),
        (lambda path: Image.new("RGB", (4, 4)).save(path, "EPS"), "not an image"),
        (lambda path: Image.new("L", (2000, 1)).save(path, "PNG"), "2000x1"),
        (lambda path: path.write_bytes(b"P5 50000 50000 255 "), "over the limit of .* megapixels"),
    ],
)
def test_a_bad_file_is_named_with_the_reason(tmp_path, write, reason):
    write(tmp_path / "bad.jpg")
    with pytest.raises(UnreadableImageError, match=f"bad.jpg: .*{reason}"):
        read_image(tmp_path / "bad.jpg")


def test_the_error_is_safe_to_log_whatever_the_name(tmp_path):
    with pytest.raises(UnreadableImageError, match=r"\\x1b\[2J grün caf\\udce9.png") as caught:
        read_image(tmp_path / "\x1b[2J grün caf\udce9.png")
    assert str(caught.value).isprintable()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("form", ["JPEG", "PNG", "TIFF", "BMP", "WEBP", "GIF"])
def test_a_damaged_file_is_read_or_refused_and_a_truncated_one_is_refused(tmp_path, form):
    buffer, path, draw = io.BytesIO(), tmp_path / "a.jpg", random.Random(0)
    Image.fromarray(COLOUR).save(buffer, form)
    whole = buffer.getvalue()
    for _ in range(30):
        damaged = bytearray(whole)
        damaged[draw.randrange(len(whole))] ^= 1 << draw.randrange(8)
        path.write_bytes(damaged)
        try:
            assert read_image(path).mode == "RGB"
        except UnreadableImageError:
            continue
    path.write_bytes(whole[: len(whole) * 9 // 10])
    with pytest.raises(UnreadableImageError):
        read_image(path)


def first_level(image):
    return torch.tensor(image.getpixel((0, 0))[:1])


@pytest.mark.parametrize("seed", range(8))
def test_batches_keep_images_labels_and_paths_together_around_broken_files(tmp_path, seed):
    draw = random.Random(seed)
    paths = [tmp_path / f"{level}.png" for level in range(12)]
    readable = sorted(draw.sample(range(12), draw.randint(1, 11)))
    for level in readable:
        Image.new("L", (2, 2), level).save(paths[level])

    errors = []
    batches = list(ImageBatches(paths, first_level, range(12), draw.randint(1, 5), errors.append))
    assert torch.cat([batch.inputs for batch in batches]).flatten().tolist() == readable
    assert [label for batch in batches for label in batch.labels] == readable
    assert [int(path.stem) for batch in batches for path in batch.paths] == readable
    assert len(errors) == 12 - len(readable)
    with pytest.raises(UnreadableImageError) as caught:
        list(ImageBatches(paths, first_level))
    assert "on_unreadable=" in caught.value.__notes__[0]


def test_the_limit_on_pixels_holds_where_pillows_is_off_and_a_lower_one_is_named(tmp_path, monkeypatch):
    (tmp_path / "a.pgm").write_bytes(b"P5 16000 16000 255 ")
    for setting, reason in {None: "250 megapixels", 10**6: "2 megapixels, which is twice PIL.Image.MAX_IMAGE"}.items():
        monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", setting)
        with pytest.raises(UnreadableImageError, match=f"over the limit of {reason}"):
            read_image(tmp_path / "a.pgm")


def test_an_error_does_not_keep_the_pixels(tmp_path, monkeypatch):
    Image.fromarray(COLOUR).save(path := tmp_path / "a.png")
    path.write_bytes(path.read_bytes()[:200])
    waiting = [Image.open(path)]
    image = weakref.ref(waiting[0])
    monkeypatch.setattr(Image, "open", lambda *_, **__: waiting.pop())
    with pytest.raises(UnreadableImageError) as caught:
        read_image(path)
    assert ("truncated" in str(caught.value), image()) == (True, None)


def test_threads_hold_no_more_pixels_together_than_one_image_may_have(tmp_path, monkeypatch):
    monkeypatch.setattr("trajkern.data.batches.MAX_PIXELS", 2 * GREY.size)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 6)
    Image.fromarray(GREY).save(tmp_path / "a.png")
    pairs, held = threading.Barrier(2, timeout=60), []

    def count_held(image):
        held.append(image)
        pairs.wait()
        threading.Event().wait(0.02)  # for a third thread to come in, if it could
        count = len(held)
        held.pop()
        return torch.tensor(count)

    (batch,) = ImageBatches(6 * [tmp_path / "a.png"], count_held)
    assert batch.inputs.max() == 2


def test_images_that_stay_of_different_sizes_are_explained(tmp_path):
    paths = [tmp_path / "a.png", tmp_path / "b.png"]
    for width, path in enumerate(paths, 1):
        Image.new("L", (width, 1)).save(path)
    with pytest.raises(ValueError, match="batch size of 1"):
        list(ImageBatches(paths, lambda image: torch.zeros(image.size)))
