"""Each detector beside pytorch-ood's: fit on 50,000 rows and score 5,000, at 1,000 classes and D = 2,048."""

import time
from statistics import median

import pytest
import torch
import workloads
from pytorch_ood import detector as peer
from pytorch_ood_peers import peers
from torch.nn.functional import linear, normalize

import trajkern
from trajkern import Activations
from trajkern.integrations.pytorch_ood import PytorchOodDetector

FIT_ROWS, SCORED_ROWS = 50_000, 5000
BUDGET_SECONDS = 10
FEWER_ROWS = {"mds": 25, "rmds": 25, "dice": 100, "gradnorm": 128}
"""The peer would take minutes or run out of memory, so it scores only these. That favours it."""

pytestmark = pytest.mark.filterwarnings("ignore::trajkern.errors.SmallDataWarning")


@pytest.fixture(scope="module")
def data():
    features, labels = workloads.Features(2048).labelled(FIT_ROWS + SCORED_ROWS)
    features *= 20
    means = torch.zeros(1000, 2048).index_add_(0, labels, features) / labels.bincount()[:, None]
    weight = normalize(means - means.mean(0))
    head = weight, -weight @ means.mean(0)
    acts = Activations(features, linear(features, *head), labels=labels)
    return acts[:FIT_ROWS], acts[FIT_ROWS:], head


def alternate(record, work, ours, theirs):
    """In turns, so that a slow moment of the machine hits both."""
    times, deadline = {ours: [], theirs: []}, time.perf_counter() + BUDGET_SECONDS
    while not times[ours] or time.perf_counter() < deadline:
        for run, seconds in times.items():
            start = time.perf_counter()
            run()
            seconds.append(time.perf_counter() - start)
    record[work] = {"trajkern": median(times[ours]), "pytorch-ood": median(times[theirs])}


@pytest.mark.parametrize("case", list(peers(torch.eye(2), torch.ones(2), 1, 1)))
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
