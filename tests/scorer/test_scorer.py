"""Fitting and calling a Scorer."""

import logging
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from tiny_net import TinyNet, batches, has_mlp, images, outliers
from torch.utils.data import DataLoader, TensorDataset

import trajkern
from trajkern import Scorer
from trajkern.detectors.statistics import routes
from trajkern.errors import MissingInputError, NotFittedError
from trajkern.ops import backend
from trajkern.pipeline import head
from trajkern.probes.logistic import fit_linear

pytestmark = pytest.mark.filterwarnings("ignore::trajkern.errors.SmallDataWarning")

PERTURBING = {"odin", "adascale", "nac", "grad-uncertainty"}
PIXELS, COLOURS = images(90, seed=1)


def classifier():
    """A network whose own head predicts the colours."""
    model = TinyNet(outputs=3)
    acts = trajkern.extract(model, batches(150))
    model.head.weight.data, model.head.bias.data = fit_linear(acts.features, acts.labels, 3, progress=False)
    return model


@pytest.fixture(scope="module")
def scorer():
    return Scorer(TinyNet()).fit(DataLoader(TensorDataset(*images(400)), batch_size=50))


@pytest.mark.parametrize(
    "name", sorted({*trajkern.list_detectors(), "mdspp+trajectory", "msp+trajectory"} - PERTURBING)
)
def test_every_detector_fits_from_one_pass_and_scores_from_one(name):
    model, seen = TinyNet(), []
    model.register_forward_hook(lambda _, inputs, output: seen.append(len(output)))
    quick = {"hidden": 16, "epochs": 2} if has_mlp(name) else {}
    scorer = Scorer(model, name, **quick).fit(iter(batches(200, size=50)), iter(batches(100, seed=2, size=50)))
    out = scorer(PIXELS)
    assert seen[-7:] == [50] * 6 + [90]
    assert sum(seen[:-7]) < 10  # the probe that finds the blocks
    assert out.logits.shape == (90, 3)
    assert (out.label == COLOURS).float().mean() > 0.95
    assert torch.equal(out.is_ood, out.p_value <= 0.05)
    assert out.is_ood.float().mean() < 0.2


def test_outliers_are_flagged(scorer):
    out = scorer(outliers(50))
    assert out.is_ood.all()
    assert out.score.max() < scorer(PIXELS).score.median()


def test_the_score_is_the_detectors(scorer):
    assert torch.equal(scorer(PIXELS).score, scorer.detector.score(trajkern.extract(scorer.model, [PIXELS])))


def test_a_batch_may_be_an_array_a_pair_or_empty(scorer):
    for batch in (PIXELS.numpy(), PIXELS.double(), (PIXELS, COLOURS), {"pixel_values": PIXELS}):
        assert torch.equal(scorer(batch).score, scorer(PIXELS).score)
    out = scorer(PIXELS[:0])
    assert [len(field) for field in (out.logits, out.label, out.score, out.p_value, out.is_ood)] == [0] * 5


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf, 1e30])
def test_a_broken_image_alone_is_flagged(scorer, value):
    pixels, expected = PIXELS.clone(), scorer(PIXELS).score
    pixels[4, 0, 2, 2] = value
    out = scorer(pixels)
    assert out.is_ood[4]
    assert out.p_value[4] == 1 / (scorer.calibration_size + 1)
    expected[4] = out.score[4]
    assert torch.equal(out.score, expected)


def test_an_infinity_that_the_model_hides_is_flagged():
    model = TinyNet()
    model.stem = torch.nn.Sequential(torch.nn.ReLU(), model.stem)
    pixels = PIXELS.clone()
    pixels[4, 0, 2, 2] = -torch.inf
    assert Scorer(model, "mds").fit(batches(200))(pixels).score.isneginf().nonzero().tolist() == [[4]]


def test_threads_may_share_a_scorer(scorer):
    with ThreadPoolExecutor(3) as pool:
        for piece, out in zip(PIXELS.split(10), pool.map(scorer, PIXELS.split(10)), strict=True):
            torch.testing.assert_close(out.score, scorer(piece).score)


def test_a_model_in_training_mode_is_run_in_eval_mode_and_left_as_found(scorer):
    def assert_as_found():
        assert [module for module in model.modules() if not module.training] == [model.stem]
        assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
        assert all(parameter.requires_grad and parameter.grad is None for parameter in model.parameters())
        assert trajkern.models.fingerprint(model) == trajkern.models.fingerprint(TinyNet())

    model = TinyNet().train()
    model.stem.eval()
    with torch.inference_mode():
        fitted = Scorer(model).fit(batches(400, size=50))
    assert torch.equal(fitted(PIXELS).score, scorer(PIXELS).score)
    assert_as_found()
    with pytest.raises(RuntimeError, match="channels"):
        fitted.fit([*batches(50), (torch.ones(2, 5, 6, 6), [0, 1])])
    assert_as_found()
    assert torch.equal(fitted(PIXELS).score, scorer(PIXELS).score)


def test_the_seed_fixes_the_fit_whatever_the_batch_size():
    def score(seed, size):
        return Scorer(TinyNet(), "knn", seed=seed, k=3).fit(batches(200, size=size))(PIXELS).score

    torch.testing.assert_close(score(0, 64), score(0, 7))
    assert not torch.allclose(score(0, 64), score(1, 64))


def test_the_head_and_the_predictor_see_every_class_of_sorted_data(monkeypatch):
    """Their samples are capped at 12 rows here, and the last class has one row in 300."""
    seen = []

    def watch(module, name):
        fit = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *args, **kwargs: seen.append(args[1]) or fit(*args, **kwargs))

    monkeypatch.setattr(head, "_MAX_ROWS", 12)
    monkeypatch.setattr(routes, "_MAX_TRAINING_PATHS", 12)
    watch(head, "fit_linear")
    watch(routes, "fit_surprise")
    labels = torch.repeat_interleave(torch.tensor([250, 40, 9, 1]))
    train = zip(images(300)[0].split(32), labels.split(32), strict=True)
    assert Scorer(TinyNet(outputs=0), hidden=4, epochs=1).fit(train).classes.tolist() == [0, 1, 2, 3]
    assert [(len(classes), len(classes.unique())) for classes in seen] == [(12, 4)] * 2


@pytest.mark.parametrize("target", ["reference", *backend.cpu_targets()])
def test_a_file_gives_the_same_scores_on_another_back_end_without_pickle(scorer, target, tmp_path, monkeypatch):
    acts = trajkern.extract(TinyNet(), [PIXELS, outliers(9)])
    expected = scorer.detector.score(acts)
    scorer.save(tmp_path / "file")
    monkeypatch.setenv(backend.VARIABLE, target)
    with monkeypatch.context() as patch:
        for owner, name in [(pickle, "load"), (pickle, "loads"), (pickle, "Unpickler"), (torch, "load")]:
            patch.delattr(owner, name)
        loaded = Scorer.load(tmp_path / "file", TinyNet())
    torch.testing.assert_close(loaded.detector.score(acts), expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    "names",
    [[42, 3, 7], [-1, 2**40, 0], ["red", "green", "blü"], [b"r", b"g", b"\xff"], [0.5, 2.0, -1.0], ["red", 3, None]],
    ids=str,
)
@pytest.mark.parametrize("detector", ["mds", "msp"])
def test_labels_come_back_as_given_also_from_a_file(names, detector, tmp_path):
    scorer = Scorer(TinyNet(), detector).fit(batches(150, names=names))
    scorer.save(tmp_path / "file")
    clean = torch.eye(3)[:, :, None, None].expand(3, 3, 6, 6) + images(3, seed=1)[0]
    for each in (scorer, Scorer.load(tmp_path / "file", TinyNet())):
        assert each(clean / 2).label.tolist() == names


@pytest.mark.parametrize("names", [None, ["a", "b", "c"], [3, 7, 42]], ids=str)
def test_a_head_that_predicts_the_labels_is_kept(names, caplog):
    model = classifier()
    scorer = Scorer(model, "msp").fit(batches(150, names=names))
    assert not scorer.head_fitted
    assert not caplog.records
    assert torch.equal(scorer(PIXELS).logits, model(PIXELS))
    assert scorer(PIXELS).label.tolist() == np.array(names or [0, 1, 2])[model(PIXELS).argmax(1)].tolist()


@pytest.mark.parametrize(
    ("build", "names", "fit_head", "reason"),
    [
        (lambda: TinyNet(outputs=0), [0, 1, 2], None, "no head"),
        (TinyNet, [10, 20, 30], None, "5 outputs are not these labels"),
        (classifier, [1, 2, 0], None, "gets 0% of these labels right"),
        (classifier, [0, 1, 2], True, "fit_head=True"),
    ],
)
def test_otherwise_a_head_is_fitted_and_it_says_why(build, names, fit_head, reason, caplog):
    with caplog.at_level(logging.WARNING, "trajkern"):
        scorer = Scorer(build(), "mds", fit_head=fit_head).fit(batches(150, names=names))
    assert scorer.head_fitted
    assert reason in caplog.text
    assert (scorer(PIXELS).label == torch.tensor(names)[COLOURS]).float().mean() > 0.95


def test_a_head_can_be_forced_to_stay():
    model = TinyNet()
    assert torch.equal(Scorer(model, "mds", fit_head=False).fit(batches(150))(PIXELS).logits, model(PIXELS))


def test_the_fitted_head_is_scikit_learns_logistic_regression():
    random = torch.Generator().manual_seed(0)
    labels = torch.arange(200) % 4
    features = 50 + 9 * (torch.randn(200, 6, generator=random) + torch.eye(4, 6)[labels])
    weight, bias = fit_linear(features, labels, 4, progress=False)
    scaled = (features - features.mean(0)) / (features - features.mean(0)).std(correction=0)
    expected = LogisticRegression(tol=1e-8).fit(scaled.double(), labels).predict_proba(scaled.double())
    np.testing.assert_allclose((features @ weight.T + bias).softmax(1), expected, atol=2e-3)


def test_labels_are_optional_unless_something_needs_them():
    unlabelled = images(200)[0].split(50)
    out = Scorer(TinyNet(outputs=0)).fit(unlabelled)(outliers(20))
    assert (out.logits, out.label) == (None, None)
    assert out.is_ood.all()
    with pytest.raises(MissingInputError, match="no labels"):
        Scorer(TinyNet(), "mds").fit(unlabelled)
    with pytest.raises(MissingInputError, match="fit_head=True needs labels"):
        Scorer(TinyNet(), "knn", fit_head=True).fit(unlabelled)
    with pytest.raises(MissingInputError, match="msp needs logits"):
        Scorer(TinyNet(outputs=0), "msp").fit(unlabelled)


def test_only_the_blocks_that_the_detector_reads_are_recorded(scorer):
    assert scorer.layers == ["blocks.0", "blocks.1", "blocks.2"]
    assert Scorer(TinyNet(), "mds").fit(batches(99)).layers == []
    chosen = Scorer(TinyNet(), "xmds", layers=["stem", "blocks.2"]).fit(batches(99))
    assert chosen.detector.layout == {"states": [8, 12]}


def test_use_before_fit_and_settings_after_it(scorer, tmp_path):
    for use in (lambda unfitted: unfitted(PIXELS), lambda unfitted: unfitted.save(tmp_path / "file")):
        with pytest.raises(NotFittedError, match="call fit"):
            use(Scorer(TinyNet()))
    for name in ("k", "detector", "layers", "model"):
        with pytest.raises(AttributeError):
            setattr(scorer, name, 3)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"model": "resnet18"}, TypeError, "must be a torch.nn.Module"),
        ({"detector": 0.05}, TypeError, "must be a name or a Detector"),
        ({"detector": "nope"}, ValueError, "no detector 'nope'"),
        ({"false_alarm_rate": 5}, ValueError, "between 0 and 1"),
        ({"false_alarm_rate": float("nan")}, ValueError, "between 0 and 1"),
        ({"neighbours": 3}, TypeError, "no setting 'neighbours'"),
        ({"layers": ["nope"]}, ValueError, "nope"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        Scorer(**{"model": TinyNet()} | arguments)


def test_bad_training_data():
    scorer, train = Scorer(TinyNet(), "mds"), batches(200)
    with pytest.raises(ValueError, match="train is empty"):
        scorer.fit([])
    with pytest.raises(ValueError, match="val is empty"):
        scorer.fit(train, [])
    train[1][0][6, 0, 0, 0] = torch.nan
    with pytest.raises(ValueError, match="row 70 of train"):
        scorer.fit(train)


@pytest.mark.parametrize("names", [["a", "b", "c"], [1, 2, 3], [0, 5, 10]])
def test_the_models_own_columns_follow_every_label_of_sorted_data(names):
    pixels, classes = images(6300)
    train = [(pixels[classes == column], [name] * 2100) for column, name in enumerate(names)]
    scorer = Scorer(TinyNet(outputs=3), "msp", fit_head=False).fit(train, batches(90, seed=1, names=names))
    assert scorer.classes.tolist() == names
