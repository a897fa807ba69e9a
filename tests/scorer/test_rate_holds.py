"""The promised false-alarm rate holds, or the fit says why it may not."""

import pickle
import random
import re
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from tiny_net import TinyNet, batches, images, outliers
from torch import nn
from torch.utils.data import DataLoader, Dataset

from trajkern import Scorer
from trajkern.errors import CalibrationWarning
from trajkern.pipeline.augmentation import is_augmented

QUICK = {"k": 2}


def cautions_of(scorer, *data):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        scorer.fit(*data)
    assert all(each.filename == __file__ for each in caught)
    return [str(each.message) for each in caught if each.category is CalibrationWarning]


def colour_classifier():
    """It predicts the labels of `images`."""
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 3, bias=False))
    nn.init.eye_(model[2].weight)
    return model


@pytest.mark.parametrize(
    ("model", "fit_head", "labelled", "val", "warned"),
    [
        pytest.param(colour_classifier(), None, True, None, True, id="its own head"),
        pytest.param(colour_classifier(), None, False, None, True, id="no labels"),
        pytest.param(colour_classifier(), True, True, None, True, id="a new head for labels that it predicts"),
        pytest.param(colour_classifier(), None, True, batches(60, seed=1), False, id="val"),
        pytest.param(TinyNet(), None, True, None, False, id="labels that it does not predict"),
        pytest.param(TinyNet(0), None, False, None, False, id="no head"),
    ],
)
def test_calibrating_on_what_the_model_may_have_learnt_says_to_pass_val(model, fit_head, labelled, val, warned):
    train = batches(150) if labelled else [images(150)[0]]
    messages = cautions_of(Scorer(model, "knn", fit_head=fit_head), train, val)
    assert ["pass val (--val" in message for message in messages] == [True] * warned


def video(clips, frames, noise, seed):
    pixels, labels = (part.repeat_interleave(frames, 0) for part in images(clips, seed))
    return pixels + noise * torch.randn(pixels.shape, generator=torch.Generator().manual_seed(seed)), labels


def flagged_share(seed, clips, noise, shuffled, name, **settings):
    pixels, labels = video(clips, 5, noise, seed)
    order = torch.from_numpy(np.random.default_rng(seed).permutation(len(pixels))) if shuffled else slice(None)
    scorer = Scorer(TinyNet(0), name, seed=seed, fit_head=False, **settings)
    assert not cautions_of(scorer, zip(pixels[order].split(500), labels[order].split(500), strict=True))
    return float(scorer(video(1500, 1, noise, 1000 + seed)[0]).is_ood.float().mean())


@pytest.mark.parametrize(("noise", "shuffled"), [(0, True), (0.05, False)])
def test_each_image_five_times_keeps_the_rate(noise, shuffled):
    assert 0.01 < np.mean([flagged_share(seed, 300, noise, shuffled, "default", **QUICK) for seed in range(2)]) < 0.11


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fits", "clips", "noise", "shuffled", "name"),
    [
        (40, 500, 0, True, "default"),
        (40, 500, 0.05, False, "default"),
        (40, 500, 0.05, True, "knn"),
        (40, 500, 0.1, True, "knn"),
        (10, 3000, 0.02, True, "knn"),
    ],
)
def test_over_many_fits_duplicates_keep_the_rate(fits, clips, noise, shuffled, name):
    settings = QUICK if name == "default" else {"k": 2}
    shares = 100 * np.array([flagged_share(seed, clips, noise, shuffled, name, **settings) for seed in range(fits)])
    print(f"\n{name}, {clips} clips, noise {noise}: {shares.mean():.1f} ± {shares.std(ddof=1) / fits**0.5:.1f}%")
    assert 3.5 < shares.mean() < 6.5


@pytest.mark.parametrize(("clips", "frames"), [(20, 5), (10, 50)])
def test_too_few_distinct_images_are_named(clips, frames):
    (message,) = cautions_of(Scorer(TinyNet(0), "knn", fit_head=False, k=2), [video(clips, frames, 0, 0)])
    assert "too few distinct samples" in message


@pytest.mark.parametrize("noise", [0, 0.02])
def test_a_val_that_overlaps_train_is_named(noise):
    val = torch.cat([video(20, 1, noise, 0)[0], images(80, seed=1)[0]])
    (message,) = cautions_of(Scorer(TinyNet(0), "knn", fit_head=False), iter(batches(400)), iter([val]))
    assert re.match(f"val overlaps the fitted data: {'(18|19|20)' if noise else 20}%", message)


class Flipped(Dataset):
    def __init__(self, draw, seed=0):
        self.draw, (self.pixels, self.labels) = draw, images(120, seed)

    def __len__(self):
        return len(self.pixels)

    def __getitem__(self, index):
        return self.pixels[index].flip(-1) if self.draw() < 0.5 else self.pixels[index], self.labels[index]


def random_states():
    return (
        random.getstate(),
        np.random.get_state()[1].tolist(),
        np.random.get_state()[2],
        torch.get_rng_state().tolist(),
    )


@pytest.mark.parametrize("draw", [random.random, np.random.rand, lambda: torch.rand(())])
def test_augmentation_is_named_and_the_check_draws_no_random_number(draw):
    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    loader = DataLoader(Flipped(draw), 40, shuffle=True, generator=torch.Generator())
    before = random_states(), loader.generator.get_state().tolist()
    assert is_augmented(loader)
    assert (random_states(), loader.generator.get_state().tolist()) == before
    (message,) = cautions_of(Scorer(TinyNet(0), "knn"), loader)
    assert "train's data set gives two answers for one index" in message


@pytest.mark.parametrize("options", [{"batch_size": None}, {"batch_size": 8, "num_workers": 1}])
def test_augmentation_is_seen_however_the_loader_batches(options):
    torch.manual_seed(0)
    assert is_augmented(DataLoader(Flipped(lambda: torch.rand(())), **options))
    assert not is_augmented(DataLoader(Flipped(lambda: 0), **options))


def test_only_the_augmented_loader_is_named():
    torch.manual_seed(0)
    plain, flipped = DataLoader(Flipped(lambda: 1), 40), DataLoader(Flipped(lambda: torch.rand(()), 1), 40)
    (message,) = cautions_of(Scorer(TinyNet(0), "knn"), plain, flipped)
    assert message.startswith("val's data set")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ["default", "knn", "mds", "ebo", "msp", "trajectory"])
def test_without_spread_rounding_does_not_flag_the_very_same_input(name):
    image = images(1)[0]
    scorer = Scorer(TinyNet(), name, fit_head=False, **{"default": QUICK, "trajectory": {"epochs": 1}}.get(name, {}))
    scorer.fit([(image.expand(size, -1, -1, -1), size * [0]) for size in (64, 64, 7)])
    last_bits = 1 + 1e-7 * torch.randn(20, 3, 6, 6, generator=torch.Generator().manual_seed(0))
    for batch in (image, image.expand(3, -1, -1, -1), image * last_bits):
        assert not scorer(batch).is_ood.any()
    if name == "default":
        assert scorer(image + 0.05).is_ood.all()
        assert not scorer.export(image).module()(image * last_bits)["is_ood"].any()


def test_rounding_does_not_flag_a_frequent_input_that_scores_lowest():
    pixels, blank = images(100, seed=1)[0], outliers(1)
    scorer = Scorer(TinyNet(0), "knn").fit([images(200)[0]], [pixels, blank.expand(30, -1, -1, -1)])
    assert not scorer(blank * (1 + 1e-7 * torch.randn(20, 3, 6, 6))).is_ood.any()


def test_print_shows_what_was_fitted_and_a_file_keeps_it(tmp_path):
    scorer = Scorer(TinyNet(), fit_head=False, **QUICK)
    assert str(scorer) == "Scorer(TinyNet, 'default', false_alarm_rate=0.05, k=2), not fitted"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        scorer.fit(batches(200))
    assert str(scorer).splitlines()[1:5] == [
        "  blocks:      3 (blocks.0, blocks.1, blocks.2)",
        "  head:        the model's own",
        "  fitted on:   136 samples of train and 24 held-out samples",
        "  calibration: 40 samples of train",
    ]
    assert str(scorer).splitlines()[5].startswith("  beware:      THE FALSE-ALARM RATE MAY BE FAR ABOVE 5%")
    scorer.save(tmp_path / "scorer")
    assert str(Scorer.load(tmp_path / "scorer", TinyNet())) == str(pickle.loads(pickle.dumps(scorer))) == str(scorer)
    assert "beware" not in str(scorer.fit(batches(200), batches(60, seed=1)))


def test_print_shows_what_an_old_file_knows():
    path = Path(__file__).parent / "fixtures/version1.safetensors"
    text = str(Scorer.load(path, TinyNet()))
    assert "blocks:      3" in text
    assert "an earlier release made this fit" in text


def test_default_on_a_network_of_one_hidden_layer_has_no_trajectory_term(tmp_path):
    torch.manual_seed(0)
    model, rows = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 2)), torch.randn(400, 6) + 3
    scorer = Scorer(model).fit([rows[:300]], [rows[300:]])
    scorer.save(tmp_path / "scorer")
    loaded = Scorer.load(tmp_path / "scorer", model)
    assert "too few for a trajectory" in str(loaded)
    assert torch.equal(loaded(rows).score, scorer(rows).score)
    assert loaded(-rows).is_ood.all()
    assert len(loaded.explain(rows[:1]).neighbours) == 5


@pytest.mark.parametrize(
    ("clips", "frames", "noise", "drifts", "labelled"),
    [(150, 5, 0.2, False, True), (150, 5, 0.2, False, False), (40, 20, 0.2, True, True), (9, 80, 0.1, False, True)],
)
def test_frames_that_are_too_unlike_to_be_duplicates_are_named(clips, frames, noise, drifts, labelled):
    pixels, labels = video(clips, frames, 0, 0)
    steps = noise * torch.randn(clips, frames, 3, 6, 6, generator=torch.Generator().manual_seed(0))
    pixels = pixels + (steps.cumsum(1) if drifts else steps).flatten(0, 1)
    train, scorer = [(pixels, labels) if labelled else pixels], Scorer(TinyNet(0), "knn", fit_head=False, k=2)
    (message,) = cautions_of(scorer, train)
    assert "as frames of a video are" in message
    assert not cautions_of(scorer, train, [images(60, seed=1)[0]])


@pytest.mark.parametrize("labelled", [True, False])
def test_rows_in_the_order_of_their_classes_are_no_video(labelled):
    pixels, labels = images(300)
    order = labels.argsort(stable=True)
    pixels = (pixels + 3 * torch.eye(3)[labels][:, :, None, None])[order]
    assert not cautions_of(Scorer(TinyNet(0), "knn", fit_head=False), [(pixels, labels[order]) if labelled else pixels])


@pytest.mark.parametrize("fit_head", [None, False])
def test_a_model_with_one_logit_gives_both_labels_and_says_to_pass_val(fit_head):
    torch.manual_seed(0)
    model, rows = nn.Sequential(nn.Linear(4, 1, bias=False)), torch.randn(200, 4)
    labels, scorer = (model(rows)[:, 0] > 0).long(), Scorer(model, "knn", fit_head=fit_head)
    (message,) = cautions_of(scorer, [(rows, labels)])
    assert "pass val (--val" in message
    assert (scorer(rows).label == labels).float().mean() > 0.95
