"""The group that cannot be told from the best, against other routes and in simulation."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from tables_of_results import scored

from trajkern import metrics, study
from trajkern.study.report import resampling

DISTANCES = {"a": 2, "b": 2, "c": 1.6, "d": 0}


def test_the_error_is_that_of_a_paired_bootstrap(tmp_path):
    table = scored(tmp_path, {"a": 1.3, "b": 1.2}, images=300, datasets=2)
    found, random = study.compare_detectors(table, tmp_path).table.loc[["a", "b"]], np.random.default_rng(0)
    files, means = [dict(np.load(tmp_path / name)) for name in table["scores"].unique()], []
    for _ in range(1000):
        drawn = {name: random.integers(300, size=300) for name in files[0]}
        sets = [{name: each[name][drawn[name]] for name in each} for each in files]
        means.append([50 * sum(metrics.auroc(each["id"], each[f"ood/s{n}"]) for n in range(2)) for each in sets])
    np.testing.assert_allclose((found["high"] - found["low"]) / 3.92, np.std(means, 0), rtol=0.08)
    lead = abs(found["auroc"].diff().iloc[1]) / np.diff(means).std()
    assert stats.norm.isf(found["p"].min() / 2) == pytest.approx(lead, rel=0.15)


@pytest.mark.parametrize(("detectors", "seeds"), [(2, 1), (12, 1), (12, 3)])
def test_equal_detectors_stay_together(detectors, seeds, monkeypatch):
    monkeypatch.setattr(resampling, "_RESAMPLES", 399)
    random, together, covered = np.random.default_rng(0), [], []
    truth = 100 * stats.norm.cdf(1 / np.sqrt(2))
    for _ in range(150):
        inside, outside = random.normal(size=(2, detectors, 200))
        placed = [np.transpose(each) for each in zip(*map(resampling.placements, inside + 1, outside), strict=True)]
        by_seed = placed[0].mean(0) + random.normal(0, 5 * (seeds > 1), (seeds, detectors))
        means = by_seed.mean(0)
        error = np.vstack([resampling.image_error(placed, [1, 1]), resampling.seed_error(by_seed - means)])
        together.append((resampling.resampled_p(means, error) > 0.05).all())
        covered.append(abs(means - truth) < 1.96 * np.linalg.norm(error, axis=0))
    assert min(np.mean(together), np.mean(covered)) > 0.91


def test_a_real_lead_is_found_and_a_tie_is_not_broken(tmp_path):
    table = scored(tmp_path, DISTANCES, images=400)
    assert set(study.compare_detectors(table, tmp_path).leaders) == {"a", "b"}
    assert "2 of 4 detectors cannot be told from the best" in study.summarise(table, tmp_path)
    assert "a is the best of 3, by more than chance" in study.summarise(table[table["detector"] != "b"], tmp_path)


def test_seeds_and_models_add_no_images(tmp_path):
    table = scored(tmp_path, DISTANCES)
    once = study.compare_detectors(table, tmp_path).table
    for column in ("seed", "model"):
        again = pd.concat([table.assign(**{column: str(number)}) for number in range(3)])
        pd.testing.assert_frame_equal(study.compare_detectors(again, tmp_path).table, once, atol=0.03)
        uneven = study.compare_detectors(again[1:], tmp_path)
        assert (len(uneven.dropped), uneven.evidence) == (column == "model", "scores")


def test_a_lead_within_the_spread_of_the_seeds_is_none(tmp_path):
    table = scored(tmp_path, {"a": 1, "b": 1}, seeds=3, images=3000, seed_deviation=0.4)
    alone = [study.compare_detectors(part, tmp_path).leaders for _, part in table.groupby("seed")]
    assert min(map(len, alone)) == 1
    assert len(study.compare_detectors(table, tmp_path).leaders) == 2


@pytest.mark.parametrize("images", [1, 100])
def test_perfect_scores_leave_some_doubt_and_stay_in_range(tmp_path, images):
    found = study.compare_detectors(scored(tmp_path, {"a": 20, "b": 20, "c": -20}, images=images), tmp_path)
    assert found.table["low"]["a"] < 99 < found.table["high"]["a"] == 100
    assert (found.table["low"]["c"], found.leaders) == (0, ["a", "b", "c"] if images == 1 else ["a", "b"])


def test_without_scores_the_group_is_larger_and_without_intervals_it_is_all(tmp_path):
    table = scored(tmp_path, DISTANCES, images=400).drop(columns="scores")
    bounded = study.compare_detectors(table.assign(auroc_low=table["auroc"] - 2.5, auroc_high=table["auroc"] + 2))
    assert (bounded.evidence, set(bounded.leaders)) == ("intervals", {"a", "b", "c"})
    bare = study.compare_detectors(table)
    assert (bare.evidence, set(bare.leaders)) == ("none", set(DISTANCES))
    assert "cannot show whether its lead is more than chance" in " ".join(study.summarise(table).split())


@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        (lambda path: path.unlink(), "there is no file"),
        (lambda path: path.write_bytes(path.read_bytes()[:500]), "cannot be read"),
        (lambda path: np.savez(path, id=np.ones(3)), "cannot be read"),
        (lambda path: path.write_bytes(path.with_name("9.npz").read_bytes()), "gives an AUROC of"),
        (lambda path: np.savez(path, **{k: v.repeat(2) for k, v in np.load(path).items()}), "others have 200"),
    ],
)
def test_scores_that_are_not_the_tables_are_not_used(tmp_path, damage, problem):
    table = scored(tmp_path, DISTANCES)
    damage(tmp_path / "0.npz")
    assert study.compare_detectors(table, tmp_path).evidence == "none"
    assert problem in " ".join(study.summarise(table, tmp_path).split())


def test_ranks_that_may_be_chance_name_nobody():
    aurocs = np.array([[3, 2, 1]] * 3 + [[3, 1, 2], [1, 3, 2]]).ravel() + 80.0
    table = pd.DataFrame({"model": np.repeat(list("vwxyz"), 3), "detector": list("abc") * 5, "auroc": aurocs})
    assert "differ no more than chance allows" in study.summarise(table.assign(dataset="s", category="far"))
