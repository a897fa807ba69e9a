"""Explanations, probes, analysis, tuning and metrics, with their inputs on a CUDA device."""

from dataclasses import asdict

import pytest
import torch
from tiny_net import TinyNet, batches, images, outliers

import trajkern
from trajkern import analysis, metrics

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore::trajkern.errors.SmallDataWarning")]


@pytest.fixture
def gpu():
    """The last device, so that with two of them, code which assumes the current one fails."""
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield torch.device("cuda", torch.cuda.device_count() - 1)


@pytest.fixture(scope="module")
def sets():
    """For training, for validation, and OOD."""
    return [trajkern.extract(TinyNet(), data) for data in (batches(150), batches(30, seed=1), [outliers(12)])]


def test_an_explanation_is_the_cpus(gpu, tmp_path):
    scorer = trajkern.Scorer(TinyNet().to(gpu), fit_head="path").fit(batches(150, names=["red", "green", "blue"]))
    scorer.save(tmp_path / "scorer.safetensors")
    image = images(1, seed=1)[0]
    there, here = scorer.explain(image), trajkern.Scorer.load(tmp_path / "scorer.safetensors", TinyNet()).explain(image)
    assert there.label == here.label == "red"
    assert there.score == pytest.approx(here.score, abs=1e-2)
    assert {each.position for each in there.neighbours} == {each.position for each in here.neighbours}


def test_path_probes_agree_with_the_cpu(gpu, sets):
    train, val, _ = sets
    there = trajkern.PathClassifier().fit(train.to(gpu)).predict_proba(val.to(gpu))
    assert there.device == gpu
    torch.testing.assert_close(there.cpu(), trajkern.PathClassifier().fit(train).predict_proba(val), atol=0.05, rtol=0)


def test_the_analysis_agrees_with_the_cpu(gpu, sets):
    devices = (sets[0].to(gpu), sets[0])
    there, here = (analysis.profile(acts) for acts in devices)
    torch.testing.assert_close(asdict(there), asdict(here), atol=1e-3, rtol=1e-3, check_device=False)
    there, here = (analysis.continuity(acts, hidden=8, epochs=1) for acts in devices)
    assert (there.matched, there.gru) == pytest.approx((here.matched, here.gru), abs=0.02)


def test_ranking_agrees_with_the_cpu(gpu, sets):
    def aurocs(data):
        result = trajkern.rank_detectors(*data, detectors=["msp", "gen", "knn", "mds"])
        return {trial.name: trial.metrics.auroc for trial in result.trials}

    assert aurocs([acts.to(gpu) for acts in sets]) == pytest.approx(aurocs(sets), abs=0.01)


def test_metrics_take_tensors_on_the_device(gpu):
    high, low = torch.tensor([0.9, 0.8, 0.3]), torch.tensor([0.5, 0.1, 0.2])
    assert metrics.evaluate(high.to(gpu), low.to(gpu)) == metrics.evaluate(high, low)
    expected = metrics.calibration_error(high, high > low)
    assert metrics.calibration_error(high.to(gpu), (high > low).to(gpu)) == expected
