"""A scorer's precision holds in every way of running its model, and its file keeps it."""

import pytest
import torch
from tiny_net import TinyNet, batches, images

from trajkern import Scorer, storage
from trajkern.core.errors import FileFormatError
from trajkern.detectors.framework.serialise import restore_detector

PIXELS = images(20, seed=5)[0]


def fitted(precision=None, detector="knn"):
    return Scorer(TinyNet(), detector, precision=precision, fit_head=False).fit(batches(60), batches(30, 1))


@pytest.mark.parametrize("detector", ["knn", "odin"])
def test_it_is_autocast_around_the_fit_and_each_call(detector):
    with torch.autocast("cpu", torch.bfloat16):
        expected = fitted(None, detector)(PIXELS)
    out = fitted("bfloat16", detector)(PIXELS)
    torch.testing.assert_close([out.score, out.p_value], [expected.score, expected.p_value], rtol=0, atol=0)
    assert not torch.equal(out.score, fitted(None, detector)(PIXELS).score)


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_it_overrides_the_callers_autocast(precision):
    scorer = fitted(precision)
    with torch.autocast("cpu", torch.bfloat16):
        inside = scorer(PIXELS).score
    assert torch.equal(inside, scorer(PIXELS).score)


def test_a_file_keeps_it_through_updates_and_calibrations(tmp_path):
    scorer, path = fitted("bfloat16"), tmp_path / "scorer"
    scorer.save(path)
    for learn in (
        lambda each: each.partial_fit(batches(60, 2), batches(30, 3)),
        lambda each: each.calibrate(batches(40, 4)),
    ):
        learn(Scorer.load(path, TinyNet())).save(path)
        loaded = Scorer.load(path, TinyNet())
        assert loaded.precision == "bfloat16"
        assert torch.equal(loaded(PIXELS).p_value, learn(scorer)(PIXELS).p_value)
    assert "precision:   bfloat16" in repr(loaded)


def test_a_reader_that_does_not_know_it_refuses_the_file(tmp_path):
    fitted("bfloat16").save(tmp_path / "with")
    fitted().save(tmp_path / "without")
    with storage.read(tmp_path / "without") as (description, tensors):
        assert restore_detector(description["detector"], tensors).name == "knn"
    with (
        pytest.raises(FileFormatError, match=r"'autocast'.*upgrade"),
        storage.read(tmp_path / "with") as (description, tensors),
    ):
        restore_detector(description["detector"], tensors)


def test_repeated_inputs_get_the_margin_of_the_lower_precision():
    val = [(PIXELS[:1].repeat(30, 1, 1, 1), torch.zeros(30, dtype=torch.long))]
    scorers = [
        Scorer(TinyNet(), "knn", fit_head=False, precision=each).fit(batches(60), val) for each in (None, "bfloat16")
    ]
    margins = [each(PIXELS[:1]).score - each._state.calibration.scores.median() for each in scorers]
    assert margins[1] > 10 * margins[0] > 0


@pytest.mark.slow
def test_an_exported_program_has_it():
    scorer = fitted("bfloat16")
    torch.testing.assert_close(
        scorer.export(PIXELS).module()(PIXELS)["score"], scorer(PIXELS).score, rtol=1e-4, atol=1e-6
    )


@pytest.mark.parametrize(("model", "precision"), [(TinyNet(), "int8"), (TinyNet(), torch.bfloat16), (None, "bfloat16")])
def test_a_precision_that_cannot_apply_is_refused(model, precision):
    with pytest.raises(ValueError, match="precision"):
        Scorer(model, precision=precision)
