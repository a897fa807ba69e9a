"""A model on an Apple GPU, which has no float64. These run on a stand-in for one, never on the real thing."""

import numpy as np
import pytest
import torch
from stand_in.apple import AppleGpu
from tiny_net import TinyNet, batches, images, outliers, trained_net, with_dropout

import trajkern
from trajkern.cli import main
from trajkern.errors import InputMismatchWarning
from trajkern.ops import KnnBank, Mahalanobis

pytestmark = pytest.mark.filterwarnings(
    "ignore::trajkern.errors.SmallDataWarning", "ignore::trajkern.errors.CalibrationWarning"
)

QUICK = ["default", "msp", "odin", "mds-odin", "mcd", "patches"]
NEED_ARRAYS = ["mcm", "weighted-ebo"]
OTHERS = sorted({*trajkern.list_detectors(conditional=True)} - {*QUICK, *NEED_ARRAYS})
QUERIES = torch.cat([images(6, seed=1)[0], outliers(4)])


@pytest.fixture
def gpu():
    with AppleGpu() as mode:
        yield mode
    assert mode.operations


def assert_same(actual, expected):
    assert actual.is_cpu
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-3 * float(expected.abs().max()))


def test_the_stand_in_refuses_float64_and_mixed_devices(gpu):
    ones = torch.ones(2, device="mps")
    assert (ones.device.type, ones.is_mps, ones.is_cuda, ones.is_cpu) == ("mps", True, False, False)
    for work in (ones.double, lambda: ones.sum(dtype=torch.float64), lambda: torch.ones(2).double().to("mps")):
        with pytest.raises(TypeError, match="float64"):
            work()
    with pytest.raises(RuntimeError, match="same device"):
        ones + torch.ones(2)


@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in OTHERS)])
def test_a_scorer_gives_what_it_gives_on_the_cpu(name):
    model = {"default": trained_net, "mcd": with_dropout}.get(name, TinyNet)
    train = batches(150, names=None if name == "default" else [3, 7, 42])  # the others fit a head
    expected = trajkern.Scorer(model(), name).fit(train)(QUERIES)
    with AppleGpu():
        scorer = trajkern.Scorer(net := model().to("mps"), name).fit([(x.to("mps"), y) for x, y in train])
        for inputs in (QUERIES.to("mps"), QUERIES.double()):
            assert_same(scorer(inputs).score, expected.score)
        assert next(net.parameters()).is_mps


def test_the_life_of_a_scorer(gpu, tmp_path):
    trajkern.Scorer(TinyNet()).to("mps").fit(batches(200)).save(path := tmp_path / "scorer")
    scorer = trajkern.Scorer.load(path, TinyNet().to("mps"))
    scorer.partial_fit(batches(100, seed=2)).calibrate(batches(100, seed=3))
    out = scorer(QUERIES.to("mps"))
    assert out.is_ood[6:].all()
    assert not trajkern.Monitor(scorer).update(scorer(QUERIES[:6])).alarm
    assert scorer.explain(QUERIES[0].to("mps")).score == pytest.approx(float(out.score[0]), rel=1e-3)
    with pytest.warns(InputMismatchWarning):
        scorer((255 * QUERIES.sigmoid()).to("mps"))
    assert_same(scorer.to("cpu")(QUERIES).score, out.score)


def test_vectors_and_ops(gpu):
    rows = torch.randn(120, 8, generator=torch.Generator().manual_seed(0))
    there, labels = rows.to("mps"), (rows[:, 0] > 0).long()
    assert_same(KnnBank(there).to("mps").kth_distance(there, 2), KnnBank(rows).kth_distance(rows, 2))
    assert_same(Mahalanobis(there[:1], torch.eye(8, device="mps")).nearest(there)[0], (rows - rows[0]).square().sum(1))
    assert_same(trajkern.audit(there, labels.to("mps")).score, trajkern.audit(rows, labels).score)
    on_cpu = trajkern.Scorer(None).fit([(rows, labels)])
    assert_same(trajkern.Scorer(None).to("mps").fit([(there, labels)])(there).score, on_cpu(rows).score)
    acts = trajkern.Activations(there, labels=labels.to("mps"))
    assert trajkern.create_detector("mds").to("mps").fit(acts).score(acts).isfinite().all()


@pytest.mark.slow
def test_the_commands(gpu, tmp_path, monkeypatch):
    pytest.importorskip("timm")
    pytest.importorskip("trajkern.study")
    import samples
    import tiny_study

    monkeypatch.chdir(tmp_path)
    samples.write_images(tmp_path / "train", 40, seed=0)
    samples.write_model(tmp_path / "model", seed=0, layers=(2, 2, 1, 1))
    tiny_study.write(tmp_path, ('"ebo"', '"odin"'))
    np.save("vectors.npy", np.random.default_rng(0).normal(size=(100, 8)))
    for line in (
        "fit train --model model --out scorer",
        "score scorer train --out scores.csv",
        "explain scorer train/blue/0.png",
        "audit train --model model --out audit",
        "audit vectors.npy --out audit",
        "fit vectors.npy --out vectors",
        "analyse train --model model --out analysis.png",
        "probe train --model model --seeds 0",
        "study study.toml --out study",
    ):
        assert main([*line.split(), "--device", "mps", "--traceback"]) == 0, line
