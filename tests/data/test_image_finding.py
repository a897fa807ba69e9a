"""Listing folders and image lists."""

import os
import stat
from pathlib import Path
from types import SimpleNamespace

import pytest

from trajkern.data import find_images, open_images
from trajkern.data.files import match_spelling


def create(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    return [folder / name for name in names]


def test_a_folder_gives_its_images_in_sorted_order_with_their_classes(tmp_path):
    images = create(tmp_path, "a, b/deep/er/x.JPG", "a, b/y z.Png", "crème/é.webp", "crème/ü.TIFF")
    create(tmp_path, "crème/._é.webp", ".cache/x.jpg", "__MACOSX/a/x.jpg", "crème/@eaDir/x.jpg", "crème/Thumbs.db")
    found = find_images(tmp_path)
    assert found.paths == images
    assert found.classes() == ["a, b", "a, b", "crème", "crème"]


def test_what_macos_marks_as_hidden_is_passed_over(tmp_path, monkeypatch):
    image, cover, _ = create(tmp_path, "a.jpg", "Folder.jpg", "$Recycle.Bin/b.jpg")
    lstat, mark = Path.lstat, SimpleNamespace(st_flags=stat.UF_HIDDEN)
    monkeypatch.setattr(Path, "lstat", lambda path: mark if path == cover else lstat(path))
    assert find_images(tmp_path).paths == [image]


def test_a_class_is_the_same_however_its_accents_are_stored(tmp_path):
    create(tmp_path, "pe\u0302che/a.jpg", "poire/a.jpg", "p\u00eache/b.jpg")
    classes = find_images(tmp_path).classes()
    assert sorted(set(classes)) == ["pe\u0302che", "poire"]  # the order of ImageFolder, and so of a trained head
    assert match_spelling(["p\u00eache", "kiwi", 3], classes) == ["pe\u0302che", "kiwi", 3]


def test_a_flat_folder_and_a_single_image_have_no_classes(tmp_path):
    (image,) = create(tmp_path, "x.jpg")
    for source in (tmp_path, image):
        assert (find_images(source).paths, find_images(source).classes()) == ([image], None)


def test_an_image_outside_the_class_folders_is_named(tmp_path):
    create(tmp_path, "cat/x.jpg", "stray.jpg")
    with pytest.raises(ValueError, match=r"stray\.jpg is in no class folder"):
        find_images(tmp_path).classes()


@pytest.mark.skipif(os.name != "posix", reason="needs links and pipes")
def test_links_are_followed_but_not_around_a_loop_and_pipes_are_passed_over(tmp_path):
    create(tmp_path, "store/x.jpg", "data/notes.txt")
    (tmp_path / "data/cat").symlink_to(tmp_path / "store")
    (tmp_path / "store/back").symlink_to(tmp_path / "data")
    os.mkfifo(tmp_path / "store/pipe.jpg")
    with pytest.warns(UserWarning, match=r"pipe\.jpg, notes\.txt"):
        assert find_images(tmp_path / "data").paths == [tmp_path / "data/cat/x.jpg"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_list_keeps_its_order_as_windows_saves_it(tmp_path, encoding):
    dog, cat = create(tmp_path, "dog/é 1.jpg", "cat/a,b.jpg")
    (tmp_path / "list.txt").write_bytes(f'dog\\é 1.jpg\r\n\r\n"{cat}" \r\ndog/é 1.jpg\r\n'.encode(encoding))
    found = find_images(tmp_path / "list.txt")
    assert (found.paths, found.classes()) == ([dog, cat, dog], ["dog", "cat", "dog"])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("list.txt", b"a.jpg\ngone.jpg\n", r"gone\.jpg, named in .*list\.txt, does not exist"),
        ("list.txt", "é.jpg".encode("cp1252"), "save it as UTF-8"),
        ("list.txt", b"\n", "holds no images"),
        ("images.zip", b"", "not a folder, an image or a .txt list of images: unpack it first"),
    ],
)
def test_a_bad_source_is_explained(tmp_path, name, content, message):
    create(tmp_path, "a.jpg")
    (tmp_path / name).write_bytes(content)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        find_images(tmp_path / name)


def test_a_mistyped_folder_and_a_set_without_preprocessing_get_the_next_step(tmp_path):
    create(tmp_path, "messy/a.jpg")
    with pytest.raises(FileNotFoundError, match=r"mesy does not exist; did you mean '.*messy'\?"):
        find_images(tmp_path / "mesy")
    for name in ("other", "gone/messy"):
        with pytest.raises(FileNotFoundError, match=r"does not exist$"):
            find_images(tmp_path / name)
    with pytest.raises(TypeError, match=r"\.batches\(preprocess\)"):
        iter(open_images(tmp_path / "messy"))
