"""What a whole call asks of a GPU: few launches, and nothing that a CUDA graph cannot capture."""

import sys
from collections import Counter
from pathlib import Path

import pytest
import stand_in
import torch
from torch import nn

import trajkern

sys.path.append(str(Path(__file__).parents[1] / "ops"))

from emulated_gpu import emulated_gpu

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore::trajkern.errors.SmallDataWarning")]

GPU = torch.device("cuda", 0)
CLASSES, BLOCKS, BUDGET = 4, 16, 12


def batch(count, seed):
    labels = torch.arange(count) % CLASSES
    noise = torch.randn(count, 3, 16, 16, generator=torch.Generator().manual_seed(seed))
    return 0.3 * noise + torch.eye(CLASSES, 3)[labels, :, None, None], labels


@pytest.fixture(scope="module")
def model():
    """ResNet-50's 16 bottlenecks at a thirty-second of their widths, with a head that predicts the labels."""
    timm = pytest.importorskip("timm")
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        options = {"channels": (2, 4, 8, 16), "base_width": 128, "zero_init_last": False}
        network = timm.create_model("resnet50", num_classes=0, **options).eval()
        pixels, labels = batch(80, 9)
        features = network(pixels)
        means = torch.stack([features[labels == label].mean(0) for label in range(CLASSES)])
        network.fc = nn.Linear(means.shape[1], CLASSES)
        network.fc.weight.copy_(means)
        network.fc.bias.copy_(-means.square().sum(1) / 2)
    return network


SETTINGS = {
    "own head": {"fit_head": False},
    "fitted head": {"fit_head": True},
    "each class": {"fit_head": True, "per_class": True, "confidence": 0.7, "false_alarm_rate": 0.3},
}


@pytest.fixture(scope="module", params=SETTINGS.values(), ids=SETTINGS)
def scorer(request, model):
    """It is fitted on the CPU, which is quicker than an emulator. The bank has two segments at the stand-in's sizes."""
    fitted = trajkern.Scorer(model.cpu(), **request.param).fit([batch(400, 0)], [batch(60, 1)])
    assert len(fitted.layers) == BLOCKS
    assert ("doubt" in fitted.detector.moments) != request.param["fit_head"]
    return fitted.to(GPU)


@pytest.mark.skipif(not stand_in.is_installed(), reason="only the stand-in counts launches")
@pytest.mark.parametrize("count", [1, 32])
def test_a_call_adds_one_launch_for_each_block_and_twelve_more(scorer, count):
    """It is counted under capture. Outside it, the input check adds a gather and a copy to one call in sixteen."""
    pixels = batch(count, 2)[0].to(GPU)
    scorer(pixels[:1])
    with torch.no_grad(), stand_in.launching_operators() as bare:
        scorer.model(pixels)
    emulated_gpu().count_reads()
    with torch.cuda.graph(torch.cuda.CUDAGraph()), stand_in.launching_operators() as scored:
        scorer(pixels)
    added, kernels = Counter(scored) - Counter(bare), emulated_gpu().launches
    assert len(bare) > 10 * BLOCKS
    assert kernels >= 9
    assert added.total() + kernels <= BLOCKS + BUDGET, (added, kernels)


def test_the_whole_call_can_be_captured_and_replayed_on_other_inputs(scorer):
    pixels, others = batch(4, 2)[0].to(GPU), batch(4, 3)[0].to(GPU)
    others[1] *= 30
    others[2, 0, 0, 0] = -torch.inf
    expected = scorer(others)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = scorer(pixels)
    pixels.copy_(others)
    graph.replay()
    assert expected.is_ood[1:3].all()
    assert not expected.is_ood.all()
    assert expected.score[2] == -torch.inf
    for name in ("logits", "score", "p_value", "is_ood"):
        torch.testing.assert_close(getattr(out, name), getattr(expected, name), equal_nan=True)
