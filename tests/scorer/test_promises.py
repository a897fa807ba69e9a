"""`confidence` and `per_class`: what they guarantee, what they refuse, and that every way of scoring follows them."""

import math
import warnings

import numpy as np
import pytest
import torch
from blobs import NAMES, PROBES, BlobNet, blobs
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from trajkern import Activations, Scorer, storage
from trajkern.cli import main
from trajkern.detectors.framework.serialise import restore_detector
from trajkern.errors import CalibrationError, CalibrationWarning, FileFormatError, MissingInputError
from trajkern.pipeline.calibration import Calibration
from trajkern.pipeline.class_calibration import ClassCalibration
from trajkern.pipeline.promise import samples_needed

pytestmark = pytest.mark.filterwarnings("ignore::trajkern.errors.SmallDataWarning")

BOTH = {"confidence": 0.8, "per_class": True}


def judge(calibration, scores, columns=None, rate=0.1):
    logits = None if columns is None else nn.functional.one_hot(columns, len(calibration.counts)).float()
    return calibration.judge(scores, torch.zeros(len(scores), 1), logits, rate)[1:]


def at_least(k, n, chance):
    return sum(math.comb(n, i) * chance**i * (1 - chance) ** (n - i) for i in range(k, n + 1))


def mixed(count, seed, classes=range(6), **options):
    """Class 0 is twice as wide as the others."""
    (rows, labels), (wide, _) = (blobs(classes, count, seed, spread=each, **options)[0] for each in (1, 2))
    return [(wide.where(torch.as_tensor(labels == (NAMES[0] if options else 0))[:, None], rows), labels)]


def fitted(detector="knn", model=None, **options):
    return Scorer(model or BlobNet(), detector, 0.1, **BOTH | options).fit(mixed(300, 0), mixed(600, 1))


def assert_same(ours, theirs):
    assert torch.equal(ours.p_value, theirs.p_value)
    assert torch.equal(ours.is_ood, theirs.is_ood)


def assert_ranks_within_class(scorer, rows):
    """`rows` are the calibration samples."""
    known, out = scorer(rows), scorer(PROBES)
    same = torch.as_tensor(np.asarray(out.label)[:, None] == np.asarray(known.label))
    expected = (1 + (same & (known.score <= out.score[:, None])).sum(1)).double() / (1 + same.sum(1))
    torch.testing.assert_close(out.p_value, expected)


@pytest.mark.parametrize("count", [45, 46, 77, 500])
@pytest.mark.parametrize(("rate", "confidence"), [(0.05, 0.9), (0.2, 0.999), (0.1, 0.75)])
def test_the_threshold_is_the_highest_that_holds_with_that_probability(count, rate, confidence):
    p_values, flags = judge(
        Calibration(torch.arange(count).float(), confidence), torch.arange(count + 1) - 0.5, rate=rate
    )
    k = int(flags.sum())
    assert at_least(k, count, rate) >= confidence > at_least(k + 1, count, rate)
    assert torch.equal(flags, p_values <= rate)
    assert (p_values.diff() > 0).all()
    assert p_values[-1] == 1


def test_a_low_confidence_never_weakens_the_promise_on_average():
    scores = torch.arange(100.0)
    assert torch.equal(judge(Calibration(scores, 0.1), scores)[0], Calibration(scores).p_value(scores))


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.floats(0.002, 0.9), st.floats(0.01, 0.999999))
def test_samples_needed_is_the_fewest_that_can_raise_an_alarm(rate, confidence):
    def can_alarm(count):
        return count and judge(Calibration(torch.zeros(count), confidence), -torch.ones(1), rate=rate)[1].item()

    assert can_alarm(needed := samples_needed(rate, confidence))
    assert not can_alarm(needed - 1)


def test_the_rate_holds_for_all_classes_at_once_as_often_as_promised():
    """Each class is uniform on its own interval, so a threshold's true rate is known."""
    random, grid = torch.Generator().manual_seed(0), (torch.arange(400) + 0.5) / 400
    columns, grid_columns = torch.arange(3).repeat(150), torch.arange(3).repeat_interleave(400)
    held = []
    for _ in range(300):
        calibration = ClassCalibration(torch.rand(450, generator=random) + columns, columns, 3, 0.8)
        flags = judge(calibration, grid.repeat(3) + grid_columns, grid_columns)[1]
        held.append(bool((flags.view(3, -1).sum(1) <= 40).all()))
    assert 0.78 < np.mean(held) < 0.92


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.integers(0, 10**6), st.integers(1, 5), st.integers(1, 60), st.sampled_from([0.02, 0.1, 0.3]))
def test_p_values_by_class_are_those_of_the_definition(seed, classes, count, rate):
    """Scores tie, logits tie, and some classes have few samples or none."""
    random = torch.Generator().manual_seed(seed)
    known, scores = (torch.randint(-6, 6, (size,), generator=random).float() for size in (count, 30))
    columns, logits = (
        torch.randint(classes, (count,), generator=random),
        torch.randint(2, (30, classes), generator=random),
    )
    scores[0] = -math.inf
    same, below = logits.argmax(1)[:, None] == columns, known <= scores[:, None]
    own, whole = (1 + (same & below).sum(1)).double() / (1 + same.sum(1)), (1 + below.sum(1)).double() / (1 + count)
    expected = own.minimum(whole).where((own > rate) & ~(same & below).any(1), own)
    calibration = ClassCalibration(known, columns, classes)
    _, p_values, flags = calibration.judge(scores, torch.zeros(30, 1), logits.float(), rate)
    assert torch.equal(p_values, expected)
    assert torch.equal(flags, expected <= rate)
    assert torch.equal(calibration.p_value_in_group(scores, logits), own)


@pytest.mark.filterwarnings("ignore::trajkern.errors.CalibrationWarning")
@pytest.mark.parametrize("val", [None, mixed(1200, 1)], ids=["held out", "val"])
def test_a_wide_class_no_longer_takes_the_false_alarms(val):
    def shares(**options):
        out = Scorer(BlobNet(), "mds", 0.1, **options).fit(mixed(3000, 0), val)(mixed(6000, 2)[0][0])
        return torch.stack([out.is_ood[out.label == label].float().mean() for label in range(6)])

    assert shares()[0] > 0.5
    assert 0.03 < shares(per_class=True).min() < shares(per_class=True).max() < 0.17


@pytest.mark.parametrize(
    ("model", "options"),
    [(BlobNet(), {}), (BlobNet(False), {}), (None, {}), (BlobNet(), {"fit_head": "path"})],
    ids=["own head", "fitted head", "vectors", "path head"],
)
def test_the_classes_are_those_of_the_scorers_labels(model, options):
    scorer = Scorer(model, "knn", 0.1, per_class=True, **options).fit(
        mixed(120, 0, named=True), val := mixed(180, 1, named=True)
    )
    assert_ranks_within_class(scorer, val[0][0])
    assert_ranks_within_class(scorer.calibrate([rows := mixed(150, 2)[0][0]]), rows)


def test_a_single_logit_predicts_two_classes():
    model = BlobNet()
    model.head, both = nn.Linear(40, 1), model.head
    model.head.weight.data, model.head.bias.data = (x.data[1:2] - x.data[:1] for x in (both.weight, both.bias))
    scorer = Scorer(model, "knn", 0.1, per_class=True).fit(mixed(80, 0, [0, 1]), val := mixed(60, 1, [0, 1]))
    assert set(scorer(PROBES).label.tolist()) == {0, 1}
    assert_ranks_within_class(scorer, val[0][0])


def test_a_class_with_few_samples_is_named_for_as_long_as_it_has_too_few(tmp_path):
    val = [*blobs(range(5), 150, 1, named=True), *blobs([5], 6, 2, named=True)]
    with pytest.warns(CalibrationWarning, match=r"at least 9 .* 1 of the 6 classes \('oak' has 6\)"):
        scorer = Scorer(None, "mds", 0.1, per_class=True).fit(blobs(range(6), 600, 0, named=True), val)
    out = scorer(blobs([5], 50, 3, spread=3)[0][0])
    assert out.is_ood[out.label == "oak"].all()
    scorer.save(tmp_path / "file")
    assert "'oak' has 6" in Scorer.load(tmp_path / "file").cautions[0]
    assert "beware" in repr(scorer)
    scorer.false_alarm_rate = 0.2
    assert not scorer.cautions
    with pytest.warns(CalibrationWarning, match="at least 19 "):
        scorer.false_alarm_rate = 0.05
    with pytest.raises(CalibrationError, match=r"at least 99 .* 594 or more for these 6, but there are 156"):
        scorer.false_alarm_rate = 0.01
    assert scorer.false_alarm_rate == 0.05


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"confidence": 0.9}, "with 90% confidence needs at least 45 calibration samples, but there are 42"),
        ({"per_class": True}, "at least 19 calibration samples in each class, so 114 or more for these 6"),
        ({"confidence": 0.9, "per_class": True}, "at least 79 calibration samples in each class"),
    ],
)
def test_too_small_a_val_is_refused_before_train_is_read(options, message):
    train = iter(blobs(range(6), 300, 0))
    with pytest.raises(CalibrationError, match=message):
        Scorer(BlobNet(), **options).fit(train, blobs(range(6), 42, 1))
    assert len(list(train)) == 1


def test_more_is_held_out_where_the_promise_needs_it():
    train = blobs(range(6), 480, 0)
    sizes = [Scorer(None, "knn", **options).fit(train).calibration_size for options in ({}, {"per_class": True})]
    assert sizes == [96, 228]
    assert Scorer(None, "knn", 0.01, confidence=0.9).fit(train).calibration_size == 230
    with pytest.raises(CalibrationError, match="at least 299 "):
        Scorer(None, "knn", 0.01, confidence=0.95).fit(train)


@pytest.mark.filterwarnings("ignore::trajkern.errors.CalibrationWarning")
def test_per_class_needs_predictions():
    train = iter([PROBES.repeat(200, 1), PROBES])
    with pytest.raises(MissingInputError, match="per_class"):
        Scorer(BlobNet(False), per_class=True).fit(train)
    assert len(list(train)) == 1
    rows = blobs(range(6), 600, 0)[0][0]
    scorer = Scorer(None, "knn", 0.2, per_class=True).fit(Activations(rows, BlobNet()(rows).detach()))
    with pytest.raises(MissingInputError, match="logits"):
        scorer(rows)


@pytest.mark.parametrize(
    "options", [{"confidence": each} for each in (0, 1, 90, "0.9", math.nan, True)] + [{"per_class": "no"}]
)
def test_bad_settings_are_refused(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        Scorer(None, **options)


def test_duplicates_among_the_samples_void_the_confidence():
    scorer = Scorer(None, "knn", confidence=0.9).fit(blobs(range(6), 300, 0), val := blobs(range(6), 100, 1))
    assert not scorer.cautions
    with pytest.warns(CalibrationWarning, match="less than 90% confidence"):
        scorer.calibrate(3 * val)
    assert not scorer.calibrate(val).cautions


@pytest.mark.filterwarnings("ignore::trajkern.errors.CalibrationWarning")
@pytest.mark.parametrize("options", [{"confidence": 0.99}, {"per_class": True}])
def test_a_val_of_few_distinct_rows_can_still_be_divided(options):
    scorer = Scorer(BlobNet(), **options).fit(blobs(range(6), 300, 0), 8 * blobs(range(6), 60, 1))
    assert scorer.calibration_size >= 240


@pytest.mark.parametrize("detector", ["msp", "default"])
def test_confidence_alone_survives_an_update(detector):
    scorer = fitted(detector, per_class=False, fit_head=False).partial_fit(mixed(100, 2), mixed(200, 3))
    assert not scorer.cautions
    plain = Calibration(scorer.calibration_scores).p_value((out := scorer(PROBES)).score)
    assert (out.p_value > plain)[plain < 0.5].all()


def test_the_rate_and_the_confidence_can_change_after_the_fit():
    scorer = fitted(confidence=None)
    scorer(PROBES)
    scorer.false_alarm_rate, scorer.confidence = 0.2, 0.8
    assert_same(scorer(PROBES), Scorer(BlobNet(), "knn", 0.2, **BOTH).fit(mixed(300, 0), mixed(600, 1))(PROBES))
    with pytest.raises(CalibrationError, match="confidence needs"):
        scorer.confidence = 1 - 1e-12
    with pytest.raises(CalibrationError, match="pass more"):
        scorer.calibrate(mixed(60, 2), confidence=0.95)
    assert scorer.confidence == 0.8
    assert scorer.calibrate(mixed(600, 2), confidence=0.95).confidence == 0.95
    assert "false_alarm_rate=0.2, confidence=0.95, per_class=True" in repr(scorer)
    assert "for all at once" in " ".join(repr(scorer).split())


@pytest.mark.parametrize("detector", ["default", "knn", "msp"])
@pytest.mark.parametrize("has_head", [True, False])
def test_a_saved_scorer_learns_new_classes_and_calibrates_each(detector, has_head, tmp_path):
    scorer = Scorer(BlobNet(has_head), detector, 0.1, **BOTH).fit(mixed(300, 0), mixed(600, 1))
    scorer.save(tmp_path / "file")
    loaded = Scorer.load(tmp_path / "file", BlobNet(has_head))
    assert repr(loaded) == repr(scorer)
    assert_same(loaded(PROBES), scorer(PROBES))
    loaded.partial_fit(blobs([6, 7], 100, 2), blobs([6, 7], 200, 3)).partial_fit(
        mixed(80, 4, range(8)), mixed(160, 5, range(8))
    )
    assert (loaded.confidence, loaded.per_class, loaded.cautions) == (0.8, True, ())
    out = loaded(mixed(4000, 6, range(8))[0][0])
    assert all(0 < out.is_ood[out.label == label].float().mean() < 0.13 for label in range(8))


@pytest.mark.parametrize("options", [{"confidence": None}, {"per_class": False}, {"precision": "float32"}])
def test_a_reader_that_does_not_know_the_promise_refuses_the_file(options, tmp_path):
    (scorer := fitted(**options)).save(tmp_path / "file")
    assert repr(Scorer.load(tmp_path / "file", BlobNet())) == repr(scorer)
    with pytest.raises(FileFormatError, match="upgrade"), storage.read(tmp_path / "file") as (description, tensors):
        restore_detector(description["detector"], tensors)


@pytest.mark.parametrize("damage", [lambda x: x + 1, lambda x: x - 1, lambda x: x[1:], torch.Tensor.float])
def test_damaged_classes_are_refused(damage, tmp_path):
    fitted().save(tmp_path / "file")
    with storage.read(tmp_path / "file") as (description, tensors):
        changed = tensors | {"calibration.columns": damage(tensors["calibration.columns"])}
    storage.write(tmp_path / "damaged", description, changed, {})
    with pytest.raises(FileFormatError, match="one of 6 classes"):
        Scorer.load(tmp_path / "damaged", BlobNet())


@pytest.fixture(scope="module", params=[False, True], ids=["confidence", "both"])
def served(request):
    """Class 5 has too few samples. The inputs have outliers of every class, and a NaN."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", CalibrationWarning)
        scorer = Scorer(BlobNet(), "mds", 0.1, confidence=0.8, per_class=request.param)
        scorer.fit(blobs(range(6), 300, 0), [*blobs(range(5), 300, 1), *blobs([5], 4, 2)])
    rows = torch.cat([blobs(range(6), 24, 3)[0][0], blobs(range(6), 12, 4, spread=2)[0][0], PROBES[:1] * math.nan])
    assert 12 < scorer(rows).is_ood.sum() < 24
    return scorer, rows


def test_an_explanation_agrees():
    scorer = fitted()
    assert [scorer.explain(row).p_value for row in PROBES[:6]] == scorer(PROBES[:6]).p_value.tolist()


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_compiled_call_agrees(served, backend):
    scorer, rows = served
    assert_same(torch.compile(scorer, backend=backend)(rows), scorer(rows))


def test_exported_programs_agree(served, tmp_path):
    scorer, rows = served
    expected, out = scorer(rows), scorer.export(rows[:2]).module()(rows)
    assert torch.equal(out["p_value"], expected.p_value)
    assert torch.equal(out["is_ood"], expected.is_ood)
    if scorer.per_class and torch.__version__ >= "2.8":
        runtime = pytest.importorskip("onnxruntime")
        scorer.export_onnx(rows[:2], tmp_path / "file.onnx")
        session = runtime.InferenceSession(tmp_path / "file.onnx")
        p_values, flags = session.run(["p_value", "is_ood"], {"images": rows.numpy()})
        assert (p_values.tolist(), flags.tolist()) == (expected.p_value.tolist(), expected.is_ood.tolist())


@pytest.mark.gpu
def test_a_gpu_agrees(served):
    scorer, rows = served
    expected = scorer(rows)
    try:
        out = scorer.to("cuda")(rows)
        assert torch.equal(out.p_value.cpu(), expected.p_value)
        assert torch.equal(out.is_ood.cpu(), expected.is_ood)
        assert torch.equal(scorer.discoveries(out, 0.3), scorer.discoveries(expected, 0.3))
    finally:
        scorer.to("cpu")


def test_the_command_line_sets_and_keeps_both(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, (rows, labels) in zip("abc", (blobs(range(3), 900, seed)[0] for seed in range(3)), strict=True):
        np.savez(name, vectors=rows.numpy(), labels=labels.numpy())
    for command, confidence in {
        "fit a.npz --out file --detector mds --confidence 0.8 --per-class": 0.8,
        "update file b.npz": 0.8,
        "calibrate file c.npz": 0.8,
        "calibrate file c.npz --confidence 0.95": 0.95,
    }.items():
        assert main(command.split()) == 0
        assert f"5% for each predicted class with {confidence:.0%} confidence" in capsys.readouterr().out
        assert (Scorer.load("file").confidence, Scorer.load("file").per_class) == (confidence, True)
