"""Bars are for terminals. A log gets at most a line for each stage."""

import sys

import pytest

from trajkern.core import progress


@pytest.mark.parametrize("is_terminal", [False, True])
def test_only_a_terminal_gets_bars(is_terminal, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    monkeypatch.setattr(progress, "_DELAY_SECONDS", 0)
    with progress.stage_bar("Passes", 1200, " images", True) as bar:
        for _ in progress.progress_bar("Scoring", " batches", True, range(3)):
            bar.update(400)
    shown = capsys.readouterr().err
    assert ("\rPasses" in shown and "\rScoring" in shown) if is_terminal else shown == "Passes: 1,200 images\n"


def test_a_stage_that_is_empty_or_unwanted_is_silent(capsys):
    progress.stage_bar("Passes", 0, " images", True).close()
    progress.stage_bar("Passes", 5, " images", False).close()
    assert not capsys.readouterr().err


def test_transformers_bars_stay_out_of_a_log_and_come_back(capsys):
    logging = pytest.importorskip("transformers").logging
    was_enabled = logging.is_progress_bar_enabled()
    with progress.transformers_bars_on_terminal(logging):
        list(logging.tqdm(range(3)))
    assert not capsys.readouterr().err
    assert logging.is_progress_bar_enabled() == was_enabled
