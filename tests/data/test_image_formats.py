"""Every format gives the levels that were written, the right way up, and a file that holds every pixel is read."""

import io
import itertools
import pickle
import struct
import subprocess
import sys
import warnings
from unittest.mock import Mock

import numpy as np
import psutil
import pytest
import tifffile
from PIL import Image, ImageFile, ImageOps, PngImagePlugin

from trajkern.data import UnreadableImageError, find_images, read_image
from trajkern.data.levels import levels_of
from trajkern.data.masks import read_mask
from trajkern.errors import ImageFileWarning

imagecodecs, pillow_heif = pytest.importorskip("imagecodecs"), pytest.importorskip("pillow_heif")

COUNTS = np.random.default_rng(0).integers(1000, size=(18, 26, 3)).astype(np.uint16)
GREY = COUNTS[..., 0].copy()
BYTES = (COUNTS // 4).astype(np.uint8)


def written(write, *arguments, **options):
    write(file := io.BytesIO(), *arguments, **options)
    return file.getvalue()


def read(data):
    return read_image(io.BytesIO(data))


def assert_levels(data, expected, depth):
    levels = levels_of(image := read(data))
    assert (levels.depth, image.size) == (depth, expected.shape[1::-1])
    assert np.array_equal(levels.values, np.atleast_3d(expected))


def exif(orientation):
    tags = Image.Exif()
    tags[274] = orientation
    return tags


def shown(array, orientation):
    """By way of Pillow's own turning of the pixels' numbers."""
    numbers = Image.fromarray(np.arange(array[..., 0].size, dtype=np.int32).reshape(array.shape[:2]))
    numbers.info["exif"] = exif(orientation).tobytes()
    return array.reshape(-1, array.shape[2])[np.asarray(ImageOps.exif_transpose(numbers))]


@pytest.fixture
def without_extras(monkeypatch):
    for name in ("imagecodecs", "pillow_heif", "openjpeg"):
        monkeypatch.setitem(sys.modules, name, None)
    # tifffile has imported imagecodecs already, so this stands for its refusal.
    monkeypatch.setattr(tifffile.TiffPage, "asarray", Mock(side_effect=ValueError("requires 'imagecodecs'")))


@pytest.mark.parametrize("dtype", ["u2", "i2", "u4", "i4", "f2", "f4", "f8"])
@pytest.mark.parametrize("compression", [None, "zlib", "lzw"])
def test_tiff_of_any_type_and_layout(dtype, compression):
    depth = "float" if dtype[0] == "f" else np.dtype(dtype).name
    counts = (COUNTS.astype(int) - 500 * (dtype[0] != "u")).astype(dtype)
    for order in "<>":
        for tile in (None, (16, 16)):
            options = {"byteorder": order, "compression": compression, "tile": tile}
            assert_levels(written(tifffile.imwrite, counts[..., 0], **options), counts[..., 0], depth)
            assert_levels(written(tifffile.imwrite, counts, photometric="rgb", **options), counts, depth)
            planes = {"photometric": "rgb", "planarconfig": "separate", **options}
            assert_levels(written(tifffile.imwrite, counts.transpose(2, 0, 1), **planes), counts, depth)


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("bits", [10, 12, 14])
def test_packed_tiff(bits, order):
    rows = np.unpackbits(GREY.astype(">u2")[..., None].view("u1"), 2)[..., -bits:].reshape(len(GREY), -1)
    data = np.packbits(rows, 1).tobytes()
    tags = {256: GREY.shape[1], 257: len(GREY), 258: bits, 262: 1, 273: 8, 278: len(GREY), 279: len(data)}
    entries = b"".join(struct.pack(order + "HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    start = (b"II*\0" if order == "<" else b"MM\0*") + struct.pack(order + "I", 8 + len(data))
    file = start + data + struct.pack(order + "H", len(tags)) + entries + bytes(4)
    assert_levels(file, GREY, f"uint{bits}")
    if bits == 10:
        assert np.array_equal(np.asarray(read(file))[..., 0], np.rint(GREY / 1023 * 255))


@pytest.mark.parametrize("counts", [GREY, COUNTS], ids=["grey", "colour"])
def test_other_deep_formats(counts):
    assert_levels(imagecodecs.png_encode(counts), counts, "uint16")
    for bits in (10, 12):
        assert_levels(imagecodecs.jpeg2k_encode(counts, 0, bitspersample=bits), counts, f"uint{bits}")
        assert_levels(imagecodecs.avif_encode(counts, 100, bitspersample=bits, speed=10), counts, f"uint{bits}")
    for white, depth in {1023: "uint10", 65535: "uint16"}.items():
        binary, plain = counts.astype(">u2").tobytes(), " ".join(map(str, counts.ravel())).encode()
        for kind, body in {3 + counts.ndim: binary, counts.ndim: plain}.items():
            assert_levels(b"P%d 26 18 %d\n" % (kind, white) + body, counts, depth)


@pytest.mark.parametrize("colours", [1, 3])
def test_deep_transparency_is_white(colours):
    is_opaque = GREY > 500
    samples = np.dstack([COUNTS[..., :colours], is_opaque * np.uint16(65535)])
    tiff = {"photometric": "rgb" if colours == 3 else "minisblack"}
    files = [imagecodecs.png_encode(samples), written(tifffile.imwrite, samples, extrasamples=[2], **tiff)]
    files.append(written(tifffile.imwrite, samples * is_opaque[..., None], extrasamples=[1], **tiff))
    for data in files:
        expected = np.where(is_opaque[..., None], COUNTS[..., :colours] * 0.255, 255)
        np.testing.assert_allclose(np.dstack(list(levels_of(read(data)).planes(0, 1000))), expected, atol=1e-3)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_applies_in_every_format(orientation):
    expected, tag = shown(COUNTS, orientation), [(274, 3, 1, orientation)]
    for dtype, depth in {"u2": "uint16", "f8": "float"}.items():
        assert_levels(
            written(tifffile.imwrite, COUNTS.astype(dtype), photometric="rgb", extratags=tag), expected, depth
        )
        assert_levels(written(tifffile.imwrite, GREY.astype(dtype), extratags=tag), expected[..., 0], depth)
    assert_levels(written(Image.fromarray(GREY).save, "PNG", exif=exif(orientation)), expected[..., 0], "uint16")
    # HEVC pads to whole blocks, so this file has a crop as well.
    lossless = {"quality": -1, "chroma": 444, "matrix_coefficients": 0, "exif": exif(orientation).tobytes()}
    heic = written(pillow_heif.from_bytes("RGB;16", (25, 17), (COUNTS[:17, :25] << 6).tobytes()).save, **lossless)
    assert_levels(heic, shown(COUNTS[:17, :25], orientation), "uint10")


def with_properties(avif, *boxes):
    """Adds essential properties to the one item of a file from libavif, and moves its pixels along."""
    added = [struct.pack(">I", 4 + len(box)) + box for box in boxes]
    data, size = bytearray(avif), sum(map(len, added))

    def grow(place, by):
        struct.pack_into(">I", data, place, struct.unpack_from(">I", data, place)[0] + by)

    grow(data.index(b"iloc") + 18, size + len(boxes))
    for name, by in {
        b"meta": size + len(boxes),
        b"iprp": size + len(boxes),
        b"ipco": size,
        b"ipma": len(boxes),
    }.items():
        grow(data.index(name) - 4, by)
    links = data.index(b"ipma")
    count = data[links + 14]
    data[links + 14] += len(boxes)
    data[links + 15 + count : links + 15 + count] = bytes(0x81 + count + number for number in range(len(boxes)))
    data[links - 4 : links - 4] = b"".join(added)
    return bytes(data)


@pytest.mark.parametrize(("counts", "bits"), [(BYTES, 8), (COUNTS, 10)])
def test_an_avif_is_cropped_and_then_turned(counts, bits):
    plain = imagecodecs.avif_encode(counts, 100, bitspersample=bits, speed=10)
    crop = b"clap" + struct.pack(">8i", 10, 1, 8, 1, -4, 1, 1, 1)  # the size, and the offset from the centre
    assert_levels(with_properties(plain, crop), counts[6:14, 4:14], f"uint{bits}")
    assert_levels(with_properties(plain, crop, b"irot\x01"), np.rot90(counts[6:14, 4:14]), f"uint{bits}")


HEIC = written(pillow_heif.from_pillow(Image.fromarray(BYTES)).save, quality=-1, chroma=444, matrix_coefficients=0)
DEEP_AVIF = imagecodecs.avif_encode(COUNTS, 100, bitspersample=10, speed=10)
DEEP_JPEG_2000 = imagecodecs.jpeg2k_encode(COUNTS, 0, bitspersample=10)
DEEP_PNG, LZW = imagecodecs.png_encode(COUNTS), written(tifffile.imwrite, COUNTS, photometric="rgb", compression="lzw")
PRIVATE_TAG = [(65000, "s", 0, "a camera's own", True)]
TILED_LZW = written(
    tifffile.imwrite, COUNTS, photometric="rgb", compression="lzw", tile=(16, 16), extratags=PRIVATE_TAG
)


def test_heic_is_read_without_a_plug_in():
    assert np.array_equal(read(HEIC), BYTES)
    assert ".heic" not in Image.registered_extensions()


@pytest.mark.usefixtures("without_extras")
def test_a_missing_decoder_is_named_with_its_command():
    with pytest.raises(UnreadableImageError, match="pip install pillow-heif"):
        read(HEIC)
    with pytest.warns(ImageFileWarning, match="by Pillow alone, .* pip install pylibjpeg-openjpeg imagecodecs"):
        np.testing.assert_allclose(read(DEEP_JPEG_2000), COUNTS / 1023 * 255, atol=1.5)
    with pytest.warns(ImageFileWarning, match="by Pillow alone, .* pip install imagecodecs"):
        np.testing.assert_allclose(read(DEEP_AVIF), COUNTS / 1023 * 255, atol=1)
    assert_levels(DEEP_PNG, COUNTS, "uint16")
    assert_levels(LZW, COUNTS, "uint16")


@pytest.mark.slow
def test_tiff_without_imagecodecs_is_exact_or_names_the_command(tmp_path):
    kinds = ["u2", "i2", "u4", "i4", "f2", "f4", "f8"], "<>", ["lzw", "zlib", "zstd"], [False, True], [None, (16, 16)]
    for dtype, order, codec, predictor, tile in itertools.product(*kinds):
        options = {"byteorder": order, "compression": codec, "predictor": predictor, "tile": tile}
        layouts = [(GREY, "minisblack", None), (GREY, "miniswhite", None), (COUNTS, "rgb", "contig")]
        for counts, colours, planes in [*layouts, (COUNTS.transpose(2, 0, 1), "rgb", "separate")]:
            path = tmp_path / f"{codec} {colours} {planes} {dtype} {order == '<'} {predictor} {bool(tile)}.tif"
            tifffile.imwrite(path, counts.astype(dtype), photometric=colours, planarconfig=planes, **options)
    np.save(tmp_path / "counts.npy", COUNTS)
    program = """if True:
        import pathlib, sys, warnings, numpy as np
        sys.modules["imagecodecs"] = None
        from trajkern.data.images import read_image, levels_of
        warnings.simplefilter("error")
        for path in pathlib.Path(sys.argv[1]).glob("*.tif"):
            try:
                levels = levels_of(read_image(path))
            except OSError as error:
                assert "pip install imagecodecs" in str(error), error
                assert not path.name.startswith(("lzw rgb contig u2", "lzw minisblack None i")), error
                continue
            counts = np.load(path.with_name("counts.npy"))[..., : 3 if "rgb" in path.name else 1]
            assert np.array_equal(levels.values, counts), path
            assert levels.is_inverted == ("white" in path.name), path
    """
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True)


@pytest.mark.usefixtures("without_extras")
def test_libvips_leaves_no_thread_that_a_forked_worker_would_wait_for():
    before = {thread.id for thread in psutil.Process().threads()}
    assert_levels(DEEP_PNG, COUNTS, "uint16")
    assert_levels(LZW, COUNTS, "uint16")
    assert {thread.id for thread in psutil.Process().threads()} <= before


def test_a_cut_16_bit_file_is_refused():
    for whole in (DEEP_PNG, LZW, DEEP_AVIF, DEEP_JPEG_2000, b"P6 26 18 1023 " + COUNTS.astype(">u2").tobytes()):
        with pytest.raises(UnreadableImageError):
            read(whole[: len(whole) * 9 // 10])


@pytest.mark.usefixtures("without_extras")
def test_a_damaged_strip_or_tile_is_not_filled_with_black():
    for whole in (LZW, TILED_LZW):
        assert_levels(whole, COUNTS, "uint16")
        with pytest.raises(UnreadableImageError):
            read(whole[:-900] + 200 * b"\xff" + whole[-700:])


def test_a_header_that_only_pillow_takes_is_read_with_a_warning():
    with pytest.warns(ImageFileWarning, match="by Pillow alone"):
        assert read(b"P6 1 # one\n # pixel\n1 1023\n\3\xff\0\0\0\0").getpixel((0, 0)) == (255, 0, 0)


def test_a_note_that_looks_like_a_header_changes_no_depth():
    image = Image.fromarray(BYTES)
    avif = written(image.save, "AVIF", icc_profile=b"av1C\x81\x00\x60 clap", speed=10)
    assert np.array_equal(read(avif), Image.open(io.BytesIO(avif)))
    note = struct.pack(">I4s", 72, b"xml ") + b"\xff\x4f\xff\x51".ljust(64, b"\x0f")
    start = DEEP_JPEG_2000.index(b"jp2c") - 4
    assert_levels(DEEP_JPEG_2000[:start] + note + DEEP_JPEG_2000[start:], COUNTS, "uint10")


def test_a_deep_animation_is_read_in_8_bits_with_a_warning():
    frames = imagecodecs.avif_encode(np.stack([COUNTS, 1000 - COUNTS]), 100, bitspersample=10, speed=10)
    with pytest.warns(ImageFileWarning, match="animation of 10 bits"):
        np.testing.assert_allclose(read(frames), COUNTS / 1023 * 255, atol=1)


@pytest.mark.parametrize("kind", ["zTXt", "iTXt", "iCCP"])
@pytest.mark.parametrize("pixels", [BYTES, GREY])
def test_a_png_with_megabytes_of_notes(kind, pixels):
    info, limit = PngImagePlugin.PngInfo(), PngImagePlugin.MAX_TEXT_CHUNK
    (info.add_itxt if kind == "iTXt" else info.add_text)("workflow", 2_000_000 * "x", zip=True)
    notes = {"icc_profile": bytes(2_000_000)} if kind == "iCCP" else {"pnginfo": info}
    image = read(written(Image.fromarray(pixels).save, "PNG", exif=exif(6), **notes))
    found = image if pixels is BYTES else levels_of(image).values
    assert np.array_equal(found, shown(np.atleast_3d(pixels), 6))
    assert (limit, False) == (PngImagePlugin.MAX_TEXT_CHUNK, ImageFile.LOAD_TRUNCATED_IMAGES)


@pytest.mark.parametrize("options", [{}, {"restart_marker_blocks": 1}, {"progressive": True}, {"optimize": True}])
def test_a_cut_jpeg_is_the_whole_picture_or_is_refused(options):
    whole = written(Image.fromarray(BYTES).save, "JPEG", exif=exif(6), **options)
    expected = np.asarray(read(whole))
    assert np.array_equal(read(whole[:-1]), expected)
    assert np.array_equal(read(whole[:-2]), expected)
    for end in range(whole.index(b"\xff\xda"), len(whole)):
        try:
            found = read(whole[:end])
        except UnreadableImageError:
            continue
        assert np.array_equal(found, expected), end


def test_a_file_without_a_suffix_is_judged_by_its_content_and_other_files_are_named(tmp_path):
    images = {"a": written(Image.fromarray(BYTES).save, "JPEG"), "b": HEIC, "c": written(tifffile.imwrite, GREY / 9)}
    others = {"README": b"BMW parts", "raw.dng": images["c"]}
    for name, data in (images | others | {"Thumbs.db": b""}).items():
        (tmp_path / name).write_bytes(data)
    with pytest.warns(ImageFileWarning, match=r"passed over 2 files .*: README, raw\.dng$"):
        assert [path.name for path in find_images(tmp_path).paths] == list(images)
    assert find_images(tmp_path / "a").paths == [tmp_path / "a"]
    for number in range(9):
        (tmp_path / f"{number}.xml").touch()
    with pytest.warns(ImageFileWarning, match=r"11 files .*: 0\.xml and 8 more like it, README, raw\.dng$"):
        find_images(tmp_path)


@pytest.mark.parametrize("dtype", ["u1", "u2", "f8"])
def test_further_pages_are_mentioned(dtype):
    with pytest.warns(ImageFileWarning, match="several pages"):
        assert read(written(tifffile.imwrite, np.zeros((5, 6, 7), dtype))).size == (7, 6)


def test_rounding_to_8_bits_warns_only_when_it_happens_and_loses_much():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        image = pickle.loads(pickle.dumps(read(DEEP_PNG)))
        assert np.array_equal(read(imagecodecs.png_encode(COUNTS * 65)), COUNTS * 65 >> 8)
    assert np.array_equal(levels_of(image).values, COUNTS)
    with pytest.warns(ImageFileWarning, match="choose_scale"):
        assert np.array_equal(image, COUNTS >> 8)
    assert levels_of(image) is not None
    image.paste("red", (0, 0, 1, 1))
    assert levels_of(image) is None  # they no longer describe it


def test_a_16_bit_mask_of_ones(tmp_path):
    Image.fromarray((GREY > 500).astype(np.uint16)).save(tmp_path / "mask.png")
    assert np.array_equal(read_mask(tmp_path / "mask.png", GREY.shape), GREY > 500)
