"""The `patches` detector, through a Scorer."""

import math
from itertools import pairwise

import pytest
import torch
from torch import nn

import trajkern
from trajkern import Scorer
from trajkern.detectors.statistics.patch_sample import PatchSample
from trajkern.errors import CalibrationError, UnsuitableDataWarning
from trajkern.models.patches import PatchLayout

SIZE = (32, 48)
SPOT = (slice(4, 10), slice(32, 38))


def cnn():
    torch.manual_seed(0)
    widths = [3, 8, 12, 16]
    blocks = [
        nn.Sequential(nn.Conv2d(before, after, 3, 2 if after < 16 else 1, 1), nn.ReLU())
        for before, after in pairwise(widths)
    ]
    return nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten())


class Transformer(nn.Module):
    def __init__(self, registers=0, order=lambda cells: cells):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.order = nn.Conv2d(3, 16, 4, 4), order
        self.tokens = nn.Parameter(torch.randn(1, 1 + registers, 16))
        self.blocks = nn.Sequential(*[nn.TransformerEncoderLayer(16, 2, 16, 0, batch_first=True) for _ in range(3)])

    def forward(self, images):
        patches = self.order(self.embed(images)).flatten(2).transpose(1, 2)
        return self.blocks(torch.cat([self.tokens.expand(images.shape[0], -1, -1), patches], 1))[:, 0]


def good(count, seed=0, size=SIZE):
    random = torch.Generator().manual_seed(seed)
    stripes = (torch.arange(size[1]) + 6 * torch.rand(count, 1, 1, 1, generator=random)).sin()
    return 1 + stripes + 0.1 * torch.randn(count, 3, *size, generator=random)


def spotted(count, seed=9):
    images = good(count, seed)
    images[(..., *SPOT)] = torch.tensor([4.0, -3.0, 0.0])[:, None, None]
    return images


def fit(model=None, count=60, **settings):
    return Scorer(model or cnn(), "patches", **settings).fit(good(count).split(16), progress=False)


@pytest.fixture(scope="module")
def scorer():
    return fit(bank_size=2000)


@pytest.mark.parametrize("bank_size", [0, 2000])
@pytest.mark.parametrize("make", [cnn, Transformer, lambda: Transformer(registers=4)])
def test_forty_images_are_enough_to_point_at_a_defect(make, bank_size):
    out = fit(make(), 40, bank_size=bank_size)(spotted(6))
    assert out.is_ood.all()
    assert out.heat_map.shape == out.mask.shape == (6, *SIZE)
    rows, columns = torch.unravel_index(out.heat_map.flatten(1).argmax(1), SIZE)
    assert (rows - 7).abs().max() <= 8
    assert (columns - 35).abs().max() <= 8
    assert out.mask[(..., *SPOT)].float().mean() > 0.5


def test_too_few_images_are_refused_with_the_number_needed():
    with pytest.raises(CalibrationError, match=r"at least 19 calibration samples.*at least 38 good images"):
        fit(count=37)
    assert fit(count=38).calibration_size == 19


@pytest.mark.parametrize(("rate", "confidence"), [(0.05, None), (0.3, None), (0.3, 0.9)])
def test_an_image_has_a_mask_exactly_if_it_is_flagged(rate, confidence):
    scorer = fit(count=100, false_alarm_rate=rate, confidence=confidence, bank_size=500)
    out = scorer(good(200, 1))
    assert torch.equal(out.score, -out.heat_map.amax((1, 2)))
    assert torch.equal(out.mask.any(2).any(1), out.is_ood)
    assert torch.equal(out.mask, out.heat_map > scorer.heat_threshold)
    assert 0 < out.is_ood.float().mean() < rate + 0.15


def test_the_maps_peak_is_the_score_that_was_calibrated(scorer):
    acts = trajkern.extract(scorer.model, [spotted(5)], readings=scorer.detector.readings, progress=False)
    assert torch.equal(-scorer.detector.heat_map(acts).amax((1, 2)), scorer.detector.score(acts))


def test_the_heat_follows_its_definition(scorer):
    detector, key = scorer.detector, scorer.detector.reading.key
    acts = trajkern.extract(scorer.model, [spotted(1)], readings=detector.readings, progress=False)
    layout = PatchLayout.of(detector.layout[key])
    assert layout == (SIZE, (8, 12), (8, 12, 16))
    paths = acts.readings[key][0].view(96, 36)
    terms = detector.surprise(paths, torch.zeros(96, dtype=torch.int64)).double() / math.sqrt(12 * 16)
    nearest = torch.cdist(torch.cat([paths[:, :8], paths[:, 20:]], 1).double(), detector.bank.rows.double()).amin(1)
    expected = (terms + 1e-3).prod(1) ** (1 / 6) * (nearest**2 + 1e-3) ** (2 / 3)
    at_centres = detector.heat_map(acts)[0][detector.down.argmax(0)][:, detector.across.argmax(0)]
    torch.testing.assert_close(at_centres.flatten(), expected.float(), rtol=1e-4, atol=0)


def test_the_bank_has_the_first_and_last_states_at_half_the_width():
    wide, narrow = (trajkern.create_detector("patches", width=width) for width in (14, 7))
    acts = trajkern.extract(cnn(), [good(2)], readings=[wide.reading, narrow.reading], progress=False)
    first, _, last = acts.readings[narrow.reading.key][0].view(-1, 21).split(7, 1)
    assert wide.fit(acts).bank.kth_distance(torch.cat([first, last], 1), 1).max() < 1e-10


def test_other_detectors_have_no_map():
    other = Scorer(cnn(), "knn", k=1).fit([good(40)], progress=False)
    assert (other(good(2)).heat_map, other(good(2)).mask, other.heat_threshold) == (None, None, None)


def test_a_nan_marks_its_own_image_all_over(scorer):
    images = good(3, 1)
    images[1, 0, 0, 0] = math.nan
    out = scorer(images)
    assert (out.score[1], out.is_ood[1], out.mask[1].all()) == (-math.inf, True, True)
    torch.testing.assert_close(out.heat_map[[0, 2]], scorer(images[[0, 2]]).heat_map, rtol=1e-3, atol=0)
    assert scorer(images[:0]).heat_map.shape == (0, *SIZE)


@pytest.mark.filterwarnings("ignore::trajkern.errors.InputMismatchWarning")
def test_what_cannot_be_calibrated_is_refused(scorer):
    with pytest.raises(ValueError, match="48 × 32 pixels, but patches is fitted on 32 × 48"):
        scorer(good(1, size=(48, 32)))
    with pytest.raises(ValueError, match="resize them all"):
        Scorer(cnn(), "patches").fit([good(30), good(30, size=(32, 32))], progress=False)
    with pytest.raises(ValueError, match="per_class"):
        Scorer(cnn(), "patches", per_class=True)
    with pytest.raises(ValueError, match="cannot be fused"):
        Scorer(cnn(), "patches+knn")
    with pytest.raises(ValueError, match="takes images"):
        Scorer(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), "patches").fit([torch.randn(50, 4)], progress=False)
    with pytest.raises(ValueError, match="bank_size"):
        Scorer(cnn(), "patches", bank_size=-1)


@pytest.mark.parametrize("order", [lambda cells: cells.mT, lambda cells: cells.flip(2, 3)])
def test_tokens_in_another_order_are_refused(order):
    with pytest.raises(ValueError, match="not in the order of the image's rows"):
        fit(Transformer(order=order))


@pytest.mark.parametrize("trailing", [1, 4, 12])
def test_tokens_after_the_patches_are_refused(trailing):
    model = Transformer(registers=trailing)
    model.blocks.register_forward_pre_hook(lambda _, inputs: inputs[0].roll(-trailing, 1))
    with pytest.raises(ValueError, match="would point at the wrong place"):
        fit(model)


def test_an_edge_that_the_model_drops_is_named():
    images = [good(40, size=(32, 51))]
    with pytest.warns(UnsuitableDataWarning, match="drops the right edge.*such as 32 × 48"):
        assert "drops the right edge" in str(Scorer(Transformer(), "patches").fit(images, progress=False))
    assert "drops" not in str(Scorer(cnn(), "patches").fit(images, progress=False))  # it pads


def test_a_second_fit_tries_the_model_at_its_own_size():
    with pytest.warns(UnsuitableDataWarning, match="drops the right edge"):
        fit(Transformer(), 40).fit([good(40, size=(32, 51))], progress=False)


def test_a_dropped_edge_is_named_even_if_the_cells_divide_the_image():
    with pytest.warns(UnsuitableDataWarning, match="drops the bottom edge.*such as 12 × 48"):
        Scorer(Transformer(), "patches").fit([good(40, size=(15, 48))], progress=False)


class Pads(Transformer):
    def forward(self, images):
        return super().forward(nn.functional.pad(images, (-images.shape[3] % 4, 0, 0, -images.shape[2] % 4)))


def strided(filters):
    """Cell i sees the pixels from 8i − 7 to 8i + 7, as far as its (15, 15) `filters` are not zero."""
    torch.manual_seed(0)
    first = nn.Conv2d(3, 16, 15, 8, 7)
    first.weight.data *= filters
    return nn.Sequential(first, nn.Conv2d(16, 16, 1), nn.Conv2d(16, 16, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())


@pytest.mark.parametrize(
    ("make", "size", "rows", "columns"),
    [
        (lambda: strided(1), (64, 73), range(0, 64, 8), range(0, 73, 8)),
        (lambda: strided(torch.arange(15) >= 6), (64, 73), range(0, 64, 8), range(3, 76, 8)),
        (Pads, (33, 45), range(2, 36, 4), range(-1, 45, 4)),
    ],
)
def test_a_cell_is_drawn_at_the_middle_of_the_pixels_that_it_answers_to(make, size, rows, columns, tmp_path):
    model, images = make(), [good(40, size=size)]
    fitted = Scorer(model, "patches", bank_size=0).fit(images, progress=False)
    fitted.save(tmp_path / "file")
    updated = Scorer.load(tmp_path / "file", model).partial_fit([good(40, 1, size)], progress=False).detector
    assert torch.equal(updated.down, fitted.detector.down)
    for weights, centres in ((updated.down, rows), (updated.across, columns)):
        assert (weights.argmax(0) - torch.tensor(centres))[1:-1].abs().max() <= 1
        assert (weights.amax(0) == 1).all()  # so no peak is lowered


def test_patches_that_tile_the_image_divide_it_evenly():
    assert fit(Transformer(), 40, bank_size=0).detector.across[:, 1:].argmax(0).tolist() == [*range(6, 48, 4)]


def test_a_padded_grid_that_is_too_small_to_measure_says_that_it_is_out_of_place():
    with pytest.warns(UnsuitableDataWarning, match="pads images of 12 × 21.*up to 3 pixels out of place.*12 × 24"):
        Scorer(Pads(), "patches", bank_size=0).fit([good(40, size=(12, 21))], progress=False)


@pytest.mark.parametrize(
    ("name", "options", "grid"),
    [
        ("test_resnet", {}, (4, 6)),
        ("test_vit", {"img_size": (64, 96), "reg_tokens": 4}, (4, 6)),
        ("test_vit", {"img_size": (64, 96), "class_token": False, "global_pool": "avg"}, (4, 6)),
    ],
)
def test_the_grid_of_timms_models_is_found(name, options, grid):
    model, detector = pytest.importorskip("timm").create_model(name, **options), trajkern.create_detector("patches")
    acts = trajkern.extract(model, [good(2, size=(64, 96))], readings=detector.readings, progress=False)
    assert PatchLayout.of([tensor.shape[1] for tensor in acts.readings[detector.reading.key]]).grid == grid


def test_memory_and_the_file_stop_growing(tmp_path):
    sizes = []
    for count in (520, 800):
        scorer = Scorer(cnn(), "patches", bank_size=300).fit(good(count, size=(16, 16)).split(64), progress=False)
        assert (len(scorer.detector.bank), scorer.calibration_size) == (300, 100)
        scorer.save(tmp_path / "file")
        sizes.append((tmp_path / "file").stat().st_size)
    assert sizes[1] == pytest.approx(sizes[0], rel=0.01)


@pytest.mark.parametrize("bank_size", [0, 700])
def test_a_detector_learns_in_parts_what_it_learns_at_once(bank_size):
    detector = trajkern.create_detector("patches", bank_size=bank_size)
    acts = trajkern.extract(cnn(), [good(30)], readings=detector.readings, progress=False)
    parts = detector.with_settings().fit(acts[:4]).partial_fit(acts[4:11]).partial_fit(acts[11:])
    torch.testing.assert_close(parts.heat_map(acts), detector.fit(acts).heat_map(acts), rtol=1e-3, atol=0)


def test_merged_samples_take_evenly_from_both():
    samples = [PatchSample(400, 1, 0, torch.device("cpu")) for _ in range(2)]
    for number, (sample, images) in enumerate(zip(samples, (10, 30), strict=True)):
        places, draws = sample.wanted(images, 100)
        sample.add(torch.full((len(places), 1), float(number)), draws)
    samples[0].merge(samples[1])
    assert float(samples[0].finish().mean()) == pytest.approx(0.75, abs=0.06)


def test_a_saved_scorer_scores_alike_and_goes_on_learning(scorer, tmp_path):
    scorer.save(tmp_path / "file")
    loaded, images = Scorer.load(tmp_path / "file", scorer.model), spotted(4)
    assert torch.equal(loaded(images).heat_map, scorer(images).heat_map)
    assert loaded(images).is_ood.all()
    loaded.partial_fit([spotted(60, seed=5)], progress=False)
    assert loaded(spotted(40)).is_ood.float().mean() < 0.4
    assert loaded.calibrate([good(50, 7)], progress=False).calibration_size == 50


def test_an_export_has_the_map_and_the_mask(scorer):
    images = torch.cat([spotted(2), good(1, 3)])
    exported, out = scorer.export(images[:2]).module()(images), scorer(images)
    torch.testing.assert_close(exported["heat_map"], out.heat_map, rtol=1e-2, atol=0)
    assert torch.equal(exported["mask"].any(2).any(1), out.is_ood)


@pytest.mark.slow
def test_so_has_an_onnx_file(scorer, tmp_path):
    runtime, images = pytest.importorskip("onnxruntime"), torch.cat([spotted(2), good(1, 3)])
    scorer.export_onnx(images[:2], tmp_path / "file.onnx")
    heat_map, mask = runtime.InferenceSession(tmp_path / "file.onnx").run(
        ["heat_map", "mask"], {"images": images.numpy()}
    )
    torch.testing.assert_close(torch.from_numpy(heat_map), scorer(images).heat_map, rtol=1e-2, atol=0)
    assert mask.any((1, 2)).tolist() == scorer(images).is_ood.tolist()


def test_an_explanation_shows_the_map(scorer):
    explanation = scorer.explain(spotted(1)[0])
    torch.testing.assert_close(explanation.heat_map, scorer(spotted(1)).heat_map[0])
    assert "times the threshold" in str(explanation)
    pytest.importorskip("matplotlib")
    assert explanation.plot().axes[0].get_title() == "Heat map"


@pytest.mark.gpu
def test_a_gpu_gives_the_cpus_maps_without_waiting():
    scorer, images = fit(count=40, bank_size=64), spotted(1)
    expected, on_gpu = scorer(images), images.cuda()
    scorer.to("cuda")(on_gpu)
    torch.cuda.set_sync_debug_mode("error")
    try:
        out = scorer(on_gpu)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert out.mask.is_cuda
    torch.testing.assert_close(out.heat_map.cpu(), expected.heat_map, rtol=5e-2, atol=0)
    small = Scorer(cnn().cuda(), "patches", bank_size=64).fit([good(40, size=(8, 12))], progress=False)
    assert small(on_gpu[..., 4:12, 28:40]).is_ood.all()
