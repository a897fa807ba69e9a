"""The detectors that need an array of the user's, a kind of model, or further passes, through `Scorer`."""

import numpy as np
import pytest
import torch
from sequence_models import bert, padded, sentences, text_batches
from synthetic_paths import assert_close
from tiny_net import TinyNet, batches, images, outliers, with_dropout
from torch import nn

import trajkern
from trajkern import Activations, Scorer
from trajkern.errors import MissingInputError

pytestmark = pytest.mark.filterwarnings(
    "ignore::trajkern.errors.SmallDataWarning", "ignore::trajkern.errors.CalibrationWarning"
)

PIXELS = torch.cat([images(4, seed=1)[0], outliers(2)])
TEXTS = torch.from_numpy(np.random.RandomState(0).randn(4, 12)).float()
UNLABELLED = [pixels for pixels, _ in batches(100)]
CASES = {
    "mcm": {"text_embeddings": TEXTS},
    "weighted-ebo": {"weights": [1, 0.5, 0, -1, 2], "fit_head": False},
    "mcd": {"samples": 4},
    "rankfeat": {},
    "mds-odin": {},
    "nac": {},
    "grad-uncertainty": {},
}


def test_those_with_a_condition_are_listed_only_when_asked_for():
    conditional = {*trajkern.list_detectors(conditional=True)} - {*trajkern.list_detectors()}
    assert conditional == CASES.keys() - {"nac", "grad-uncertainty"}


@pytest.mark.parametrize("name", CASES)
def test_a_score_survives_a_file_and_depends_on_nothing_but_its_input(name, tmp_path):
    model, train = with_dropout(inner=True).train(), batches(100, names=[3, 7, 42])
    random = torch.get_rng_state()
    scorer = Scorer(model, name, 0.2, **CASES[name]).fit(train)
    scores = scorer(PIXELS).score
    assert torch.equal(torch.get_rng_state(), random)
    assert all(module.training for module in model.modules())
    assert all(weight.grad is None for weight in model.parameters())
    assert scores.isfinite().all()
    assert len(scores.unique()) > 3

    with torch.inference_mode():
        assert_close(torch.cat([scorer(image[None]).score for image in PIXELS]), scores)
    assert scorer(PIXELS[:0]).score.shape == (0,)
    broken = PIXELS.clone()
    broken[0, 0, 0, 0] = torch.nan
    assert torch.equal(scorer(broken).score, scores.index_fill(0, torch.tensor(0), -torch.inf))

    scorer.save(tmp_path / "scorer")
    loaded = Scorer.load(tmp_path / "scorer", with_dropout(inner=True))
    assert torch.equal(loaded(PIXELS).score, scores)
    assert torch.equal(loaded.fit(train)(PIXELS).score, scores)
    val = batches(12, seed=5)
    assert_close(loaded.calibrate(val)._state.calibration.scores, scorer(val[0][0]).score.sort().values)


@pytest.mark.parametrize("name", ["mcd", "nac", "grad-uncertainty"])
def test_padding_changes_no_score_of_a_frozen_text_model(name):
    train, rows = text_batches(), sentences([3, 9, 6])
    scorer = Scorer(bert().requires_grad_(False), name, 0.2, **CASES[name]).fit(train[:2])
    assert_close(scorer(padded(rows, 12)).score, scorer(padded(rows)).score)


class NormedNet(TinyNet):
    def forward(self, x):
        return self.head(nn.functional.layer_norm(self.blocks(self.stem(x)).mean((2, 3)), (12,)))


@pytest.mark.parametrize(
    ("name", "model", "settings", "message"),
    [
        ("mcm", TinyNet, {}, "no default for text_embeddings"),
        ("mcm", TinyNet, {"text_embeddings": TEXTS[:, :7], "fit_head": False}, "7 columns, but the features have 12"),
        ("mcm", TinyNet, {"text_embeddings": TEXTS[:, :5], "fit_head": True}, "a head was fitted in its place"),
        ("mcm", lambda: TinyNet(12), {"text_embeddings": TEXTS, "fit_head": False}, "pass embedding="),
        ("weighted-ebo+knn", TinyNet, {}, "no default for weights"),
        ("weighted-ebo", TinyNet, {"weights": [1, 2], "fit_head": False}, "2 weights, but there are 5"),
        ("weighted-ebo", TinyNet, {"weights": [1, 2, 3], "fit_head": True}, "model's own logits"),
        ("multi-mds", TinyNet, {"block_weights": [1, 2]}, "2 block_weights, but there are 3"),
        ("mcd", TinyNet, {}, "needs a model with dropout"),
        ("rankfeat", NormedNet, {}, "mean of the last block's map"),
    ],
)
def test_what_is_missing_is_named(name, model, settings, message):
    with pytest.raises(MissingInputError, match=message):
        Scorer(model(), name, 0.2, **settings).fit(batches(60))


def test_rankfeat_refuses_a_map_of_one_position():
    with pytest.raises(MissingInputError, match="one position"):
        Scorer(TinyNet(), "rankfeat").fit([pixels[:, :, :1, :1] for pixels in UNLABELLED])


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("mcm", {"text_embeddings": [1, 2]}, r"shape \(classes, width\), not \(2,\)"),
        ("mcm", {"text_embeddings": ["a dog", "a cat"]}, "must be finite numbers"),
        ("mcm", {"text_embeddings": TEXTS[:1]}, "two rows"),
        ("weighted-ebo", {"weights": [1, float("nan")]}, "NaN"),
        ("weighted-ebo", {"weights": "absent.npy"}, "absent.npy"),
        ("weighted-ebo", {"weights": [0, -1]}, "above 0"),
        ("mcd", {"samples": 1}, "from 2"),
        ("nac", {"bins": 5}, "even"),
        ("vra", {"upper_percentile": 0.99}, "in percent"),
        ("vra", {"lower_percentile": 50, "upper_percentile": 40}, "below upper"),
        ("openmax", {"euclidean_share": 2}, "from 0 to 1"),
        ("mds-odin+trajectory", {}, "cannot be fused"),
    ],
)
def test_bad_settings_are_refused(name, settings, message):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        trajkern.create_detector(name, **settings)


def test_mcm_finds_the_embedding_of_a_tower_that_ends_in_a_projection(tmp_path):
    np.save(tmp_path / "texts.npy", texts := TEXTS[:, :5].numpy())
    with torch.no_grad():
        embed = TinyNet()
        expected = torch.cosine_similarity(embed(PIXELS)[:, None], TEXTS[:, :5], 2).softmax(1).amax(1)
        vectors, queries = embed(torch.cat(UNLABELLED)), embed(PIXELS)
    scorer = Scorer(TinyNet(), "mcm", text_embeddings=tmp_path / "texts.npy").fit(UNLABELLED)
    assert_close(scorer(PIXELS).score, expected)
    assert_close(scorer.partial_fit([images(100, seed=7)[0]])(PIXELS).score, expected)
    assert_close(Scorer(None, "mcm", text_embeddings=texts).fit(vectors)(queries).score, expected)


def test_mds_odin_refuses_a_reading_from_before_its_fit_or_from_another():
    model, detector = TinyNet(), trajkern.create_detector("mds-odin")
    train = trajkern.extract(model, batches(100), readings=detector.readings)
    with pytest.raises(MissingInputError, match="after the fit"):
        detector.fit(train).score(train)
    test = trajkern.extract(model, [PIXELS], readings=detector.readings)
    assert detector.score(test).isfinite().all()
    with pytest.raises(MissingInputError, match="after the fit"):
        detector.fit(train[:80]).score(test)


def test_mds_odin_is_tuned_and_ranked_on_images_that_can_be_read_once():
    model, val, ood = TinyNet(), batches(30, seed=1), [2 * images(30, seed=2)[0]]
    result = trajkern.tune("mds-odin", batches(100), iter(val), iter(ood), grid={"epsilon": [0, 0.1]}, model=model)
    scores = (result.best.score(trajkern.extract(model, each, readings=result.best.readings)) for each in (val, ood))
    assert trajkern.metrics.evaluate(*scores) == result.trials[0].metrics
    still = trajkern.create_detector("mds-odin", epsilon=0)
    ranked = trajkern.rank_detectors(batches(100), val, ood, detectors=[still, "mds", "klm", "mcm"], model=model)
    metrics = {trial.name: trial.metrics for trial in ranked.trials}
    assert metrics["mds-odin"] == metrics["mds"]
    assert "no default for text_embeddings" in ranked.skipped["mcm"]


@pytest.mark.parametrize("name", ["multi-mds", "pnml"])
def test_an_update_with_a_new_class_equals_one_fit(name):
    rows, head = trajkern.extract(TinyNet(), batches(150)), tuple(TinyNet().head.parameters())
    parts = rows[rows.labels != 1], rows[rows.labels == 1]
    updated = trajkern.create_detector(name).fit(parts[0], head=head).partial_fit(parts[1], head=head)
    whole = trajkern.create_detector(name).fit(Activations.concatenate(parts), head=head)
    assert_close(updated.score(rows), whole.score(rows))


def test_nac_tells_states_near_a_half_apart():
    """An unsure model's gradients are small, and the wide middle bins of pytorch-ood count them as well covered."""
    (reading,) = trajkern.create_detector("nac").readings
    states = torch.tensor([[0.003], [-0.003]]).repeat(50, 1)
    val, unsure = (
        trajkern.Activations(logits=torch.eye(100)[:, :2], readings={reading.key: [each]})
        for each in (states, states / 100)
    )
    scores = [trajkern.create_detector("nac", finest=each).fit(val, val).score(unsure) for each in ("centre", "tails")]
    assert [each.unique().tolist() for each in scores] == [[0], [1]]


def test_nac_warns_exactly_where_its_steepness_turns_the_ranking_over(recwarn):
    (reading,), random = trajkern.create_detector("nac").readings, torch.Generator().manual_seed(0)
    val, known, unsure = (
        Activations(logits=torch.zeros(200, 2), readings={reading.key: [size * states]})
        for size in (0.003, 0.003, 0.0003)
        for states in [torch.randn(200, 32, generator=random) / 3 + torch.arange(32) % 2 * 2 - 1]
    )
    for steepness, inverts in ((1, True), (1000, False)):
        recwarn.clear()
        detector = trajkern.create_detector("nac", steepness=steepness, full_count=200).fit(val, val)
        assert (trajkern.metrics.auroc(detector.score(known), detector.score(unsure)) < 0.6) == inverts
        assert any("try steepness=10 or more" in str(each.message) for each in recwarn) == inverts == bool(recwarn)
