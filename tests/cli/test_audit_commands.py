"""`trajkern audit`, and the page of `trajkern score`, which is also opened in a real browser."""

import csv
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

HOSTILE = ["<img src=x onerror=alert(1)>{{ 7 * 7 }}.png", "\"'><script>alert(2)<&lt;模型.png"]
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


def rows(path="found/audit.csv"):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def contents(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in Path(folder).rglob("*") if path.is_file()}


def plant(folder):
    """Adds a stray, a copy, and a green image among the blue ones."""
    noise = np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8)
    Image.fromarray(noise).save(Path(folder, "blue", HOSTILE[0]))
    shutil.copy(f"{folder}/blue/1.png", Path(folder, "blue", os.fsdecode(b"copy\xff.png")))
    Path(folder, "grün, hell/2.png").rename(Path(folder, "blue", HOSTILE[1]))


def vectors(count, seed=0):
    random, labels = np.random.default_rng(seed), np.arange(count) % 3
    return (8 * np.eye(3, 6)[labels] + random.normal(size=(count, 6))).astype(np.float32), labels


def test_a_folder(run):
    plant("train")
    shutil.copy("train/blue/3.png", "test/blue/leak.png")
    Path("train/blue/broken.png").write_text("no image")
    before = contents("train")
    status, out, err = run("audit train --model model --out found --against test")

    table = {row["path"]: row for row in rows()}
    assert (status, "cannot read train/blue/broken.png" in err, contents("train") == before) == (3, True, True)
    assert ("Classes (3): =red, blue, grün, hell\n" in out, "Rows: 122\n" in out) == (True, True)
    assert min(table, key=lambda path: float(table[path]["score"])) == f"train/blue/{HOSTILE[0]}"
    assert table[f"train/blue/{HOSTILE[0]}"]["is_outlier"] == "True"
    assert table["train/blue/copy\\udcff.png"]["duplicate_of"] == "train/blue/1.png"
    wrong = {path: row["suggested_label"] for path, row in table.items() if row["is_mislabelled"] == "True"}
    assert wrong == {f"train/blue/{HOSTILE[1]}": "grün, hell"}
    assert table["train/blue/3.png"]["duplicate_in_other"] == "test/blue/leak.png"


def test_a_folder_without_classes(run):
    assert run("audit test --model model --out found --no-labels --layers layer1 layer2")[0] == 0
    shutil.copy("test/blue/0.png", "test/loose.png")
    status, _, err = run("audit test --model model --out found")
    assert (status, "loose.png is in no class folder" in err, {row["label"] for row in rows()}) == (0, True, {""})
    assert "no label is checked" in Path("found/report.html").read_text("utf-8")


def test_vectors(run):
    values, labels = vectors(300)
    values[5], values[9], labels[12] = 40, values[0], 1
    np.savez("set.npz", vectors=values, labels=np.array(["a", "b", "c"])[labels], names=[f"n{i}" for i in range(300)])
    np.save("other.npy", values[100:120])
    assert run("audit set.npz --out found --against other.npy")[0] == 0
    table = rows()
    assert list(table[0]) == [
        *("index", "name", "score", "is_outlier", "duplicate_of", "label", "suggested_label", "is_mislabelled"),
        *("label_score", "duplicate_in_other"),
    ]
    assert (table[5]["is_outlier"], table[9]["duplicate_of"], table[12]["suggested_label"]) == ("True", "0", "a")
    assert [row["duplicate_in_other"] for row in table[99:102]] == ["", "0", "1"]
    assert "n12 (row 12)" in Path("found/report.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("audit train --out found", "required: --model"),
        ("audit train --model model --out scorer", "--out takes a folder"),
        ("audit train --model model --out found --against v.npy", "--against must be images"),
        ("audit v.npy --model model --out found", "leave out --model"),
        ("audit v.npy --out found --labels v.npy --no-labels", "contradicts"),
        ("audit empty.npy --out found", "has no rows"),
        ("audit v.npy --out linked", "it is one of the inputs"),
        ("score scorer test --out a --report a", "must be two files"),
        ("score scorer test --out a --report scorer", "it is one of the inputs"),
        ("score scorer test --out a --false-discovery-rate 5", "between 0 and 1"),
    ],
)
def test_refusals(run, line, message):
    np.save("v.npy", vectors(30)[0])
    np.save("empty.npy", vectors(0)[0])
    Path("linked").mkdir()
    Path("linked/audit.csv").symlink_to("../v.npy")
    status, _, err = run(line)
    assert (status in (1, 2), message in err) == (True, True), err


def test_scoring_the_fitted_images_points_to_audit(run):
    assert run("fit train --model model --detector knn --out knn")[0] == 0
    _, _, err = run("score knn train --out a.csv --report a.html")
    assert (err.count("trajkern audit"), "96 of these 120 images are among" in err) == (1, True)
    assert "trajkern audit" in Path("a.html").read_text("utf-8")
    assert run("score scorer train --out a.csv")[2].count("trajkern audit") == 1  # known by their features alone
    assert "audit" not in run("score scorer test --out a.csv")[2]


def test_scoring_vectors(run):
    np.save("fitted.npy", vectors(1500)[0])
    new = vectors(200, seed=1)[0]
    new[:30] += 30
    new[30] = np.nan
    np.save("new.npy", new)
    assert run("fit fitted.npy --out file")[0] == 0
    assert run("score file fitted.npy --out a.csv")[2].count("trajkern audit") == 1
    status, out, err = run("score file new.npy --out a.csv --report a.html --false-discovery-rate 0.1")
    assert (status, "audit" in err, "Discoveries at a false discovery rate of 10%" in out) == (0, False, True)
    assert "with a standard error of up to 9.1 points" in out  # of 200 inputs and 300 samples
    found = [row["is_discovery"] == "True" for row in rows("a.csv")]
    assert (all(found[:31]), sum(found) < 42) == (True, True)
    page = Path("a.html").read_text("utf-8")
    assert (page.count("<figure>"), "since their score is −∞: 1" in page) == (1 + 23 * 4, True)

    np.save("l.npy", vectors(1500)[1])
    assert run("fit fitted.npy --labels l.npy --detector mds --out file")[0] == 0
    assert run("score file new.npy --out a.csv --report a.html")[0] == 0
    assert "No nearest known ones can be shown" in Path("a.html").read_text("utf-8")


def test_a_page_is_small_for_any_data(run):
    values, labels = vectors(3000)
    values[1000:2000], values[2000:2500], labels[::7] = values[:1000], values[0], 0
    np.savez("set.npz", vectors=values, labels=labels, names=[f"{150 * 'long'}{i}" for i in range(3000)])
    assert run("audit set.npz --out found --against set.npz")[0] == 0
    assert Path("found/report.html").stat().st_size < 100_000


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_in_a_browser(run):
    from playwright.sync_api import sync_playwright

    assert run("fit train --model model --out file")[0] == 0
    plant("test")
    Path("train/=red").rename("moved")
    assert run("audit test --model model --out found")[0] == 0
    assert run("score file test --out scores.csv --report scores.html")[0] == 0
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET).new_page(offline=True)
        events = []
        for event in ("dialog", "pageerror", "console", "request"):
            page.on(event, lambda what: events.append(getattr(what, "url", what)))
        addresses = [Path(name).resolve().as_uri() for name in ("scores.html", "found/report.html")]

        def names(section):
            return page.locator(f"#{section} .strip").first.locator("figcaption span").all_inner_texts()

        for address, table, flag in zip(addresses, (rows("scores.csv"), rows()), ("is_ood", "is_outlier"), strict=True):
            page.goto(address)
            assert (names("unusual")[0], len(names("unusual"))) == (f"test/blue/{HOSTILE[0]}", 4)
            assert set(page.evaluate("[...document.images].map(image => image.naturalWidth)")) == {32}
            bars = page.locator("svg g").evaluate_all("bars => bars.map(g => [+g.dataset.count, +g.dataset.flagged])")
            assert np.sum(bars, 0).tolist() == [len(table), sum(row[flag] == "True" for row in table)]
            assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
            has_moved = address == addresses[0]
            assert (page.locator("#missing").count(), page.locator(".missing").count() > 0) == (has_moved, has_moved)
        assert {"test/blue/1.png", "test/blue/copy\\udcff.png"} <= set(
            page.locator("#duplicates span").all_inner_texts()
        )
        assert names("labels")[0] == f"test/blue/{HOSTILE[1]}"
        assert page.locator("#labels .strip p").first.inner_text() == "Suggested: grün, hell"
        assert events == addresses


def test_two_files_of_different_widths_are_named(run):
    np.save("wide.npy", np.eye(20))
    np.save("narrow.npy", np.eye(3))
    error = run("audit wide.npy --against narrow.npy --out found")[2]
    assert "narrow.npy has vectors of 3 columns, but wide.npy has 20" in error
