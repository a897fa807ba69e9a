import shutil

import pytest
from samples import write_images, write_model

from trajkern.cli import main


@pytest.fixture(scope="session")
def prepared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prepared")
    write_images(folder / "train", 40, seed=0)
    write_images(folder / "test", 15, seed=1)
    write_model(folder / "model", seed=0)
    assert main(["fit", f"{folder}/train", "--model", f"{folder}/model", "--out", f"{folder}/scorer"]) == 0
    return folder


@pytest.fixture
def run(prepared, tmp_path, monkeypatch, capsys):
    """Runs a command line in a copy of the prepared folder, and returns (status, stdout, stderr)."""
    shutil.copytree(prepared, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)

    def command(line):
        try:
            status = main(line.split())
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return command
