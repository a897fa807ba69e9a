"""What a whole `Scorer` adds to a ResNet-50 on a GPU. The weights are random, so nothing is downloaded."""

import warnings

import pytest
import torch
import workloads
from results import duration
from torch.nn.functional import interpolate

import trajkern

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

BUDGET = 0.5
FIT_BATCH = 256
H100_TARGETS = {1: "under 5%", 32: "under 2%"}


def labelled_images(sizes, count, seed):
    """Each class is a coarse pattern, and each image adds a coarse and a fine noise of its own."""
    labels = (seed * count + torch.arange(count, device="cuda")) % sizes.classes
    coarse = workloads.noise(sizes.classes, 3, 8, 8, device="cuda")[labels]
    coarse += 0.5 * workloads.noise(count, 3, 8, 8, device="cuda", seed=2 * seed + 1)
    images = interpolate(coarse, sizes.image_size, mode="bilinear")
    images += 0.2 * workloads.noise(*images.shape, device="cuda", seed=2 * seed + 2)
    return images.contiguous(memory_format=torch.channels_last), labels


@pytest.fixture(scope="module")
def model(sizes):
    """Its batch norms are set from the images, or its features would be nearly the same for all of them."""
    torch.manual_seed(0)
    timm = pytest.importorskip("timm")
    network = timm.create_model("resnet50", num_classes=sizes.classes, **sizes.resnet_options)
    network.to("cuda", memory_format=torch.channels_last)
    for name, module in network.named_modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
            if name.endswith("bn3"):  # timm starts these at zero, which makes a block the identity
                torch.nn.init.constant_(module.weight, 0.3)
    with torch.no_grad():
        network(labelled_images(sizes, 64, seed=0)[0])
    return network.eval()


@pytest.fixture(scope="module")
def fitted(model, sizes):
    """The default scorer, and whether any of its ops took the fallback."""
    train = (labelled_images(sizes, FIT_BATCH, seed) for seed in range(sizes.training_images // FIT_BATCH))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        scorer = trajkern.Scorer(model, fit_head=False, **sizes.scorer_options).fit(train, progress=False)
    return scorer, any("torch fallback" in str(warning.message) for warning in caught)


def captured(run, images):
    """Returns a function that replays the whole call, after checking that a replay gives what a call does."""
    graph, slot = torch.cuda.CUDAGraph(), torch.zeros_like(images)
    with torch.no_grad():
        expected = run(images)
        with torch.cuda.graph(graph):
            result = run(slot)
    slot.copy_(images)
    graph.replay()
    torch.testing.assert_close(getattr(result, "score", result), getattr(expected, "score", expected))
    return lambda _: graph.replay() or (slot, result)


@pytest.mark.parametrize("batch", [1, 32, 256], ids="b{}".format)
@pytest.mark.parametrize("bank", ["fitted", "large"])
def test_scorer(measure, results, monkeypatch, model, fitted, cases, sizes, bank, batch):
    scorer, fell_back = fitted
    if bank == "large":  # every image is far from these rows, which is the slowest case
        monkeypatch.setitem(vars(scorer.detector.bank), "op", cases.bank)
    images = labelled_images(sizes, batch, seed=1000)[0]
    assert scorer(images).score.isfinite().all()
    calls = min(sizes.calls, 4) * [(images,)]
    alone, scored = measure(model, calls, BUDGET), measure(scorer, calls, BUDGET)
    name = "narrowed ResNet-50" if sizes.resnet_options else "ResNet-50"
    work = (
        f"`Scorer` on a {name}, {sizes.image_size} pixels, {len(scorer.detector.bank.op):,} rows, batch {len(images)}"
    )
    cells = {"Work": work + ", partly on the fallback" * fell_back, "Model alone": duration(alone)}
    cells |= {"With the `Scorer`": duration(scored), "Added": f"{scored / alone - 1:.1%}"}
    cells |= dict.fromkeys(("Model in a graph", "Added in a graph"), "")
    if not fell_back:  # its kNN waits for the GPU, so it cannot be captured
        alone, scored = (measure(captured(run, images), calls, BUDGET) for run in (model, scorer))
        cells |= {"Model in a graph": duration(alone), "Added in a graph": f"{scored / alone - 1:.1%}"}
    cells["Target on an H100"] = H100_TARGETS.get(batch, "")
    results.add_row("A whole `Scorer`", cells)
