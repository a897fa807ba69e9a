"""With the real pytorch-ood: its detectors' scores, and ours behind its interface."""

import pytest
import torch
from sequence_models import bert, padded, sentences, text_batches
from synthetic_paths import assert_close, classified, head
from tiny_net import TinyNet, batches, images, outliers
from torch.utils.data import DataLoader, TensorDataset

import trajkern

pytorch_ood = pytest.importorskip("pytorch_ood")

from pytorch_ood_peers import peers  # noqa: E402

from trajkern.integrations.pytorch_ood import PytorchOodDetector  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::trajkern.errors.SmallDataWarning")

HEAD = head(60, 6)
PEERS = peers(*HEAD, dim=20, k=7)
PIXELS = images(20, seed=1)[0]


@pytest.mark.parametrize("case", sorted(PEERS.keys() - {"tempscale"}))
def test_scores_agree_where_the_definitions_do(case):
    train, *tests = (classified(500, seed, widths=(4, 60), classes=6, ood=seed == 2) for seed in range(3))
    ours = trajkern.create_detector(case.split()[0], **PEERS[case].settings).fit(train, train, HEAD)
    theirs = PEERS[case].fit(train)
    for acts in tests:
        assert_close(ours.score(acts), theirs(acts))


def test_odin_agrees():
    model, std = TinyNet(), [0.2, 0.3, 0.4]
    theirs = pytorch_ood.detector.ODIN(model, eps=0.02, temperature=2, norm_std=std)
    assert_close(PytorchOodDetector(model, "odin", epsilon=0.02, temperature=2, std=std)(PIXELS), theirs(PIXELS), 1e-6)


@pytest.mark.parametrize("name", [*trajkern.list_detectors(), "ebo+trajectory"])
def test_every_detector_has_the_interface_and_the_sign(name):
    model = TinyNet()
    adapter = PytorchOodDetector(model, name, fit_head=False)
    assert isinstance(adapter, pytorch_ood.api.Detector)
    if adapter.requires_fit:
        with pytest.raises(pytorch_ood.api.RequiresFittingException):
            adapter.predict(PIXELS)
        assert adapter.fit(batches(150), batches(60, seed=2)) is adapter
    readings = adapter.detector.readings
    train, val, test = (
        trajkern.extract(model, b, readings=readings) for b in (batches(150), batches(60, seed=2), [PIXELS])
    )
    expected = trajkern.create_detector(name).fit(train, val, tuple(model.head.parameters())).score(test)
    assert_close(adapter.to("cpu")(PIXELS), -expected)


def test_outliers_in_the_loader_are_not_fitted():
    mixed = [*batches(100), (outliers(30), torch.full((30,), -1))]
    first, second = (PytorchOodDetector(TinyNet(), "knn", k=1).fit(each) for each in (mixed, mixed[:-1]))
    assert torch.equal(first(outliers(30)), second(outliers(30)))


def test_its_grid_search_changes_the_settings():
    adapter = PytorchOodDetector(TinyNet(), "knn")
    adapter.hyperparameter_space = {"k": [100, 3]}
    val = TensorDataset(torch.cat([PIXELS, 0.5 * PIXELS.roll(1, 0) + 0.5 * PIXELS]), torch.tensor([0] * 20 + [-1] * 20))
    pytorch_ood.utils.GridSearch(adapter, DataLoader(TensorDataset(*images(100)), 50), DataLoader(val, 20)).run()
    assert adapter.get_hyperparameters() == {"k": 3}
    assert adapter.detector.neighbour == 3


def test_the_first_batch_may_be_empty_or_an_array():
    assert PytorchOodDetector(TinyNet(), "msp")(PIXELS[:0]).shape == (0,)
    assert torch.equal(*(PytorchOodDetector(TinyNet(), "msp")(x) for x in (PIXELS, PIXELS.numpy())))


def test_a_negative_label_marks_an_outlier_as_a_float_too():
    train = [(pixels, labels.float() - 1) for pixels, labels in batches(150)]
    assert len(PytorchOodDetector(TinyNet(), "knn").fit(train).detector.bank.op) == 100


@pytest.mark.parametrize("name", ["knn", "msp"])
def test_dict_batches_of_text(name):
    train = text_batches()
    train[0]["labels"][:10] = -1
    adapter, rows = PytorchOodDetector(bert(), name), sentences([3, 9, 6])
    if name == "knn":
        assert len(adapter.fit(train).detector.bank.op) == 110
    torch.testing.assert_close(adapter(padded(rows, 10)), adapter(padded(rows)), atol=1e-4, rtol=1e-4)
