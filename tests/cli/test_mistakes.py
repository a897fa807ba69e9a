"""What the commands show to a new user, and what they say of that user's mistakes."""

from pathlib import Path


def test_training_images_are_shown_without_the_fitters_folders(run, prepared, monkeypatch):
    assert run("score scorer test/blue/0.png --out a.csv --report a.html")[0] == 0
    page = Path("a.html").read_text("utf-8")
    assert (prepared.name in page, page.count(str(Path(".../blue"))), page.count("data:image/jpeg")) == (False, 3, 4)
    monkeypatch.chdir(prepared)
    assert run("explain scorer test/blue/0.png --neighbours 3")[1].count(f"  {Path('train/blue')}") == 3
