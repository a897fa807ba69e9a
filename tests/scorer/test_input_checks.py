"""An input that cannot have been prepared as the fit's were is named, and an unusual one is not."""

import copy
import json
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from tiny_net import TinyNet
from torchvision import transforms

from trajkern import Scorer
from trajkern.errors import InputMismatchWarning
from trajkern.input_checks import InputProfiler

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "error::trajkern.errors.InputMismatchWarning")

MEAN, STD = torch.tensor([0.485, 0.456, 0.406])[:, None, None], torch.tensor([0.229, 0.224, 0.225])[:, None, None]
PREPARATIONS = {
    "imagenet": lambda pixels: (pixels / 255 - MEAN) / STD,
    "signed": lambda pixels: (pixels / 255 - 0.5) / 0.5,
    "scaled": lambda pixels: pixels / 255,
    "raw": lambda pixels: pixels.float(),
    "bytes": lambda pixels: pixels,
}
normalised = PREPARATIONS["imagenet"]


def pixels(count=8, size=12, seed=0, low=0, high=256):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(low, high, (count, 3, size, size), generator=generator, dtype=torch.uint8)


def check_of(*batches):
    profiler = InputProfiler()
    for batch in batches:
        profiler.add("train", {"x": batch})
    return profiler.finish()


def said(function, *args):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        function(*args)
    return [str(each.message) for each in caught if each.category is InputMismatchWarning]


@pytest.fixture(scope="module")
def fitted():
    return Scorer(TinyNet(), "knn", k=3).fit([normalised(pixels(60))], [normalised(pixels(30, seed=1))])


@pytest.fixture
def scorer(fitted):
    return copy.deepcopy(fitted)


@pytest.mark.parametrize(
    ("images", "message"),
    [
        (pixels(), "is uint8"),
        (pixels().numpy(), "is uint8"),
        (normalised(pixels(size=20)), r"has the shape \(8, 3, 20, 20\)"),
        (pixels().float(), "not divided by 255"),
        ((pixels() - MEAN) / STD, "not divided by 255"),
        (pixels(1) / 255, "not normalised"),
    ],
)
def test_a_mismatch_is_named_once_and_still_scored_after_loading_too(scorer, tmp_path, images, message):
    scorer.save(tmp_path / "scorer")
    for each in (scorer, Scorer.load(tmp_path / "scorer", TinyNet()), pickle.loads(pickle.dumps(scorer))):
        with pytest.warns(
            InputMismatchWarning, match=message + r".* float32 of shape \(N, 3, 12, 12\), from -2.12"
        ) as got:
            assert len(each(images).score) == len(images)
        assert got[0].filename == __file__
        each(images)


def test_explain_checks_its_image(scorer):
    with pytest.warns(InputMismatchWarning, match="not divided"):
        scorer.explain(pixels()[0].float())


@pytest.mark.parametrize(
    ("fit", "call"),
    [
        *[("signed", each) for each in ("imagenet", "scaled", "raw", "bytes")],
        *[("scaled", each) for each in ("imagenet", "signed", "raw", "bytes")],
        *[(each, other) for each in ("raw", "bytes") for other in ("imagenet", "signed", "scaled")],
    ],
)
def test_the_usual_preparations_are_told_apart(fit, call):
    assert len(said(check_of(PREPARATIONS[fit](pixels())), {"x": PREPARATIONS[call](pixels(seed=1))})) == 1


@pytest.mark.parametrize("name", PREPARATIONS)
@pytest.mark.parametrize("fit_levels", [(0, 256), (100, 140), (0, 30), (200, 256)])
def test_no_picture_that_was_prepared_alike_is_named(name, fit_levels):
    prepare = PREPARATIONS[name]
    check = check_of(prepare(pixels(low=fit_levels[0], high=fit_levels[1])))
    ranges = torch.randint(256, (40, 2), generator=torch.Generator().manual_seed(0)).sort().values.tolist()
    for seed, (low, high) in enumerate([(0, 0), (255, 255), (0, 1), (0, 255), (128, 255), (124, 162), *ranges]):
        images = prepare(pixels(1 + seed % 9, seed=seed, low=low, high=high + 1))
        for each in (images, images.double(), images.half(), images.contiguous(memory_format=torch.channels_last)):
            check({"x": each})


def test_noise_and_broken_values_are_left_to_the_score(scorer):
    torch.manual_seed(0)
    noise = torch.randn(4, 3, 12, 12)
    for images in (noise, 100 * noise, noise + 10, torch.rand_like(noise), 0 * noise, noise / 0, noise * torch.nan):
        scorer(images)
    scorer(noise[:0])
    scorer(noise.requires_grad_())


@pytest.mark.parametrize(
    ("fit", "call"),
    [
        ([torch.rand(9, 5)], torch.full((2, 5), 200.0)),
        ([torch.randint(50, (9, 7))], torch.randint(30000, (2, 40), dtype=torch.int32)),
        ([torch.randn(9, 800)], 90 * torch.rand(2, 1600)),
        ([torch.randn(9, 3, 80)], torch.randn(2, 3, 90)),
        ([torch.rand(9, 1, 16, 50)], 200 * torch.rand(2, 1, 16, 70)),
        ([torch.randn(1, 3, 8, 9), torch.randn(1, 3, 10, 12)], torch.randn(2, 3, 30, 20)),
        ([torch.randn(1, 3, 8, 9), torch.randn(1, 3, 8, 12)], torch.randn(2, 3, 11, 8)),
        ([pixels().float()], pixels()),
    ],
    ids=["table", "tokens", "waveform", "series", "spectrogram", "any size", "portrait", "the same levels"],
)
def test_lengths_and_unseen_values_may_differ(fit, call):
    assert not said(check_of(*fit), {"x": call})


def test_each_named_input_is_checked():
    profiler = InputProfiler()
    profiler.add("train", {"ids": torch.ones(2, 5).long(), "audio": torch.randn(2, 9), "mask": torch.rand(2, 5)})
    call = {"ids": torch.ones(2, 8).long(), "audio": torch.ones(2, 9).short(), "mask": torch.ones(2, 8).bool()}
    (message,) = said(profiler.finish(), call)
    assert "'audio' is int16" in message


def test_a_server_is_not_flooded():
    check = check_of(normalised(pixels()))

    def serve():
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(check, [{"x": pixels(1, size)} for size in range(12, 100)]))

    messages = said(serve)
    assert len(messages) <= 8
    assert sum("is uint8" in message for message in messages) == 1


@pytest.mark.parametrize("val", [pixels(30, seed=1) / 255, normalised(pixels(30, 20)), pixels(30, seed=1)])
def test_val_that_was_prepared_unlike_train_is_named(val):
    with pytest.warns(InputMismatchWarning, match="in the calibration data, the input 'x'.*but in the fitted"):
        scorer = Scorer(TinyNet(), "knn", k=3).fit([normalised(pixels(60))], [val])
    scorer(normalised(pixels()))
    assert said(scorer, val)


def test_the_file_has_the_record_and_an_old_file_says_nothing(scorer, tmp_path):
    scorer.save(tmp_path / "scorer")
    with safe_open(tmp_path / "scorer", "pt") as file:
        record = json.loads(file.metadata()["scorer"])["inputs"]["x"]
    assert (record["dtype"], record["shape"]) == ("float32", [3, 12, 12])
    assert (record["low"], record["high"]) == pytest.approx((-2.118, 2.64), abs=1e-3)
    assert not said(Scorer.load(Path(__file__).parent / "fixtures/version1.safetensors", TinyNet()), pixels())


def test_the_check_is_not_compiled():
    check = check_of(normalised(pixels()))
    compiled = torch.compile(lambda x: (check({"x": x}), x + 1)[1], fullgraph=True, backend="eager")
    assert torch.equal(compiled(pixels().float()), pixels().float() + 1)


def test_a_saved_preprocessing_is_kept_and_held_to_the_fits_inputs(scorer, tmp_path):
    path, picture = tmp_path / "scorer", transforms.ToPILImage()(pixels(size=40)[0])
    steps = [transforms.Resize((12, 12)), transforms.ToTensor(), transforms.Normalize(MEAN.flatten(), STD.flatten())]
    scorer.save(path, preprocess=transforms.Compose(steps))
    Scorer.load(path, TinyNet()).save(path)
    with pytest.raises(ValueError, match="<lambda>"):
        scorer.save(path, preprocess=lambda image: image)
    assert torch.equal(Scorer.load(path, TinyNet()).preprocess(picture), transforms.Compose(steps)(picture))
    assert scorer.preprocess is None
    for wrong in (steps[:2], [transforms.Resize((20, 20)), *steps[1:]]):
        with pytest.warns(InputMismatchWarning, match="what preprocess gives"):
            scorer.save(path, preprocess=transforms.Compose(wrong))


@pytest.mark.gpu
def test_on_a_gpu_the_values_are_judged_by_a_later_call_and_nothing_waits():
    check, images = check_of(normalised(pixels()).cuda()), {"x": pixels().float().cuda()}
    torch.cuda._sleep(1_000_000_000)
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert not said(check, images) + said(check, images)
        assert said(check, {"x": images["x"].byte()})
        assert copy.deepcopy(check).profiles == check.profiles
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        images["x"].add_(0)
        assert not said(check, images)
    torch.cuda.synchronize()
    assert "not divided by 255" in said(check, images)[0]
