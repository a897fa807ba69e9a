"""What a user feels on a CPU: scoring beside the model, fitting, and packing."""

import time
from statistics import median

import backbones
import cifar_suite
import pytest
import torch
import workloads

import trajkern
from trajkern.ops.formula.op import forget_traces
from trajkern.pipeline.calibration import Calibration
from trajkern.pipeline.head import Head
from trajkern.scorer.state import State


def timed(run, *arguments):
    start = time.perf_counter()
    result = run(*arguments)
    return time.perf_counter() - start, result


@pytest.fixture(scope="module")
def model():
    return pytest.importorskip("timm").create_model("resnet50.a1_in1k", pretrained=True).eval()


def option(request, name):
    return request.config.getoption(name) or pytest.skip(f"needs --{name}")


def real_activations(cache):
    """Noisy copies of both CIFARs' training images, as 50,000 rows in 1,000 classes, and 400 other images."""
    names = ("cifar10_train", "cifar100_train")
    sets = (backbones.load_activations(cache / f"resnet50-bf16-{name}.safetensors") for name in names)
    acts = trajkern.Activations.concatenate(sets)
    held_out = torch.arange(len(acts)) % 25 == 0
    kept = acts[~held_out]

    def noisy(first):
        rows = kept[: 50_000 - first]
        features = rows.features * (0.3 * workloads.noise(*rows.features.shape, seed=first)).exp()
        return rows.replace(features=features, labels=10 * rows.labels + torch.arange(len(rows)) % 10)

    return map(noisy, range(0, 50_000, len(kept))), acts[held_out]


@pytest.fixture(scope="module", params=["real", "synthetic"])
def case(request, model):
    """A scorer, and images for it. Every image is far from the synthetic bank, which needs no option."""
    if request.param == "real":
        cache, data = option(request, "activations"), option(request, "data")
        train, val = real_activations(cache)
        sets = [next(backbones.batches(data, f"{name}_test"))[0] for name in ("cifar10", "textures32")]
        images = torch.stack(sets, 1).flatten(0, 1)
    else:
        train = workloads.resnet50_like(52_000)
        val, images = next(train), workloads.noise(32, 3, 224, 224)
    detector = trajkern.create_detector("default").fit(train, val, progress=False)
    scorer = trajkern.Scorer(model)
    scorer._state = State(detector, Head(None, None), Calibration(workloads.noise(2500)), "")
    return request.param, scorer, images


@pytest.mark.parametrize(
    ("batch", "layout", "rounds"), [(32, "channels_last", 16), (1, "channels_last", 6), (1, "contiguous_format", 6)]
)
@pytest.mark.parametrize("search", ["clipped", "full"])
def test_overhead(note, monkeypatch, model, case, search, batch, layout, rounds):
    """The median over calls that alternate with the bare model's. A full search is that of a fit with no radius."""
    bank, scorer, images = case
    if search == "full":
        monkeypatch.setitem(vars(scorer.detector), "radius", None)
    forget_traces(scorer.detector)
    model.to(memory_format=getattr(torch, layout))
    calls = [part.clone(memory_format=getattr(torch, layout)) for part in images.split(batch)]
    with torch.no_grad():
        pairs = [(timed(model, part)[0], timed(scorer, part)[0]) for part in calls[:1] + rounds * calls][1:]
    bare, added = median(bare for bare, _ in pairs), median(scored / bare - 1 for bare, scored in pairs)
    note(
        f"With a {search} search of a {bank} bank, Scorer adds {added:.1%} to ResNet-50's {1e3 * bare:.0f} ms "
        f"at batch {batch}, {layout}"
    )


def test_fit(note, request, model):
    data = option(request, "data")
    model.to(memory_format=torch.channels_last)
    batches = backbones.batches(data, "cifar100_train")
    preprocessing = timed(lambda: sum(1 for _ in backbones.batches(data, "cifar100_train")))[0]
    extraction, acts = timed(trajkern.extract, model, batches)
    extraction -= preprocessing
    fit = timed(trajkern.create_detector("default").fit, acts)[0]
    note(f"Fitting on {len(acts):,} images takes {fit:.1f} s, {fit / extraction:.1%} of {extraction:.0f} s to extract")


def test_packing(note):
    rows = workloads.Features(768).rows(200_000)
    seconds = median(timed(lambda: trajkern.ops.KnnBank(rows).pack())[0] for _ in range(3))
    note(f"Packing 200,000 × 768 takes {seconds:.1f} s")


def test_the_effect_of_bfloat16_on_auroc(note, request):
    cache = option(request, "activations")
    names = ("cifar10_train", "cifar10_test", "cifar100_test", *cifar_suite.FAR)
    for backbone in ("resnet50", "dinov2"):
        train, *sets = (backbones.load_activations(cache / f"{backbone}-bf16-{name}.safetensors") for name in names)
        detector = trajkern.create_detector("trajectory").fit(train)
        exact = [detector.score(acts) for acts in sets]
        detector.transitions.op = trajkern.ops.Surprise(**detector.transitions.op.state_dict(), bfloat16=True)
        rounded = [detector.score(acts) for acts in sets]
        error = (torch.cat(rounded) / torch.cat(exact) - 1).abs().max()
        aurocs = [[trajkern.metrics.evaluate(inside, ood).auroc for ood in rest] for inside, *rest in (exact, rounded)]
        change = 100 * max(abs(a - b) for a, b in zip(*aurocs, strict=True))
        note(
            f"On {backbone}, bfloat16 moves a score by at most {error:.1e} of itself, and AUROC by {change:.3f} points"
        )
