import warnings

import numpy as np
import pytest
import torch
from tiny_net import TinyNet, batches, outliers
from torch.utils.data import DataLoader, TensorDataset

import trajkern
from trajkern import Activations, Scorer
from trajkern.errors import InputMismatchWarning, MissingInputError, ModelMismatchError, UnsuitableDataWarning

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def clusters(rows=300, width=6, seed=0):
    labels = np.arange(rows) % 3
    return (np.random.default_rng(seed).normal(size=(rows, width)) + 8 * labels[:, None]).astype(np.float32), labels


X, Y = clusters()
NEW, NEW_LABELS = clusters(seed=1)


@pytest.fixture(scope="module")
def scorer():
    return Scorer(None).fit((X, Y))


def test_it_labels_and_flags_without_a_word(caplog):
    scorer = Scorer(None).fit((X, Y), clusters(seed=2))
    out = scorer(NEW)
    assert out.label.tolist() == NEW_LABELS.tolist()
    assert 0 < out.is_ood.float().mean() < 0.12
    assert scorer(NEW + 1000).is_ood.all()
    assert (scorer.cautions, caplog.text, scorer.model) == ((), "", None)
    assert str(scorer).startswith("Scorer(None, 'default', false_alarm_rate=0.05)\n  vectors:     6 columns\n")
    assert len(scorer(NEW[:0]).score) == 0


def test_every_form_gives_the_same_scorer(scorer, tmp_path):
    np.save(tmp_path / "x.npy", X)
    x, y = torch.from_numpy(X), torch.from_numpy(Y)
    forms = [
        [x, y],
        (X, Y[:, None]),
        (X, Y.tolist()),
        (np.load(tmp_path / "x.npy", mmap_mode="r"), Y),
        (np.asfortranarray(X).astype(">f4"), Y, None),
        [(X[:100], Y[:100]), (X[100:], Y[100:])],
        zip(x.split(7), y.split(7), strict=True),
        DataLoader(TensorDataset(x, y), 64),
        Activations(X, labels=Y),
        [Activations(X[:9], labels=Y[:9]), Activations(X[9:], labels=Y[9:])],
    ]
    for form in forms:
        assert torch.equal(Scorer(None).fit(form)(NEW).score, scorer(NEW).score)
    bare = Scorer(None).fit(X)
    assert bare(NEW).label is None
    for form in (x.split(150), [X[:100], X[100:200], X[200:]], (X, None)):
        assert torch.equal(Scorer(None).fit(form)(NEW).score, bare(NEW).score)
    for form in (NEW.tolist(), (NEW, Y), Activations(NEW, logits=NEW)):
        torch.testing.assert_close(scorer(form).score.float(), scorer(NEW).score, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("width", [1, 2, 3, 48])
@pytest.mark.parametrize("dtype", [torch.int16, torch.int64, torch.float16, torch.bfloat16, torch.float64])
def test_types_and_widths(dtype, width):
    fitted, new = (torch.from_numpy(100 * clusters(width=width, seed=seed)[0]).to(dtype) for seed in (0, 1))
    scorer = Scorer(None).fit((fitted, Y))
    assert scorer(new).is_ood.float().mean() < 0.14
    assert torch.equal(scorer(new.double()).is_ood, scorer(new).is_ood)
    assert scorer(new.float() + 1e5).is_ood.all()


def test_a_frame_is_read_by_its_columns_names(scorer, tmp_path):
    pandas = pytest.importorskip("pandas")
    fitted, new = (pandas.DataFrame(rows, columns=list("abcdef"), index=np.arange(300)[::-1]) for rows in (X, NEW))
    names = pandas.Series([f"row {row}" for row in range(300)], fitted.index)
    Scorer(None).fit((fitted, pandas.Series(Y).astype(str), names)).save(tmp_path / "file")
    loaded = Scorer.load(tmp_path / "file")
    assert loaded.columns == tuple("abcdef")
    assert torch.equal(loaded(new[list("fedcba")].assign(note="x")).score, loaded(NEW).score)
    assert loaded(new.convert_dtypes()).label.tolist() == NEW_LABELS.astype(str).tolist()
    nearest = loaded.explain(new.iloc[0][::-1]).neighbours[0]
    assert (nearest.name, nearest.label) == (f"row {nearest.position}", "0")
    assert nearest.distance == pytest.approx(((X[nearest.position] - NEW[0]) ** 2).sum(), rel=1e-4)
    for val in (new[list("fedcba")].assign(extra=1.0), NEW):
        assert Scorer(None).fit(fitted, val).columns == tuple("abcdef")
    with pytest.raises(ValueError, match="lacks 1 of the fitted columns, such as 'c'"):
        loaded(new.rename(columns={"c": "g"}))
    with pytest.raises(TypeError, match="column 'note' of train does not hold numbers"):
        Scorer(None).fit(fitted.assign(note="x"))


def test_activations_score_as_their_model_does(tmp_path):
    model, train, val = TinyNet(), batches(200), batches(100, seed=7)
    with_model = Scorer(model, fit_head=False).fit(train, val)
    Scorer(None, fit_head=False).fit(*(trajkern.extract(model, data) for data in (train, val))).save(tmp_path / "file")
    scorer, images = Scorer.load(tmp_path / "file"), outliers(5)
    acts = trajkern.extract(model, [images])
    assert torch.equal(scorer(acts).score, with_model(images).score)
    assert torch.equal(scorer(acts).label, with_model(images).label)
    assert [each.block for each in scorer.explain(acts[0]).transitions] == ["state_1", "state_2"]
    with pytest.raises(MissingInputError, match="no states"):
        scorer(acts.features)
    states = {f"state_{block}": state for block, state in enumerate(acts.states)}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="torch")  # torch 2.6 warns of its own graph
        exported = scorer.export(acts).module()(acts.features, input_logits=acts.logits, **states)
    torch.testing.assert_close(exported["score"], scorer(acts).score, atol=1e-2, rtol=1e-2)

    with_model.save(tmp_path / "other")
    with pytest.raises(ModelMismatchError, match="was fitted with a model"):
        Scorer.load(tmp_path / "other")
    with pytest.raises(ModelMismatchError, match="was fitted on vectors"):
        Scorer.load(tmp_path / "file", model, check_weights=False)


def test_logits_alone():
    scorer = Scorer(None, "mls", fit_head=False).fit(Activations(logits=X), Activations(logits=NEW))
    assert scorer(Activations(logits=[[-50.0] * 6])).is_ood


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_onnx(dtype, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    scorer = Scorer(None).fit((X.astype(dtype), Y))
    scorer.export_onnx(X[:1].astype(dtype), tmp_path / "file.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "file.onnx")
    score, label = session.run(["score", "label"], {"vectors": NEW.astype(dtype)})
    np.testing.assert_allclose(score, scorer(NEW).score, atol=1e-2)
    assert label.tolist() == NEW_LABELS.tolist()


def test_mistakes_are_named(scorer):
    holed = X.copy()
    holed[17, 2] = np.nan
    for data, error, message in [
        (X[:, 0], ValueError, r"not \(300,\).*one column"),
        (list(X), ValueError, "stack single vectors"),
        (X.reshape(300, 2, 3), ValueError, "give Scorer the model"),
        (holed, ValueError, "row 17 of train has a NaN"),
        (np.ma.masked_invalid(holed), ValueError, "row 17 of train has a NaN"),
        ([X, X[:, :5]], ValueError, "train has 5 columns, but the fit has 6 columns"),
        ((X, Y[:5]), ValueError, "300 vectors but 5 labels"),
        ((X[:, :1], Y[:, None]), ValueError, "may be vectors and labels or two batches"),
        (X[:0], ValueError, "train is empty"),
        ({"x": X}, TypeError, "not a dict"),
        ("x.npy", TypeError, "not a str"),
    ]:
        with pytest.raises(error, match=message):
            Scorer(None).fit(data)
    with pytest.raises(ValueError, match="the input has 5 columns, but the fit has 6 columns"):
        scorer(X[:, :5])
    with pytest.raises(ValueError, match=r"x\[None\] for one vector"):
        scorer(X[0])
    with pytest.warns(InputMismatchWarning, match="row 17 of the input has a NaN"):
        assert scorer(holed).score[17] == -np.inf
    with pytest.raises(ValueError, match="from the running model"):
        Scorer(None, "odin")
    with pytest.raises(ValueError, match="no layers without a model"):
        Scorer(None, layers=["fc"])


@pytest.mark.parametrize(
    ("rows", "message"),
    [(X.astype(float) + np.eye(6)[4] * 1e9, "column 4 varies by only"), (X.astype(float) * 1e-25, "scale them")],
)
def test_what_float32_loses_is_said(rows, message):
    with pytest.warns(UnsuitableDataWarning, match=message):
        scorer = Scorer(None).fit(rows)
    assert message in scorer.cautions[0]


def test_large_values_are_not_taken_for_repeats():
    rows = np.random.default_rng(0).normal(1e5, 1, (2000, 1))
    assert Scorer(None).fit(rows)([[1e5 - 6], [1e5], [1e5 + 6]]).is_ood.tolist() == [True, False, True]


def test_a_detector_that_sees_only_directions_says_so_on_few_columns():
    for name in ("knn", "mdspp"):
        for width in (1, 3):
            with pytest.warns(UnsuitableDataWarning, match=f"{name} sees only a vector's direction"):
                Scorer(None, name).fit(clusters(width=width))
    directions = X[:, :3] / np.linalg.norm(X[:, :3], axis=1, keepdims=True)
    for name, data in [("knn", X), ("knn", directions), ("mds", (X[:, :2], Y)), ("msp", (X[:, :2], Y))]:
        assert Scorer(None, name).fit(data).cautions == ()


@pytest.mark.gpu
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_on_a_gpu(scorer):
    moved = Scorer(None).to("cuda").fit((X, Y))
    out = moved(NEW[:8])
    assert out.score.is_cuda
    torch.testing.assert_close(out.score.cpu(), scorer(NEW[:8]).score, atol=1e-2, rtol=1e-2)
    assert moved.to("cpu")(torch.from_numpy(NEW[:8]).cuda()).score.is_cpu


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_it_goes_on_learning_after_load(scorer, tmp_path, dtype):
    scorer.save(tmp_path / "file")
    loaded, more = Scorer.load(tmp_path / "file"), clusters(seed=3)[0].astype(dtype) + 24
    assert loaded(NEW + 24).is_ood.all()
    with pytest.raises(ValueError, match="train has 5 columns, but the fit has 6"):
        loaded.partial_fit((more[:, :5], Y + 3))
    loaded.partial_fit((more, Y + 3)).save(tmp_path / "file")
    loaded, both = Scorer.load(tmp_path / "file"), np.r_[NEW, NEW + 24]
    assert loaded(both).label.tolist() == [*Y, *(Y + 3)]
    assert loaded(both).is_ood.float().mean() < 0.12
    assert loaded.calibrate(both).calibration_size == 600
    assert loaded(both).is_ood.sum() in (29, 30)


@pytest.mark.parametrize("width", [3, 64])
def test_a_column_in_small_units_counts(width):
    fitted, new = np.random.default_rng(0).normal(size=(2, 300, width))
    units = np.r_[np.logspace(-3, 4, width - 1), 0]
    fitted, new = (((rows + 8 * Y[:, None] * np.eye(width)[0]) * units + 1) for rows in (fitted, new))
    scorer = Scorer(None).fit((fitted, Y))
    assert (scorer(new).label.numpy() == Y).mean() > 0.95
    assert scorer(new + np.eye(width)[0]).is_ood.all()


def test_columns_whose_names_are_not_all_text_are_taken_by_name():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame(np.random.default_rng(0).normal([0, 10, 20], size=(150, 3)), columns=["age", 2020, 2021])
    scorer = Scorer(None).fit(frame)
    assert scorer.columns == ("age", "2020", "2021")
    assert torch.equal(scorer(frame[[2021, "age", 2020]]).score, scorer(frame).score)


def test_an_infinite_logit_is_not_said_to_be_flagged():
    features = torch.randn(150, 4, generator=torch.Generator().manual_seed(0))
    scorer = Scorer(None).fit(Activations(features[:100], features[:100]), Activations(features[100:], features[100:]))
    with pytest.warns(InputMismatchWarning, match="in its logits or states, so do not trust"):
        scorer(Activations(features[:1], torch.tensor([[torch.inf, 0, 0, 0]])))
