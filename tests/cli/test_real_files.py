"""The program on files as cameras, editors and other systems leave them."""

import csv
import json
import re
import shutil
import struct
import subprocess
import sys
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pytest
import tiny_study
from PIL import ExifTags, Image

COLOUR = np.random.default_rng(0).integers(4, size=(30, 40, 3), dtype=np.uint8) * 77
GREY = COLOUR[..., 0]
OPAQUE = np.full_like(GREY, 255)
SIDEWAYS = b"Exif\0\0II*\0" + struct.pack("<IH HHII I", 8, 1, ExifTags.Base.Orientation, 3, 1, 6, 0)
# Its resolution is text, which Pillow reads but cannot write back.
SIDEWAYS_AND_ODD = b"Exif\0\0II*\0" + struct.pack("<IH HHII HHI4s I", 8, 2, 274, 3, 1, 6, 282, 2, 3, b"72", 0)


def deep(pixels):
    return pixels.astype(np.uint16) * 257


def deep_png(pixels, colour_type):
    """Pillow writes 16 bits for plain grey only."""
    header = struct.pack(">2I5B", *pixels.shape[1::-1], 16, colour_type, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in deep(pixels)))
    chunks = (b"IHDR" + header, b"IDAT" + rows, b"IEND")
    framed = (struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each)) for each in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def deep_tiff(planes, photometric):
    """Uncompressed, with a strip for each plane of (planes, height, width, channels)."""
    count, height, width, channels = planes.shape
    data, size = deep(planes).astype("<u2").tobytes(), 2 * planes[0].size
    strips = struct.pack(f"<{2 * count}I", *range(8, 8 + len(data), size), *count * [size])
    offsets, sizes = (8, size) if count == 1 else (8 + len(data), 8 + len(data) + 4 * count)
    tags = {256: width, 257: height, 258: 16, 262: photometric, 273: offsets, 277: count * channels, 279: sizes}
    tags[284] = 1 if count == 1 else 2
    entries = b"".join(struct.pack("<HHII", t, 4, count if t in (273, 279) else 1, value) for t, value in tags.items())
    start = b"II*\0" + struct.pack("<I", 8 + len(data) + len(strips))
    return start + data + strips + struct.pack("<H", len(tags)) + entries + bytes(4)


def save(name, image, **options):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(name, lossless=True, **options)


def rows():
    with open("scores.csv", newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_every_copy_scores_as_the_clean_one(run):
    colour, rgba = Image.fromarray(COLOUR), np.dstack([COLOUR, OPAQUE])
    for suffix in ("PNG", "Tiff", "bmp", "webp"):
        for name, image in {"plain": colour, "deep/er/é, 1": rgba, "palette": colour.quantize(64)}.items():
            save(f"new/colour/{name}.{suffix}", image)
        save(f"new/grey/plain.{suffix}", GREY)
    for suffix in ("png", "tiff", "webp"):
        for name, pixels in {"colour/rgb": COLOUR, "colour/rgba": rgba, "grey/grey": GREY}.items():
            save(f"new/{name} sideways.{suffix}", np.rot90(pixels), exif=SIDEWAYS)
    for suffix in ("png", "webp"):
        save(f"new/colour/damaged exif.{suffix}", colour, exif=b"Exif\0\0not a TIFF header")
        save(f"new/colour/odd exif.{suffix}", np.rot90(COLOUR), exif=SIDEWAYS_AND_ODD)
    save("new/colour/damaged profile.tif", colour.convert("CMYK"), icc_profile=50 * b"junk")
    Path("new/colour/48.png").write_bytes(deep_png(COLOUR, 2))
    Path("new/colour/64.png").write_bytes(deep_png(rgba, 6))
    Path("new/colour/48.tif").write_bytes(deep_tiff(COLOUR[None], 2))
    Path("new/colour/planes.tif").write_bytes(deep_tiff(COLOUR.transpose(2, 0, 1)[..., None], 2))
    save("new/grey/float.tif", GREY / np.float32(255))
    save("new/grey/rgb.png", np.dstack(3 * [GREY]))
    save("new/grey/16.png", deep(GREY))
    save("new/grey/16 big-endian.tif", deep(GREY).astype(">u2"))
    Path("new/grey/16 alpha.png").write_bytes(deep_png(np.dstack([GREY, OPAQUE]), 4))
    Path("new/grey/16 white is zero.tif").write_bytes(deep_tiff(255 - GREY[None, ..., None], 0))
    save("new/photo/plain.JPG", colour)
    save("new/photo/two frames.jpeg", colour, format="MPO", save_all=True, append_images=[colour.rotate(180)])
    save("new/ink/cmyk.jpg", Image.new("CMYK", (32, 32), (255, 128, 0, 0)), quality=100)
    save("new/ink/rgb.png", Image.new("RGB", (32, 32), (0, 127, 255)))
    count = len(list(Path("new").rglob("*.*")))
    for hidden in ("._plain.JPG", ".DS_Store", "Thumbs.db", "desktop.ini"):
        Path("new/photo", hidden).write_text("no image")

    status, _, err = run("score scorer new --out scores.csv --batch-size 1")
    assert (status, err, len(rows())) == (0, "", count)
    scores = {(Path(row["path"]).parts[1], row["score"]) for row in rows()}
    assert sorted(kind for kind, _ in scores) == ["colour", "grey", "ink", "photo"]


def test_what_cannot_be_read_rightly_is_named_and_the_rest_are_scored(run):
    Path("test/blue/cut.tif").write_bytes(deep_tiff(COLOUR[None], 2)[:1000])
    Path("test/blue/link.png").symlink_to("moved.png")
    status, _, err = run("score scorer test --out scores.csv")
    assert (status, len(rows())) == (3, 45)
    assert "cannot read test/blue/cut.tif" in err
    assert "link.png: No such file" in err


@pytest.mark.skipif(sys.platform != "linux", reason="needs a file system that takes any bytes")
def test_names_are_shown_as_plain_text(run, monkeypatch):
    monkeypatch.setattr("trajkern.study.running.main.write_report", lambda *_: None)  # slow, and tested in a browser
    name = "\x1b[2J$\\nope$\udce9"
    Path("train/blue").rename(f"train/{name}")
    Path(f"train/{name}/broken.png").touch()
    Path("=photos").mkdir()
    shutil.copy("test/blue/0.png", "=photos/a; =1+1.png")
    tiny_study.write(Path(), ('"yellow.npz"', '"train"'), ('"ebo", "knn", "mds", {', "]\n# {"))
    for line, status in {
        "fit train --model model --out new --detector knn": 3,
        "explain new test/blue/0.png --out why.png": 0,
        "study study.toml": 3,
    }.items():
        result = run(line)
        assert (result[0], "\x1b" in result[1] + result[2]) == (status, False)
        assert "\\x1b[2J$\\nope$\\udce9" in result[1] + result[2]
    assert run("score new =photos --out scores.csv")[0] == 0
    assert rows()[0]["path"] == "./=photos/a;' =1+1.png"


CAPPED = """
import contextlib, io, json, resource, sys, time
import torch
import trajkern.study
from trajkern.cli import main

# The caps are on top of what the imports take.
with open("/proc/self/status") as status:
    used = next(1024 * int(line.split()[1]) for line in status if line.startswith("VmData"))
torch.set_num_threads(1)  # each thread's stack counts as data
resource.setrlimit(resource.RLIMIT_DATA, 2 * [used + 400 * 10**6])
resource.setrlimit(resource.RLIMIT_CPU, 2 * [int(time.process_time()) + 30])
answers = {}
for line in sys.argv[1:]:
    with contextlib.redirect_stderr(io.StringIO()) as err:
        answers[line] = main([*line.split(), *(line.split()[0] != "report") * ["--device", "cpu"]]), err.getvalue()
print(json.dumps(answers))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's resource limits")
def test_past_a_limit_the_refusal_takes_little_memory_and_time(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("vast.pgm").write_bytes(b"P5 16000 16000 255 ")
    with zipfile.ZipFile("vast.npz", "w") as archive, archive.open("images.npy", "w") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "|u1", "fortran_order": False, "shape": 3 * (10**5,)})
    np.savez("strip.npz", images=np.zeros((1, 1, 10**5), np.uint8))
    expected = {
        "explain scorer vast.pgm": "vast.pgm: it is over the limit of 250 megapixels",
        "study /dev/zero": "over the limit of 1 MB",
        "report /dev/zero": "over the limit of 50 MB",
    }
    text, axis = tiny_study.write(Path()).read_text("utf-8"), list(range(1, 1000))
    for number, (old, new, message) in enumerate(
        [
            ("[id]", 10**6 * "#" + "\n[id]", "over the limit of 1 MB"),
            ("= 20", "= " + 10**5 * "[", "nested too deeply"),
            ("bootstrap", 10**5 * "a." + "a", "nested too deeply"),
            ("= 20", "= 10_000_000_000", "bootstrap: .* 100000"),
            ("resize = 8", "resize = 224224", "resize: .* 4096"),
            ("count = 10", "count = 10_000_000_000", "limit of 2,000,000 images"),
            ('"msp",', 10**4 * '"all",', "detectors: .* at most 1000"),
            ('"mds"', f'{{ name = "knn+trajectory", grid = {{ k = {axis}, hidden = {axis} }} }}', "10,000 points"),
            ("grey.npz", "vast.npz", "vast.npz is damaged, or too large"),
            ("grey.npz", "strip.npz", "strip.npz: .* one side is over 1000 times"),
        ]
    ):
        Path(f"{number}.toml").write_text(text.replace(old, new), "utf-8")
        expected[f"study {number}.toml"] = message

    result = subprocess.run([sys.executable, "-c", CAPPED, *expected], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    for line, (status, err) in json.loads(result.stdout).items():
        assert (status, bool(re.search(expected[line], err))) == (1, True), err
