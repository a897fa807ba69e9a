"""Grid search, and ranking."""

from itertools import combinations

import pytest
import torch
from synthetic_paths import classified, create, head, pieces, with_readings

import trajkern
from trajkern import rank_detectors, tune
from trajkern.detectors.statistics import routes
from trajkern.detectors.statistics.moments import RoundedClassMoments
from trajkern.errors import MissingInputError, TooLittleDataError
from trajkern.ops import KnnBank

pytestmark = pytest.mark.filterwarnings("ignore::trajkern.errors.SmallDataWarning")

SIZES = {"widths": (12, 12, 100), "classes": 12}
TRAIN, ID, HEAD = classified(600, 0, **SIZES), classified(120, 1, **SIZES), head(100, 12)
OOD = classified(120, 2, **SIZES)
OOD = OOD.replace(features=0.8 * OOD.features + 0.2 * OOD.features.roll(1, 0), logits=0.7 * OOD.logits)
OTHER_VALUES = {
    "temperature": [2, 5],
    "epsilon": [0.0014, 0.0028],
    "gamma": [0.1, 2],
    "top_m": [2, 10],
    "k": [2, 5],
    "fraction": [0.1, 0.5],
    "dim": [5, 60],
    "percentile": [70, 90],
    "percentiles": [(60, 65), (60, 99), (95, 99)],
    "metric": ["inner_product", "euclidean", "cosine"],
    "distance_as_normalizer": [True, False],
    "alpha": [1e-4, 0.1],
    "orders": [1, 3],
    "parameters": ["all", "head"],
    "bins": [10, 50],
    "steepness": [10, 100],
    "full_count": [5, 50],
    "finest": ["centre", "tails"],
    "ridge": [1e-3, 0.1],
    "power": [1, 4],
    "lower_percentile": [1, 60],
    "upper_percentile": [70, 99],
    "block_weights": [(1, 1, 1), (1, 0, 2)],
    "tail_size": [5, 25],
    "euclidean_share": [0.1, 1],
    "logit_score": ["energy", "mls", "msp", "gen", "none"],
    "reduction": ["max", "mean"],
    "explained": [0.5, 0.9],
    "fourier_features": [50, 60],
    "exponent": [1, 2],
    "logit_weight": [1, 4],
    "msp_weight": [0.1, 1],
    "heads": [2, 3],
    "perturbation": [1, 2],
    "smoothing": [(4, 15), (40, 15), (40, 25)],
}


def counting(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: calls.append(args) or original(*args, **kwargs))
    return calls


@pytest.mark.parametrize(
    "name", sorted({*trajkern.list_detectors()} - {"trajectory", "default", "gated-shortfall", "gated-surprise"})
)
def test_each_setting_changes_the_scores(name):
    values = OTHER_VALUES | {"variant": {"adascale": "al", "kernel-pca": ["cop", "corp"]}.get(name, "bps")}
    fixed = {"variant": "corp", "fourier_features": 50} if name == "kernel-pca" else {}  # "cop" has no Fourier features
    assert create(name).search_space.keys() <= create(name).setting_names()
    for setting in create(name).setting_names() - {"std"}:
        detectors = [create(name, **fixed | {setting: value}) for value in values[setting]]
        train, val, test = (with_readings(a, [r for d in detectors for r in d.readings]) for a in (TRAIN, ID, OOD))
        trajkern.fit_together(detectors, train, val, HEAD)
        for first, second in combinations(trajkern.score_together(detectors, test), 2):
            assert not torch.allclose(first, second, rtol=1e-7), setting


def test_the_grids_are_the_studys():
    assert {
        name: dict(create(name).search_space) for name in ("odin", "gen", "knn", "ash", "react", "dice", "fdbd")
    } == {
        "odin": {"temperature": (1, 10, 100, 1000), "epsilon": (0.0014, 0.0028)},
        "gen": {"gamma": (0.01, 0.1, 0.5, 1, 2, 5, 10), "top_m": (10, 50, 100, 200, 500, 1000)},
        "knn": {"k": (50, 100, 200, 500, 1000)},
        "ash": {"percentile": tuple(range(65, 100, 5))},
        "react": {"percentile": (70, 80, 85, 90, 95, 99)},
        "dice": {"percentile": (10, 30, 50, 70, 90)},
        "fdbd": {"distance_as_normalizer": (True, False)},
    }
    assert create("scale").search_space == create("ash+trajectory").search_space == create("ash").search_space


@pytest.mark.parametrize("metric", ["auroc", "fpr95"])
@pytest.mark.parametrize("name", ["gen", "knn", "ash", "react", "dice", "scale", "fdbd", "nci", "adascale", "msp"])
def test_each_trial_is_what_a_separate_fit_gives(name, metric):
    inside, outside = (with_readings(acts, create(name).readings) for acts in (ID, OOD))
    result = tune(name, pieces(TRAIN, 100), inside, pieces(outside, 50), head=HEAD, metric=metric)
    for trial in result.trials:
        alone = create(name, **trial.settings).fit(TRAIN, inside, HEAD)
        assert trajkern.metrics.evaluate(alone.score(inside), alone.score(outside)) == trial.metrics
    values = [getattr(trial.metrics, metric) for trial in result.trials]
    assert values == sorted(values, reverse=metric == "auroc")
    assert trajkern.metrics.evaluate(result.best.score(inside), result.best.score(outside)) == result.trials[0].metrics


@pytest.mark.parametrize(("name", "searches"), [("knn", 2), ("knn+trajectory", 3)])
def test_the_knn_grid_costs_one_search_of_each_set_and_skips_what_is_too_large(name, searches, monkeypatch):
    calls, trained = counting(monkeypatch, KnnBank, "_search"), counting(monkeypatch, routes, "fit_surprise")
    result = tune(create(name), TRAIN, ID, OOD)
    assert (len(calls), len(trained)) == (searches, searches - 2)
    assert sorted(trial.settings["k"] for trial in result.trials) == [50, 100, 200, 500]
    given = " hidden=32 epochs=3" if "+" in name else ""
    assert result.skipped == {f"{name}{given} k=1000": "k = 1000 is more than the 600 rows in the bank"}


def test_vim_is_refitted_for_each_dimension_from_one_pass(monkeypatch):
    chunks, decompositions = (
        counting(monkeypatch, RoundedClassMoments, "add"),
        counting(monkeypatch, torch.linalg, "eigh"),
    )
    result = tune("vim", TRAIN, ID, OOD, head=HEAD, grid={"dim": torch.tensor([5, 30, 60])})
    assert (len(chunks), len(decompositions), len({trial.metrics for trial in result.trials})) == (1, 1, 3)


def test_a_grid_that_is_all_too_large():
    result = tune("vim", TRAIN, ID, OOD, head=HEAD)
    assert ([trial.settings for trial in result.trials], len(result.skipped)) == ([{}], 2)
    with pytest.raises(TooLittleDataError, match="knn k=601: k = 601 is more"):
        tune("knn", TRAIN, ID, OOD, grid={"k": [601]})


def test_other_settings_stay_and_the_first_of_equals_wins():
    recipe = create("gen", gamma=3)
    result = tune(recipe, TRAIN, ID, OOD, grid={"top_m": [500, 100, 1000]})
    assert (result.best.settings, recipe.fitted) == ({"gamma": 3, "top_m": 500}, False)


def test_ranking_returns_the_best_and_says_what_it_skipped():
    names = ["msp", "klm", "knn", "dice", "odin", "gram", create("trajectory")]
    result = rank_detectors(
        TRAIN, ID, classified(99, 3, **SIZES, ood=True).replace(logits=ID.logits[:99]), detectors=names
    )
    assert sorted(trial.name for trial in result.trials) == ["klm", "knn", "msp", "trajectory"]
    assert result.best.name == result.trials[0].name in ("knn", "trajectory")
    assert result.skipped["dice"] == "the data has no head"
    assert "needs the images" in result.skipped["odin"] == result.skipped["gram"]
    assert str(result).splitlines()[1].startswith(result.best.name)


def test_ranking_does_not_judge_a_detector_on_rows_that_it_was_fitted_on():
    """With a class for each row, KLM's templates are those rows themselves."""
    noise = 3 * torch.randn(400, 2000, generator=torch.Generator().manual_seed(0))
    inside, outside = (trajkern.Activations(logits=part) for part in noise.chunk(2))
    assert tune("klm", inside, inside, outside).trials[0].metrics.auroc > 0.95
    assert rank_detectors(inside, inside, outside, detectors=["klm"]).trials[0].metrics.auroc < 0.6


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"detector": "odin"}, MissingInputError, "odin: it needs the images"),
        ({"detector": 3}, TypeError, "a name or a Detector"),
        ({"grid": {"kk": [1]}}, TypeError, "no setting 'kk'"),
        ({"grid": {"k": 3}}, ValueError, "a list of values for k"),
        ({"metric": "accuracy"}, ValueError, "metric must be one of 'auroc'"),
        ({"ood_val": OOD[:0]}, ValueError, "ood_val is empty"),
        ({"id_val": torch.ones(3, 2)}, TypeError, "id_val must be an Activations"),
        ({"layers": ["a"]}, ValueError, "go with model"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        tune(**{"detector": "knn", "train": TRAIN, "id_val": ID, "ood_val": OOD} | arguments)


def test_ranking_skips_what_the_data_turns_out_not_to_suit():
    train, *vals = (acts.replace(states=acts.states[:1], labels=acts.labels + 100) for acts in (TRAIN, ID, OOD))
    result = rank_detectors(train, *vals, detectors=["she", "tempscale", "trajectory", "mds+trajectory", "mds"])
    assert [trial.name for trial in result.trials] == ["mds"]
    assert "number the logits' columns" in result.skipped["she"]
    assert "two blocks" in result.skipped["trajectory"] == result.skipped["mds+trajectory"]


def test_variants_of_one_detector_can_be_told_apart():
    variants = [trajkern.create_detector("ash", variant=variant) for variant in "ps"]
    result = rank_detectors(TRAIN, ID, OOD, detectors=variants, head=HEAD)
    assert sorted(trial.settings["variant"] for trial in result.trials) == ["p", "s"]
    assert len(rank_detectors(TRAIN, ID, OOD, detectors=variants[0], head=HEAD).trials) == 1


@pytest.mark.parametrize(("options", "message"), [({"grid": [1, 2]}, "grid must map"), ({"k": 2}, "no option 'k'")])
def test_wrong_options_are_named(options, message):
    with pytest.raises(TypeError, match=message):
        tune("knn", TRAIN, ID, OOD, **options)


def test_too_small_a_val_skips_only_the_detectors_that_fit_on_it():
    rows = trajkern.Activations(logits=torch.randn(100, 4, generator=torch.Generator().manual_seed(0)))
    ranking = trajkern.rank_detectors(rows, rows[:3], rows[3:6], detectors=["msp", "klm"])
    assert (ranking.best.name, list(ranking.skipped)) == ("msp", ["klm"])


@pytest.mark.parametrize(("classes", "skipped"), [(100, []), (101, ["gmm", "weiper"])])
def test_with_many_classes_the_costliest_are_ranked_only_if_named(monkeypatch, classes, skipped):
    monkeypatch.setattr("trajkern.tuning.search.list_detectors", lambda: ["gmm", "msp", "weiper"])
    sizes = {"widths": (4, 4), "classes": classes}
    data = [classified(classes, seed, **sizes).replace(labels=torch.arange(classes)) for seed in range(3)]
    options = {"head": head(4, classes), "tuned": False}
    result = rank_detectors(*data, **options)
    assert sorted(result.skipped) == skipped
    assert all("name it in `detectors`" in reason for reason in result.skipped.values())
    assert not rank_detectors(*data, detectors=["gmm", "weiper"], **options).skipped


class Centring(trajkern.detectors.Detector):
    needs = ("features",)
    step: str = "evaluate"

    def update(self, batch):
        if self.step == "update":
            batch.features.sub_(1)

    def evaluate(self, batch):
        return -(batch.features.sub_(1) if self.step == "evaluate" else batch.features).norm(dim=1)


@pytest.mark.parametrize("step", ["update", "evaluate"])
def test_a_detector_may_not_change_the_rows_that_others_read(step):
    train, inside, outside = (trajkern.Activations(acts.features.clone()) for acts in (TRAIN, ID, OOD))
    with pytest.raises(RuntimeError, match="Centring changes the batch's tensors in place"):
        rank_detectors(train, inside, outside, detectors=[Centring(step=step), "kernel-pca"], tuned=False)
    assert Centring(step=step).fit(train).score(inside).isfinite().all()
