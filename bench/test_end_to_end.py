"""What a user feels on a CPU: scoring beside the model, fitting, and packing."""

import time
from statistics import median

import cifar_suite
import pytest
import torch
import workloads

import trajkern
from trajkern.scorer.calibration import Calibration
from trajkern.scorer.head import Head
from trajkern.scorer.state import State


def timed(run, *arguments):
    start = time.perf_counter()
    result = run(*arguments)
    return time.perf_counter() - start, result


@pytest.fixture(scope="module")
def model():
    return pytest.importorskip("timm").create_model("resnet50.a1_in1k", pretrained=True).eval()


@pytest.fixture(scope="module")
def scorer(model):
    """Fitted on synthetic activations, so that every image is far from the bank: nothing can be pruned."""
    detector = trajkern.create_detector("default", epochs=1)
    detector.fit(workloads.resnet50_like(50_000), workloads.resnet50_like(2000), progress=False)
    scorer = trajkern.Scorer(model)
    scorer._state = State(detector, Head(None, None), Calibration(workloads.noise(2500)), "")
    return scorer


@pytest.mark.parametrize("layout", ["contiguous_format", "channels_last"])
@pytest.mark.parametrize(("batch", "rounds"), [(32, 30), (1, 300)])
def test_overhead(note, model, scorer, batch, rounds, layout):
    model.to(memory_format=getattr(torch, layout))
    images = workloads.noise(batch, 3, 224, 224).contiguous(memory_format=getattr(torch, layout))
    with torch.no_grad():
        pairs = [(timed(model, images)[0], timed(scorer, images)[0]) for _ in range(rounds + 2)][2:]
    bare, added = median(bare for bare, _ in pairs), median(scored / bare - 1 for bare, scored in pairs)
    note(f"Scorer adds {added:.1%} to ResNet-50's {1e3 * bare:.0f} ms at batch {batch}, in {layout}")


def test_fit(note, request, model):
    if (data := request.config.getoption("data")) is None:
        pytest.skip("needs --data")
    model.to(memory_format=torch.channels_last)
    batches = cifar_suite.batches(data / "cifar100_train.npz")
    preprocessing = timed(lambda: sum(1 for _ in cifar_suite.batches(data / "cifar100_train.npz")))[0]
    extraction, acts = timed(trajkern.extract, model, batches)
    extraction -= preprocessing
    fit = timed(trajkern.create_detector("default").fit, acts)[0]
    note(f"Fitting on {len(acts):,} images takes {fit:.1f} s, {fit / extraction:.1%} of {extraction:.0f} s to extract")


def test_packing(note):
    rows = workloads.Features(768).rows(200_000)
    note(f"Packing 200,000 × 768 takes {median(timed(trajkern.ops.KnnBank, rows)[0] for _ in range(3)):.1f} s")
