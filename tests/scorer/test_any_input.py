"""A Scorer is called as its model is: with token ids, masks, dicts and several inputs."""

import copy
import pickle
from dataclasses import replace

import pytest
import torch
from sequence_models import Handwritten, Wrapper, bert, gpt2, hf_model, padded, sentences, text_batches
from tiny_net import TinyNet, images
from torch import nn
from torch.testing import assert_close

import trajkern
from trajkern import Scorer
from trajkern.errors import PaddingWarning
from trajkern.models import Recorder, stream

pytestmark = [
    pytest.mark.filterwarnings("error::trajkern.errors.PaddingWarning"),
    pytest.mark.filterwarnings("ignore::trajkern.errors.SmallDataWarning"),
    pytest.mark.filterwarnings("ignore::trajkern.errors.CalibrationWarning"),
]
ROWS = sentences([4, 7, 5], seed=9)
BATCH = padded(ROWS)
IDS, MASK = BATCH.values()
CLOSE = {"atol": 1e-3, "rtol": 1e-3}


def fitted(model, train, detector="knn+trajectory", **options):
    return Scorer(model, detector, **options).fit(train)


@pytest.fixture(scope="module")
def scorer():
    return fitted(bert(), text_batches(), fit_head=False)


def test_every_form_of_a_call_gives_the_models_own_logits(scorer):
    wanted, labels = scorer(input_ids=IDS, attention_mask=MASK), torch.tensor([0, 1, 2])
    assert_close(wanted.logits, scorer.model(**BATCH).logits)
    encoding = pytest.importorskip("transformers").BatchEncoding(BATCH)
    for out in (
        scorer(IDS, MASK),
        scorer(IDS.numpy(), attention_mask=MASK.numpy()),
        scorer(attention_mask=MASK, input_ids=IDS, labels=labels),
        scorer(BATCH | {"labels": IDS, "index": labels}),
        scorer(inputs=encoding),
        scorer((encoding, labels)),
        scorer(((IDS, MASK), labels)),
    ):
        assert torch.equal(out.score, wanted.score)
    assert scorer(IDS[:0], MASK[:0]).score.shape == (0,)


def test_what_is_no_call_is_explained(scorer):
    with pytest.raises(ValueError, match="second input"):
        scorer((IDS, MASK))
    with pytest.raises(TypeError, match="return_tensors"):
        scorer(input_ids=IDS.tolist())
    with pytest.raises(ValueError, match=r"takes tokens, mask.*'input_ids'"):
        Recorder(Handwritten())(BATCH)
    with pytest.raises(ValueError, match="token ids"):
        Scorer(scorer.model, "odin").fit(text_batches())


def test_a_wrapped_model_gives_one_score_with_0_10_and_50_padding_tokens():
    scorer = fitted(Wrapper(), [(batch["input_ids"], batch["labels"]) for batch in text_batches()], "default")
    first, *others = (scorer(padded(ROWS[:1], extra)["input_ids"]) for extra in (0, 10, 50))
    for out in others:
        assert_close([out.score, out.is_ood], [first.score, first.is_ood], **CLOSE)


def test_a_scorer_that_was_fitted_with_its_padding_says_so():
    scorer = fitted(Wrapper(), [batch["input_ids"] for batch in text_batches()], "trajectory")
    scorer._state = replace(scorer._state, inputs=None)  # as the first releases saved it
    with pytest.warns(PaddingWarning, match="earlier release.*fit it again"):
        scorer(IDS)


class PassesOn(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = bert()

    def forward(self, **kwargs):
        assert "text" not in kwargs
        return self.inner(**kwargs).logits


class TakesADict(PassesOn):
    def forward(self, batch):
        return self.inner(batch["input_ids"], batch["attention_mask"]).logits


class DropsTheMask(PassesOn):
    def forward(self, input_ids):
        return self.inner(input_ids, input_ids != 0).logits


@pytest.mark.parametrize("wrapper", [PassesOn, TakesADict])
def test_a_wrapper_that_names_no_input_gets_them_all(wrapper):
    got, wanted = (trajkern.extract(model, text_batches(40)) for model in (wrapper(), bert()))
    assert_close([got.logits, got.states, got.labels], [wanted.logits, wanted.states, wanted.labels])


def test_a_mask_is_never_dropped_silently():
    with pytest.warns(PaddingWarning, match="'attention_mask'.*takes only input_ids"):
        Recorder(DropsTheMask())(BATCH)
    recorder = Recorder(bert())
    (got,) = stream(lambda inputs: recorder(inputs), [BATCH])
    assert_close(got.states, recorder(IDS, MASK).states)


def test_a_call_that_forgets_the_mask_is_checked_after_calls_that_had_it():
    recorder = Recorder(bert())
    recorder(BATCH)
    with pytest.warns(PaddingWarning, match="give the model its mask"):
        recorder(IDS)


def test_integer_inputs_to_a_bfloat16_model_stay_integers():
    model, ids = Handwritten().bfloat16(), torch.tensor([[257, 259, 301, 399]])  # bfloat16 would round them all
    assert torch.equal(Recorder(model)(ids, ids > 0).logits, model(ids, ids > 0).float())


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64])
def test_whole_numbers_are_cast_for_a_model_that_takes_floats(dtype):
    model, pixels = TinyNet().eval(), (40 * images(3)[0].abs()).to(dtype)
    assert_close(Recorder(model)(pixels).logits, model(pixels.float()))


def test_labels_may_be_a_column():
    pixels, labels = images(120)
    flat, column = (Scorer(TinyNet(), "mds").fit([(pixels, each)]) for each in (labels, labels[:, None]))
    assert torch.equal(flat(pixels).score, column(pixels).score)


def test_a_text_is_explained_saved_and_pickled(scorer, tmp_path):
    explanation = scorer.explain(input_ids=IDS[1:2], attention_mask=MASK[1:2])
    assert explanation.score == pytest.approx(scorer(BATCH).score[1].item(), rel=1e-3)
    assert len(explanation.transitions) == 2
    scorer.save(tmp_path / "file")
    for other in (scorer, Scorer.load(tmp_path / "file", bert()), pickle.loads(pickle.dumps(scorer))):
        assert other.explain(IDS[1], MASK[1]) == explanation


class Series(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.Sequential(*(nn.Sequential(nn.Conv1d(4, 4, 1), nn.Tanh()) for _ in range(3)))
        self.head = nn.Linear(4, 3)

    def forward(self, x, mask=None, gain=1.0):
        weights = (torch.ones_like(x[:, 0]) if mask is None else mask)[:, None]
        return self.head((self.blocks(gain * x) * weights).sum(2) / weights.sum(2))


SERIES = torch.randn(120, 4, 12, generator=torch.Generator().manual_seed(0))
SERIES_MASK = torch.arange(12) < 4 + torch.arange(120)[:, None] % 8
SERIES_LABELS = torch.arange(120) % 3


def test_a_series_is_explained_with_or_without_its_batch_axis(tmp_path):
    scorer = fitted(Series(), [(SERIES, SERIES_LABELS)])
    explanation = scorer.explain(SERIES[:1])
    assert explanation.score == pytest.approx(scorer(SERIES[:1]).score.item())
    scorer.save(tmp_path / "file")
    for series in (SERIES[0], SERIES[:1]):
        assert scorer.explain(series) == Scorer.load(tmp_path / "file", Series()).explain(series) == explanation


def test_odin_is_calibrated_with_every_input():
    train, val = (
        [{"x": SERIES[i::2], "mask": SERIES_MASK[i::2], "gain": 2.0, "labels": SERIES_LABELS[i::2]}] for i in (0, 1)
    )
    scorer = Scorer(Series(), "odin", fit_head=False).fit(train, val)
    assert_close(scorer(val[0]).score.sort().values, scorer._state.calibration.scores)


def test_tuning_reads_dict_batches():
    train, id_val, ood_val = (text_batches(60, seed) for seed in range(3))
    options = {"grid": {"k": [1, 3]}}
    direct = trajkern.tune("knn", train, id_val, ood_val, model=bert(), **options)
    recorded = trajkern.tune("knn", *(trajkern.extract(bert(), each) for each in (train, id_val, ood_val)), **options)
    acts = trajkern.extract(bert(), [BATCH])
    assert_close(direct.best.score(acts), recorded.best.score(acts))


@pytest.mark.slow
def test_an_exported_program_takes_the_same_inputs_at_any_length():
    train = [((batch["input_ids"], batch["attention_mask"]), batch["labels"]) for batch in text_batches()]
    scorer = fitted(Handwritten(), train, "knn")
    ids, mask = padded(sentences([3, 11, 2, 6, 8]), left=True).values()
    assert_close(scorer.export(IDS, MASK).module()(ids, mask)["score"], scorer(ids, mask).score, **CLOSE)


@pytest.mark.slow
@pytest.mark.parametrize("make", [bert, gpt2, TakesADict])
def test_a_text_model_as_an_onnx_file(make, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    scorer, batch = fitted(make(), text_batches(), "default"), padded(sentences([3, 11, 2, 6, 8]))
    assert_close(scorer.export(BATCH).module()(**batch)["score"], scorer(batch).score, **CLOSE)
    scorer.export_onnx(BATCH, tmp_path / "file.onnx")
    arrays = {name: tensor.numpy() for name, tensor in batch.items()}
    (scores,) = onnxruntime.InferenceSession(tmp_path / "file.onnx").run(["score"], arrays)
    assert_close(torch.from_numpy(scores), scorer(batch).score, atol=1e-2, rtol=1e-2)


def test_a_segmentation_model_is_scored_by_its_backbone():
    torchvision = pytest.importorskip("torchvision")
    torch.manual_seed(0)
    model = torchvision.models.segmentation.lraspp_mobilenet_v3_large(weights_backbone=None, num_classes=3)
    pixels = torch.randn(60, 3, 32, 32)
    for norm in model.modules():  # so that a random network's activations do not vanish
        norm.momentum = 1.0
    with torch.no_grad():
        model(pixels)
    scorer = fitted(model, [(pixels, torch.zeros(60, 32, 32, dtype=torch.long))], "trajectory", false_alarm_rate=0.1)
    assert all(name.startswith("backbone.") for name in scorer.layers)
    assert scorer(pixels[:2].cumsum(3)).is_ood.all()


def test_detr_gets_its_pixel_mask_and_is_scored_by_its_backbone():
    transformers = pytest.importorskip("transformers")
    stages = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [2, 1], "layer_type": "basic"}
    sizes = {
        f"{part}_{name}": 2 for part in ("encoder", "decoder") for name in ("layers", "attention_heads", "ffn_dim")
    }
    backbone = transformers.ResNetConfig(out_features=["stage2"], **stages)
    model = hf_model("DetrForObjectDetection", "Detr", backbone_config=backbone, d_model=16, num_queries=5, **sizes)
    mask = (torch.arange(32) < 16 + 16 * (torch.arange(60)[:, None, None] % 2)).expand(60, 32, 32).long()
    batch = {"pixel_values": torch.randn(60, 3, 32, 32) * mask[:, None], "pixel_mask": mask}
    with pytest.warns(PaddingWarning, match="on the right"):  # a convolution sees the padding beside the image
        scorer = fitted(model, [batch | {"labels": 60 * [{"class_labels": torch.zeros(1)}]}], false_alarm_rate=0.1)
    assert all("backbone" in name for name in scorer.layers)
    assert scorer(batch["pixel_values"][:2] + 5, mask[:2]).is_ood.all()

    seen, reference = [], copy.deepcopy(model)
    reference.get_submodule(scorer.layers[-1]).register_forward_hook(lambda *call: seen.append(call[-1]))
    reference(**batch)
    with pytest.warns(PaddingWarning):
        states = Recorder(model)(batch).states[-1]
    assert_close([states[0], states[1]], [seen[0][0, :, :, :2].mean((1, 2)), seen[0][1].mean((1, 2))])
