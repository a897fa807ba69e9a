"""`Scorer.partial_fit` and `Scorer.calibrate`."""

import copy
import datetime
import pickle
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from blobs import NAMES, PROBES, BlobNet, assert_alike, bank_of, blobs
from editing import rewrite
from resnet20 import ResNet20
from safetensors.torch import load_file
from shared_data import DATA, needs_data
from tiny_net import TinyNet, batches

from trajkern import Scorer, metrics
from trajkern.errors import (
    CalibrationError,
    CalibrationWarning,
    FileFormatError,
    InputMismatchWarning,
    ModelMismatchError,
    NotUpdatableError,
    SmallDataWarning,
    UnsuitableDataWarning,
)


@pytest.fixture(autouse=True)
def warnings_are_errors():
    warnings.simplefilter("error", UserWarning)


OLD, NEW = [3, 4, 5], [0, 1, 2]


def reloaded(scorer, tmp_path, **options):
    scorer.save(tmp_path / "scorer", **options)
    return Scorer.load(tmp_path / "scorer", scorer.model, verify=True)


def flagged(scorer, data):
    return float(scorer(data[0]).is_ood.float().mean())


def calibration_labels(scorer):
    return scorer._state.pipeline.calibration.rows.labels


@pytest.mark.parametrize(
    ("name", "has_head", "named"),
    [
        ("default", True, False),
        ("default", True, True),
        ("default", False, True),
        ("knn", True, False),
        ("rmdspp", True, False),
        ("ebo", True, False),
        ("default+msp", True, False),
    ],
)
def test_new_classes_after_a_load_give_the_scorer_of_one_fit(name, has_head, named, tmp_path):
    model, (old, new) = BlobNet(has_head), (blobs(classes, 240, 0, named=named) for classes in (OLD, NEW))
    val = blobs(range(6), 120, 1, named=named)
    scorer = reloaded(Scorer(model, name).fit(old, val), tmp_path)
    assert scorer.partial_fit(new, val) is scorer
    assert_alike(scorer, Scorer(model, name).fit(old + new, val))
    assert scorer.head_fitted != has_head
    assert torch.equal(reloaded(scorer, tmp_path)(PROBES).score, scorer(PROBES).score)


@pytest.mark.parametrize("name", ["default", "knn", "msp", "nci", "default+ebo"])
@pytest.mark.parametrize("named", [pytest.param(False, marks=pytest.mark.slow), True])
def test_the_head_follows_classes_that_the_model_lacks(name, named, tmp_path):
    def data(classes, count, seed):
        return blobs(classes, count, seed, named=named)

    scorer = Scorer(BlobNet(), name).fit(data(range(6), 300, 0), data(range(6), 180, 1))
    assert not scorer.head_fitted
    for new in (7, 6):
        scorer = reloaded(scorer.partial_fit(data([new], 50, new), data([new], 30, 10 + new)), tmp_path)
    rows, labels = data(range(8), 400, 2)[0]
    assert scorer.classes.tolist() == (NAMES if named else list(range(8)))
    assert np.mean(np.asarray(scorer(rows).label) == np.asarray(labels)) > 0.98
    assert flagged(scorer, [rows]) < 0.13
    assert "fitted for 8 classes" in repr(scorer)


def test_a_logistic_head_and_its_columns_are_replaced_by_the_closed_form():
    old, new, val = blobs(OLD, 150, 0, named=True), blobs(NEW, 150, 1, named=True), blobs(range(6), 90, 2, named=True)
    scorer = Scorer(BlobNet(False), "mdspp+msp").fit(old, val).partial_fit(new, val)
    whole = Scorer(BlobNet(False)).fit(old + new, val)
    assert_alike(scorer, whole, p_values=False)
    assert len(scorer.detector.first.gaussians.op.state_dict()["means"]) == 6


@pytest.mark.parametrize("fit_head", [True, "path"])
def test_default_reads_no_logits_of_a_head_that_is_replaced(fit_head):
    data = blobs(range(6), 120, 0), blobs(range(6), 60, 1)
    assert Scorer(BlobNet()).fit(*data).detector.doubt.logit_count == 6
    assert Scorer(BlobNet(), fit_head=fit_head).fit(*data).detector.doubt.logit_count == 0


def test_a_head_that_must_stay_keeps_its_names():
    scorer = Scorer(BlobNet(), "knn", fit_head=False).fit(blobs(range(6), 120, 0, named=True), blobs(range(6), 60, 1))
    scorer.partial_fit(blobs([7], 20, 2, named=True), blobs([7], 10, 3))
    assert scorer.classes.tolist() == NAMES[:6]


@pytest.mark.parametrize("first_has_val", [False, True])
@pytest.mark.parametrize("second_has_val", [False, True])
def test_old_and_new_data_calibrate_in_proportion(first_has_val, second_has_val):
    scorer = Scorer(BlobNet(False)).fit(blobs(OLD, 600, 0), blobs(OLD, 500, 1) if first_has_val else None)
    scorer.partial_fit(blobs(NEW, 1800, 2, spread=1.3), blobs(NEW, 700, 3, spread=1.3) if second_has_val else None)
    assert float((calibration_labels(scorer) < 3).float().mean()) == pytest.approx(0.75, abs=0.01)
    assert len(calibration_labels(scorer)) == scorer.calibration_size > 400
    rate = flagged(scorer, blobs(OLD, 1000, 4)) / 4 + 3 / 4 * flagged(scorer, blobs(NEW, 3000, 5, spread=1.3))
    assert 0.025 < rate < 0.08
    state = scorer._state.pipeline
    held = torch.cat([state.calibration.rows.features, state.detector.val.rows.features])
    assert scorer.detector.bank.op.kth_distance(torch.nn.functional.normalize(held), 1).min() > 0.01
    source = "val and train" if first_has_val != second_has_val else "val" if first_has_val else "train"
    assert f"{scorer.calibration_size} samples of {source}\n" in repr(scorer)
    assert f"{len(bank_of(scorer)):,} samples of train" in repr(scorer)


def test_single_rows_are_held_out_at_the_same_share_and_a_new_class_is_learned_at_once():
    scorer = Scorer(BlobNet(False), "knn", k=1).fit(blobs(OLD, 200, 0))
    rows, labels = blobs([0, 1, 2, 6, 7], 50, 1)[0]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*the only one of their class")
        for row in range(50):
            scorer.partial_fit([(rows[row : row + 1], labels[row : row + 1])])
            assert labels[row] in scorer.classes
    held = calibration_labels(scorer)[40:]
    assert 4 <= len(held) <= 16
    assert len(held.unique()) > 2
    assert len(bank_of(scorer)) + scorer.calibration_size == 250
    assert not scorer.cautions


def test_a_few_rows_do_not_thin_a_large_calibration_set():
    scorer = Scorer(BlobNet(False), "knn").fit(blobs(OLD, 600, 0), blobs(OLD, 900, 1))
    assert scorer.partial_fit(blobs(OLD, 2, 2)).calibration_size >= 900


def test_a_small_val_is_refused_or_warned_of_and_rows_of_other_classes_are_not_counted():
    scorer = Scorer(BlobNet(False), "knn").fit(blobs(OLD, 300, 0), blobs(OLD, 150, 1))
    with pytest.raises(CalibrationError, match=r"in proportion.*pass val"):
        scorer.partial_fit(blobs(NEW, 300, 2), blobs(NEW, 6, 3))
    with pytest.warns(CalibrationWarning, match="shrank from 150 to 60"):
        scorer.partial_fit(blobs(NEW, 300, 2), blobs(range(6), 60, 3))
    assert int((calibration_labels(scorer) < 3).sum()) == 30
    with pytest.warns(CalibrationWarning, match="no sample of classes that make up 50%"):
        scorer.partial_fit(blobs([6, 7], 300, 4), blobs([6], 40, 5))


def test_data_that_is_passed_again_neither_leaks_nor_goes_unremarked():
    train = blobs(OLD, 300, 0)
    scorer = Scorer(BlobNet(False), "knn", k=1).fit(train)
    before = scorer._state.calibration.scores
    with (
        pytest.warns(UnsuitableDataWarning, match="60 of 300 new samples were not learned"),
        pytest.warns(CalibrationWarning, match="duplicate ones that were learned"),
    ):
        scorer.partial_fit([(train[0][0] + 1e-3 * blobs(OLD, 300, 7)[0][0], train[0][1])])
    torch.testing.assert_close(scorer._state.calibration.scores, before, rtol=0, atol=0.01)
    with pytest.warns(CalibrationWarning, match="val overlaps the fitted data"):
        scorer.partial_fit(blobs(NEW, 90, 1), blobs(NEW, 90, 1))


def test_a_detector_that_read_no_train_pools_val_by_its_size():
    scorer = Scorer(BlobNet(), "msp", fit_head=False).fit(blobs(range(6), 30, 0), blobs(range(6), 40, 1))
    assert scorer.partial_fit(blobs(OLD, 500, 2), blobs(OLD, 25, 3)).calibration_size == 65
    with pytest.raises(CalibrationError, match="pass val"):
        scorer.partial_fit(blobs(OLD, 50, 4))


def test_calibrate_changes_only_the_threshold_and_an_update_builds_on_it(tmp_path):
    with pytest.warns(CalibrationWarning, match="probably trained"):
        scorer = reloaded(Scorer(BlobNet()).fit(blobs(OLD, 300, 0)), tmp_path)
    before, shifted = scorer(PROBES), blobs(OLD, 150, 1, spread=1.5)
    assert scorer.calibrate([shifted[0][0]]) is scorer
    assert torch.equal(scorer(PROBES).score, before.score)
    assert torch.equal(scorer._state.calibration.scores, scorer(shifted[0]).score.sort().values)
    assert not scorer.cautions
    assert "150 samples given to calibrate" in repr(scorer)
    assert scorer.explain(PROBES[:1]).transitions[0].p_value * 151 == pytest.approx(
        round(scorer.explain(PROBES[:1]).transitions[0].p_value * 151)
    )

    scorer = reloaded(scorer, tmp_path).partial_fit(blobs(NEW, 300, 2), blobs(NEW, 300, 3))
    assert scorer.calibration_size == 300
    assert torch.isclose(scorer._state.calibration.scores[:, None], scorer(shifted[0]).score, atol=1e-4).any(0).all()
    with pytest.raises(CalibrationError, match="at least 19"):
        scorer.calibrate(blobs(OLD, 10, 4))
    with pytest.warns(CalibrationWarning, match="overlaps"):
        scorer.calibrate(blobs(NEW, 60, 2))


@pytest.mark.parametrize("name", ["odin", "tempscale", "vim"])
def test_any_detector_can_be_calibrated_though_it_cannot_learn_on(name):
    warnings.simplefilter("ignore", SmallDataWarning)
    scorer, fresh = Scorer(TinyNet(), name).fit(batches(90), batches(60, 1)), batches(30, 2)
    scorer.calibrate([fresh[0][0]])
    torch.testing.assert_close(scorer._state.calibration.scores, scorer(fresh[0]).score.sort().values)
    with pytest.raises(NotUpdatableError, match=f"{name} cannot go on learning"):
        scorer.partial_fit(1 / 0 for _ in range(1))


def test_what_lacks_the_statistics_says_so_before_any_work(tmp_path):
    unread = (1 / 0 for _ in range(1))
    scorer = Scorer(BlobNet(False)).fit(blobs(OLD, 150, 0))
    small = reloaded(scorer, tmp_path, updatable=False)
    assert torch.equal(small(PROBES).p_value, scorer(PROBES).p_value)
    assert small.calibrate(blobs(OLD, 30, 1)).calibration_size == 30
    with pytest.raises(NotUpdatableError, match="updatable=False"):
        small.partial_fit(unread)
    with pytest.raises(NotUpdatableError, match="scorer's partial_fit"):
        scorer.detector.partial_fit(unread)
    with pytest.raises(NotUpdatableError, match="fit_head='path'"):
        Scorer(BlobNet(), fit_head="path").partial_fit(unread)
    released = Scorer.load(Path(__file__).parent / "fixtures" / "version1.safetensors", TinyNet())
    with pytest.raises(NotUpdatableError):
        released.partial_fit(unread)
    assert released.calibrate(batches(30, 5)).calibration_size == 30
    scorer.model.blocks[0].linear.bias.data += 1
    with pytest.raises(ModelMismatchError, match="weights have changed"):
        scorer.partial_fit(unread)


def test_labels_that_no_file_holds_do_not_stop_a_save(tmp_path):
    rows, labels = blobs(OLD, 150, 0)[0]
    days = np.array([datetime.date(2020, 1, label) for label in labels.tolist()])
    scorer = Scorer(BlobNet(False), "knn", fit_head=False).fit([(rows, days)])
    with pytest.warns(UserWarning, match="will score, but cannot go on learning"):
        assert torch.equal(reloaded(scorer, tmp_path)(PROBES).score, scorer(PROBES).score)


def test_a_failed_call_changes_nothing():
    def failing(error):
        yield from blobs(NEW, 2100, 1)
        raise error

    scorer = Scorer(BlobNet(False)).fit(blobs(OLD, 150, 0))
    untouched = pickle.loads(pickle.dumps(scorer))
    for call in (scorer.partial_fit, scorer.calibrate):
        with pytest.raises(KeyboardInterrupt):
            call(failing(KeyboardInterrupt))
    with pytest.raises(ValueError, match="type int, but these have labels of type str"):
        scorer.partial_fit(blobs(NEW, 30, 1, named=True))
    with pytest.raises(CalibrationWarning):  # the very last step, since warnings are errors here
        scorer.partial_fit(blobs(NEW, 150, 1), blobs(NEW, 150, 1))
    assert repr(scorer) == repr(untouched)
    ours, theirs = (each.partial_fit(blobs(NEW, 90, 2))(PROBES) for each in (scorer, untouched))
    assert torch.equal(ours.score, theirs.score)
    assert torch.equal(ours.p_value, theirs.p_value)


@pytest.mark.parametrize("exports", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_grown_bank_is_explained_saved_and_exported(exports, tmp_path):
    old, (rows, labels) = blobs(OLD, 1200, 0, named=True), blobs([1], 30, 1, named=True)[0]
    scorer = Scorer(BlobNet(False)).fit(old, blobs(OLD, 200, 2, named=True))
    scorer.partial_fit([(rows, labels, [f"new-{row}" for row in range(30)])], blobs([1], 5, 3, named=True))
    scorer = copy.deepcopy(reloaded(scorer, tmp_path))
    assert len(scorer.detector.bank.op.segments) == 2
    assert scorer.explain(rows[7:8]).neighbours[0][:3] == (1207, "beech", "new-7")
    assert scorer.explain(old[0][0][4:5]).neighbours[0][:3] == (4, "fir", None)
    if exports:
        exported = scorer.export(PROBES).module()(PROBES)
        torch.testing.assert_close(exported["score"], scorer(PROBES).score, rtol=1e-3, atol=1e-3)


def test_inputs_that_were_prepared_otherwise_are_remarked_on():
    scorer, (pixels, labels) = Scorer(TinyNet(0), "knn").fit(batches(120)), batches(30, 1)[0]
    with pytest.warns(InputMismatchWarning, match=r"in part of the data.*has the shape"):
        scorer.partial_fit([(pixels[:, :, :4, :4], labels)])
    assert "in part of the data" in scorer.calibrate(batches(30, 2)).cautions[-1]


@pytest.mark.slow
@pytest.mark.parametrize("damage", [lambda x: x[1:], lambda x: x * torch.nan if x.is_floating_point() else x[None]])
def test_every_damaged_statistic_is_refused_despite_the_checksums(damage, tmp_path):
    scorer, path = Scorer(BlobNet()).fit(blobs(OLD, 90, 0), blobs(OLD, 60, 1)), tmp_path / "scorer"
    names = [name for name in scorer._state.dump()[1] if name.startswith("update.")]
    assert len(names) > 15
    for name in names:
        scorer.save(path)
        rewrite(path, lambda _, tensors, name=name: tensors.update({name: damage(tensors[name])}), reseal=True)
        with pytest.raises(FileFormatError, match="damaged"):
            Scorer.load(path, scorer.model)


@pytest.mark.gpu
def test_an_update_on_a_gpu_matches_the_cpu(monkeypatch):
    monkeypatch.setattr("trajkern.ops.knn.segments._SHORTEST", 8)
    scorers = [Scorer(BlobNet(False)).fit(blobs(OLD, 180, 0)) for _ in range(2)]
    scorers[1].model.cuda()
    for scorer in scorers:
        scorer.partial_fit(blobs([0], 15, 1)).calibrate(blobs(OLD, 24, 2))
    on_gpu = scorers[1](PROBES[:6]).score
    assert on_gpu.is_cuda
    assert len(scorers[1].detector.bank.op.segments) == 2
    torch.testing.assert_close(on_gpu.cpu(), scorers[0](PROBES[:6]).score, rtol=1e-2, atol=1e-2)


@pytest.mark.slow
def test_the_rate_holds_over_many_mixed_updates():
    """Each new class is looser than those before, so too few of its calibration rows would raise the rate."""
    rates = []
    for trial in range(40):
        random, seeds = np.random.default_rng(trial), iter(range(1000 * trial, 1000 * (trial + 1)))
        scorer, sizes = Scorer(BlobNet(False), seed=trial), [300, *random.choice([60, 200, 500], 3)]
        for label, size in enumerate(sizes):
            for _ in range(calls := 1 if size > 60 else 12):
                data = [
                    blobs([label], count // calls, next(seeds), spread=1 + label / 5) for count in (size, size // 2)
                ]
                scorer.partial_fit(data[0], data[1] if random.random() < 0.5 and calls == 1 else None)
        new = [blobs([label], 4 * size, next(seeds), spread=1 + label / 5)[0][0] for label, size in enumerate(sizes)]
        rates.append(flagged(scorer, [torch.cat(new)]))
    assert 0.035 < np.mean(rates) < 0.056


@pytest.mark.slow
@needs_data
def test_five_cifar_classes_and_five_more_match_ten(tmp_path):
    def read(name):
        with np.load(DATA / f"{name}.npz") as arrays:
            pixels, labels = torch.from_numpy(arrays["images"]), torch.from_numpy(arrays["labels"])
        scaled = (pixels / 255 - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])
        return scaled.permute(0, 3, 1, 2), labels

    def of_classes(data, classes):
        chosen = torch.isin(data[1], torch.tensor(list(classes)))
        return zip(*(part[chosen].split(100) for part in data), strict=True)

    model = ResNet20().eval()
    model.load_state_dict(load_file(DATA / "cifar10_resnet20.safetensors"))
    train, unseen, other = read("cifar10_train"), read("cifar10_test"), read("cifar100_test")[0]
    val, inside = [part[::2] for part in unseen], unseen[0][1::2]
    taught = reloaded(Scorer(model).fit(of_classes(train, range(5)), of_classes(val, range(5))), tmp_path)
    taught.partial_fit(of_classes(train, range(5, 10)), of_classes(val, range(5, 10)))
    whole = Scorer(model).fit(of_classes(train, range(10)), of_classes(val, range(10)))
    ours, theirs = (100 * metrics.auroc(each(inside).score, each(other).score) for each in (taught, whole))
    print(f"AUROC {ours:.2f} in two parts, and {theirs:.2f} at once")
    assert theirs > 85
    assert abs(ours - theirs) < 0.5


@pytest.mark.parametrize("is_earlier_val", [True, False])
def test_a_val_without_the_new_data_warns_even_without_labels(is_earlier_val):
    def rows(classes, seed):
        return blobs(classes, 150, seed)[0][0]

    scorer = Scorer(None).fit(rows(OLD, 0), rows(OLD, 1))
    copy.deepcopy(scorer).partial_fit(rows(NEW, 2), rows(NEW, 3))
    with pytest.warns(CalibrationWarning, match="val is not drawn like the new data"):
        scorer.partial_fit(rows(NEW, 2), rows(OLD, 1 if is_earlier_val else 3))
    assert not scorer.calibrate(rows(OLD + NEW, 4)).cautions


def test_a_recipe_with_an_mlp_is_named_as_the_obstacle_on_vectors_too():
    scorer = Scorer(None, epochs=1).fit(blobs(OLD, 150, 0))
    with pytest.raises(NotUpdatableError, match="gated-shortfall cannot go on learning"):
        scorer.partial_fit(blobs(NEW, 30, 1))
