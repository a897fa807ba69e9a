"""`tune` and `rank_detectors` with a model."""

import pytest
import torch
from tiny_net import TinyNet, batches, outliers

import trajkern

pytestmark = pytest.mark.filterwarnings("ignore::trajkern.errors.SmallDataWarning")

OOD = [outliers(40) / 4]


def test_odins_grid_runs_its_passes_on_the_validation_images_alone():
    model, rows = TinyNet(), []
    model.register_forward_hook(lambda _, inputs, output: rows.append(len(output)))
    result = trajkern.tune("odin", iter(batches(200)), iter(batches(60, seed=1)), OOD, model=model)
    assert len(result.trials) == 8
    assert len({trial.metrics for trial in result.trials}) > 1
    assert sum(rows) == 6 + 200 + (1 + 8) * (60 + 40)  # 6 for the trace and its check


def test_every_detector_is_ranked_and_the_winner_goes_into_a_scorer():
    model, names = TinyNet(0), ["yew", "oak", "elm"]
    result = trajkern.rank_detectors(batches(300, names=names), batches(90, seed=1, names=names), OOD, model=model)
    assert sorted(trial.name for trial in result.trials) == trajkern.list_detectors()
    assert result.trials[0].metrics.auroc > 0.99
    scorer = trajkern.Scorer(model, result.best).fit(batches(300, names=names))
    assert scorer(OOD[0]).is_ood.float().mean() > 0.9


def test_without_labels_or_a_head_the_others_are_still_ranked():
    train, val = ([pixels for pixels, _ in batches(100, seed)] for seed in (0, 1))
    result = trajkern.rank_detectors(train, val, OOD, model=TinyNet(0), detectors=["knn", "odin", "mds"], tuned=False)
    assert [(trial.name, trial.settings) for trial in result.trials] == [("knn", {})]
    assert result.skipped["odin"].startswith("the data has no logits")


def test_the_fitted_head_reproduces_the_winners_figures():
    model, val = TinyNet(0), batches(100, seed=1)
    result = trajkern.tune("gen", batches(200), val, OOD, model=model)
    scores = (result.best.score(trajkern.extract(model, each, head=result.head)) for each in (val, OOD))
    assert trajkern.metrics.evaluate(*scores) == result.trials[0].metrics
    singular_values = torch.linalg.svdvals(result.head[0].double())
    assert singular_values[-1] < 2e-7 * singular_values[0]  # well below vim's cutoff


def test_val_may_have_a_class_that_train_lacks():
    train, val = batches(200, names=list("abc")), batches(100, seed=1, names=list("abd"))
    result = trajkern.rank_detectors(train, val, OOD, model=TinyNet(0), detectors=["gram", "tempscale"])
    assert (len(result.trials), result.skipped) == (2, {})


@pytest.mark.parametrize(("fit_head", "fitted"), [(0, False), ("path", True)])
def test_fit_head_means_what_it_does_for_a_scorer(fit_head, fitted):
    result = trajkern.tune("msp", batches(150), batches(60, 1), [outliers(20)], model=TinyNet(), fit_head=fit_head)
    assert (result.head is not None) == fitted


class WithAuxiliary(TinyNet):
    def __init__(self):
        super().__init__(3)
        self.auxiliary = torch.nn.Conv2d(8, 4, 1)

    def forward(self, x):
        self.auxiliary(x := self.stem(x))
        return self.head(self.blocks(x).mean((2, 3)))


def test_a_choice_of_layers_that_nac_cannot_use_does_not_stop_a_ranking():
    data, options = (batches(60), batches(60, seed=1), OOD), {"model": WithAuxiliary(), "tuned": False}
    skipped = trajkern.rank_detectors(*data, layers=[], **options).skipped
    assert "none is recorded" in skipped["nac"]
    plain, more = (
        trajkern.rank_detectors(*data, detectors="nac", layers=layers, **options).trials[0].metrics.auroc
        for layers in (["blocks.1"], ["auxiliary", "blocks.1"])
    )
    assert more == pytest.approx(plain, abs=0.01)


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_a_scripted_model_is_refused_by_name():
    with pytest.raises(TypeError, match="TorchScript"):
        trajkern.rank_detectors(OOD, OOD, OOD, model=torch.jit.script(torch.nn.Linear(2, 2)))
