"""Each detector beside pytorch-ood's: fit on 50,000 rows and score 5,000, at 1,000 classes and D = 2,048."""

import time
from statistics import median
from types import SimpleNamespace

import pytest
import torch
import workloads
from pytorch_ood import detector as peer
from pytorch_ood_peers import peers
from torch.nn.functional import linear, normalize
from torch.utils.data import DataLoader, TensorDataset

import trajkern
from trajkern import Activations
from trajkern.integrations.pytorch_ood import PytorchOodDetector

FIT_ROWS, SCORED_ROWS = 50_000, 5000
BUDGET_SECONDS = 10
FEWER_ROWS = {"mds": 25, "rmds": 25, "dice": 100, "gradnorm": 128}
"""The peer would take minutes or run out of memory, so it scores only these. That favours it."""
FEWER_CLASSES = ("gmm", "multi-mds", "openmax")
"""The peer would need 34 GB for the first, and minutes for the others."""

pytestmark = pytest.mark.filterwarnings("ignore::trajkern.errors.SmallDataWarning")


def rows_and_head(fitted, scored, width, classes):
    features, labels = workloads.Features(width).labelled(fitted + scored)
    features, labels = 20 * features, labels % classes
    means = torch.zeros(classes, width).index_add_(0, labels, features) / labels.bincount()[:, None]
    weight = normalize(means - means.mean(0))
    head = weight, -weight @ means.mean(0)
    states = [features[:, :256].contiguous(), features] if width <= 512 else None
    acts = Activations(features, linear(features, *head), states, labels)
    return acts[:fitted], acts[fitted:], head


@pytest.fixture(scope="module")
def data():
    return rows_and_head(FIT_ROWS, SCORED_ROWS, 2048, 1000)


def alternate(record, work, ours, theirs, name="pytorch-ood"):
    """In turns, so that a slow moment of the machine hits both."""
    times, deadline = {ours: [], theirs: []}, time.perf_counter() + BUDGET_SECONDS
    while not times[ours] or time.perf_counter() < deadline:
        for run, seconds in times.items():
            start = time.perf_counter()
            run()
            seconds.append(time.perf_counter() - start)
    record[work] = {"trajkern": median(times[ours]), name: median(times[theirs])}


@pytest.mark.parametrize(
    "case", [case for case in peers(torch.eye(2), torch.ones(2), 1, 1) if case not in FEWER_CLASSES]
)
def test_on_activations(record, data, case):
    train, test, head = data
    other, rows = peers(*head, dim=256, k=50)[case], FEWER_ROWS.get(case, SCORED_ROWS)
    detector = trajkern.create_detector(case.split()[0], **other.settings)
    alternate(
        record,
        case if rows == SCORED_ROWS else f"{case}; the peer scores {rows} rows",
        lambda: detector.fit(train, train, head).score(test),
        lambda: other.fit(train)(test[:rows]),
    )


@pytest.mark.parametrize("case", FEWER_CLASSES)
def test_on_fewer_classes(record, case):
    train, test, head = rows_and_head(20_000, 1000, 512, 100)
    other = peers(*head, dim=256, k=50)[case]
    detector = trajkern.create_detector(case, **other.settings)
    work = f"{case}, 100 classes, D = 512, fit on 20,000 rows and score 1,000"
    alternate(record, work, lambda: detector.fit(train).score(test), lambda: other.fit(train)(test))


class CachedNet(torch.nn.Module):
    """A network as OpenOOD wants it, whose inputs are the features already."""

    def __init__(self, head):
        super().__init__()
        self.head = head

    def forward(self, features, return_feature):
        return linear(features, *self.head), features.clone()

    def get_fc(self):
        return self.head[0].numpy(), self.head[1].numpy()


@pytest.mark.parametrize(("name", "fitted", "scored"), [("residual", 10_000, 5000), ("relation", FIT_ROWS, 1000)])
def test_beside_openood(record, data, monkeypatch, name, fitted, scored):
    module = pytest.importorskip(f"openood.postprocessors.{name}_postprocessor")
    monkeypatch.setattr(torch.Tensor, "cuda", lambda tensor: tensor)
    train, test, net = data[0][:fitted], data[1][:scored], CachedNet(data[2])
    config = SimpleNamespace(postprocessor_args=SimpleNamespace(dim=512, pow=1), postprocessor_sweep={})
    loader = [{"data": rows} for rows in train.features.split(1024)]

    def ours():  # OpenOOD computes the logits, so this does too
        fit, queries = (rows.replace(logits=linear(rows.features, *net.head)) for rows in (train, test))
        return trajkern.create_detector(name).fit(fit, head=net.head).score(queries)

    def theirs():
        other = getattr(module, f"{name.title()}Postprocessor")(SimpleNamespace(postprocessor=config))
        other.setup(net, {"train": loader, "val": loader, "test": [{"data": test.features[:1]}]}, {})
        return other.postprocess(net, test.features)

    alternate(record, f"{name}, fit on {fitted:,} rows and score {scored:,}", ours, theirs, "OpenOOD")


@pytest.fixture(scope="module")
def model():
    return pytest.importorskip("timm").create_model("resnet18").eval()


def test_odin(record, model):
    images = workloads.noise(16, 3, 224, 224)
    ours, theirs = PytorchOodDetector(model, "odin"), peer.ODIN(model)
    ours(images), theirs(images)  # the first call finds the model's head
    alternate(record, "odin, ResNet-18, 16 images", lambda: ours(images), lambda: theirs(images))


def test_gram(record, model):
    train = [(workloads.noise(16, 3, 224, 224, seed=seed), torch.arange(16) % 4) for seed in range(8)]
    blocks = [block for stage in (model.layer1, model.layer2, model.layer3, model.layer4) for block in stage]
    blocks[0] = torch.nn.Sequential(model.conv1, model.bn1, model.act1, model.maxpool, blocks[0])
    net = torch.nn.Sequential(*blocks, head := torch.nn.Sequential(model.global_pool, torch.nn.Linear(512, 4)))
    ours = PytorchOodDetector(net, "gram", layers=list("01234567"), fit_head=False)
    theirs = peer.Gram(head, blocks, 4, [1, 2, 3, 4, 5]).to("cpu")
    work = "gram, ResNet-18, fit on 128 images and score 16"
    alternate(record, work, lambda: ours.fit(train)(train[0][0]), lambda: theirs.fit(train)(train[0][0]))


@pytest.mark.parametrize("name", ["rankfeat", "grad-uncertainty", "nac", "mds-odin"])
def test_on_the_running_model(record, model, name):
    images = workloads.noise(16, 3, 224, 224)
    train = DataLoader(TensorDataset(workloads.noise(16, 3, 224, 224, seed=1), torch.arange(16) % 2), 16)
    blocks = [block for stage in (model.layer1, model.layer2, model.layer3, model.layer4) for block in stage]
    encoder = torch.nn.Sequential(*list(model.children())[:-1])
    theirs = {
        "rankfeat": lambda: peer.RankFeat(model.forward_features, model.forward_head),
        "grad-uncertainty": lambda: peer.GradUncertainty(model),
        "nac": lambda: peer.NACUE(model, blocks).fit(train),
        "mds-odin": lambda: peer.MahalanobisODIN(encoder).fit(train),
    }[name]()
    ours = PytorchOodDetector(model, name, fit_head=False).fit(train, train)
    ours(images[:2]), theirs(images[:2])
    peer_call = torch.no_grad()(theirs) if name == "rankfeat" else theirs
    alternate(record, f"{name}, ResNet-18, 16 images", lambda: ours(images), lambda: peer_call(images))


@pytest.mark.parametrize("where", ["before the head", "after each stage"])
def test_mcd(record, where):
    model, images = pytest.importorskip("timm").create_model("resnet18", drop_rate=0.2), workloads.noise(8, 3, 112, 112)
    for stage in (model.layer1, model.layer2, model.layer3, model.layer4) * (where == "after each stage"):
        stage.append(torch.nn.Dropout(0.1))
    ours, theirs = PytorchOodDetector(model.eval(), "mcd"), peer.MCD(model)
    ours(images[:1])
    work = f"mcd, ResNet-18 with dropout {where}, 8 images of 112 pixels"
    alternate(record, work, lambda: ours(images), lambda: theirs(images))
