"""Models that the trace alone would misread, and scorers that an earlier release fitted on them."""

import random
import warnings
from functools import partial

import pytest
import timm
import torch
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import assert_close, check_classifier, check_states
from random_weights import with_random_weights
from torch import nn
from torch.nn import functional
from torchvision.models.segmentation.deeplabv3 import DeepLabV3
from torchvision.models.segmentation.fcn import FCNHead

import trajkern
from trajkern.io import storage
from trajkern.models import Recorder


@pytest.fixture(autouse=True)
def seed_and_no_false_alarm():
    torch.manual_seed(0)
    warnings.filterwarnings("error", ".*(is random even|earlier release)")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(6, 6)

    def forward(self, x):
        return x + self.mix(x + x.mean(1, keepdim=True)).tanh()


class Tokens(nn.Module):
    """A transformer with a class token, which ends in `finish(self, tokens)`."""

    def __init__(self, finish, head=None):
        super().__init__()
        self.embed, self.token = nn.Linear(4, 6), nn.Parameter(torch.randn(1, 1, 6))
        self.blocks = nn.Sequential(Block(), Block(), Block())
        self.head, self.temperature, self.finish = head or nn.Linear(6, 3), nn.Parameter(torch.tensor(1.5)), finish

    def tokens(self, x):
        return self.blocks(torch.cat([self.token.expand(x.shape[0], -1, -1), self.embed(x)], 1))

    def forward(self, x):
        return self.finish(self, self.tokens(x))


class Cosine(nn.Linear):
    def forward(self, x):
        return 10 * functional.linear(functional.normalize(x), functional.normalize(self.weight))


def averaging(model, tokens):
    return model.head(tokens).mean(1)


def sequences(rows=5):
    return torch.randn(rows, 7, 4)


LINEAR_ENDS = {
    "mean of logits": (averaging, lambda t: t.mean(1)),
    "mean of the patches' logits": (lambda m, t: m.head(t)[:, 1:].mean(1), lambda t: t[:, 1:].mean(1)),
    "first token's logits": (lambda m, t: m.head(t)[:, 0], lambda t: t[:, 0]),
    "scaled": (lambda m, t: m.head(t[:, 0]) / 3, lambda t: t[:, 0]),
    "squeezed after": (lambda m, t: m.head(t[:, :1]).squeeze(), lambda t: t[:, 0]),
    "squeezed before": (lambda m, t: m.head(t[:, :1].squeeze()), lambda t: t[:, 0]),
}


@settings(derandomize=True, deadline=None, database=None, max_examples=24)
@given(st.sampled_from(list(LINEAR_ENDS)), st.integers(1, 3), st.lists(st.integers(1, 3), min_size=2, max_size=2))
def test_logits_are_the_models_own_and_the_head_gives_them(end, classes, batch_sizes):
    torch.manual_seed(0)
    finish, pool = LINEAR_ENDS[end]
    model = Tokens(finish, nn.Linear(6, classes))
    recorder = Recorder(model)
    for x in map(sequences, batch_sizes):
        recorded = recorder(x)
        assert torch.equal(recorded.logits, model(x).reshape(len(x), classes))
        torch.testing.assert_close(recorded.features, pool(model.tokens(x)))
        torch.testing.assert_close(functional.linear(recorded.features, *recorder.head), recorded.logits)


def test_a_pointwise_convolution_over_time_is_a_head():
    model = nn.Sequential(nn.Conv1d(7, 6, 2), nn.Tanh(), nn.Conv1d(6, 3, 1), nn.AdaptiveAvgPool1d(1), nn.Flatten())
    recorder, x = Recorder(model, []), sequences()
    torch.testing.assert_close(functional.linear(recorder(x).features, *recorder.head), model(x))


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("channels", [1, 4])
def test_a_squeezed_model_with_no_head(rows, channels):
    model = nn.Sequential(nn.Conv2d(3, channels, 3), nn.Tanh())
    model.register_forward_hook(lambda _, args, output: output.squeeze())
    x = torch.randn(rows, 3, 6, 6)
    torch.testing.assert_close(Recorder(model, [])(x).features, model[0](x).tanh().mean((2, 3)))


@pytest.mark.parametrize(
    "build",
    [
        lambda: Tokens(lambda m, t: m.head(t[:, 0]), Cosine(6, 3)),
        lambda: Tokens(lambda m, t: m.head(t[:, 0]) / m.temperature),
        lambda: Tokens(lambda m, t: m.head(t).amax(1)),
        lambda: Tokens(lambda m, t: m.head(t)[:, 2]),
    ],
    ids=["cosine", "learned temperature", "best token", "another token"],
)
def test_a_head_that_does_not_give_the_logits_is_not_used_as_one(build):
    model, x = build(), sequences(80)
    recorder = Recorder(model)
    recorded = recorder(x)
    assert torch.equal(recorded.logits, model(x))
    assert recorded.features.shape == (80, 6)
    assert recorder.head is None


@pytest.mark.filterwarnings("ignore")
def test_a_detector_that_needs_weights_gets_a_fitted_head_in_its_place():
    model, x = Tokens(lambda m, t: m.head(t[:, 0]), Cosine(6, 3)), 5 * sequences(200)
    data = [(x, model(x).argmax(1))]
    assert trajkern.Scorer(model, "react").fit(data).head_fitted
    assert not trajkern.Scorer(model, "msp").fit(data).head_fitted


@pytest.mark.parametrize("squash", [torch.sigmoid, lambda x: x.softmax(1), lambda x: x.log_softmax(-1)])
def test_logits_are_taken_before_a_sigmoid_or_a_softmax(squash):
    model, x = Tokens(lambda m, t: squash(averaging(m, t))), sequences()
    torch.testing.assert_close(Recorder(model)(x).logits, averaging(model, model.tokens(x)))


def test_logits_that_do_not_give_the_probabilities_are_not_used():
    model, x = Tokens(lambda m, t: m.head(t)[:, 2].softmax(1)), sequences()
    recorded = Recorder(model)(x)
    assert recorded.logits is None
    assert torch.equal(recorded.features, model(x))


def test_a_head_on_tokens_that_are_folded_into_the_batch_is_not_refused():
    model, x = Tokens(lambda m, t: m.head(t.flatten(0, 1)).view(len(t), -1, 3).amax(1)), sequences()
    assert torch.equal(Recorder(model)(x).features, model(x))


def test_logits_are_found_after_the_features_in_a_pair():
    model, x = Tokens(lambda m, t: (first := t[:, 0], m.head(first))), sequences()
    recorded = Recorder(model)(x)
    torch.testing.assert_close((recorded.features, recorded.logits), model(x))


@pytest.mark.parametrize("precision", ["bfloat16", "float16", "autocast"])
def test_rounding_does_not_fail_the_check(precision):
    model = Tokens(averaging).to(torch.float32 if precision == "autocast" else getattr(torch, precision))
    recorder = Recorder(model)
    with torch.autocast("cpu", enabled=precision == "autocast"):
        recorder(100 * sequences())
    assert recorder.head is not None


def test_a_nan_in_the_first_batch_does_not_hide_a_wrong_head():
    recorder = Recorder(Tokens(lambda m, t: m.head(t[:, 0]), Cosine(6, 3)))
    recorder(torch.full((2, 7, 4), torch.nan))
    assert recorder.head is None


def small_mae(**settings):
    sizes = {"image_size": 16, "patch_size": 4, "hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 1}
    return with_random_weights(lambda: hf.ViTMAEModel(hf.ViTMAEConfig(intermediate_size=8, **sizes, **settings)))


RANDOM_MODELS = {
    "ViTMAE": (small_mae, (4, 3, 16, 16)),
    "sampling": (lambda: Tokens(lambda m, t: averaging(m, t + torch.randn_like(t))), (4, 7, 4)),
    "dropout": (lambda: Tokens(lambda m, t: averaging(m, functional.dropout(t))), (4, 7, 4)),
    "shuffling": (lambda: Tokens(lambda m, t: averaging(m, t[:, torch.randperm(8)[:3]])), (4, 7, 4)),
}


@pytest.mark.parametrize("name", RANDOM_MODELS)
def test_a_random_model_gives_one_answer_and_leaves_the_global_generator_alone(name):
    build, shape = RANDOM_MODELS[name]
    model, x = build(), torch.randn(shape)
    before, recorders = torch.get_rng_state(), [Recorder(model), Recorder(model)]
    with pytest.warns(UserWarning, match="is random even in eval mode. So that an input has one score"):
        first, second = recorders[0](x), recorders[1](x[2:])
    assert torch.equal(recorders[0](x).features, first.features)
    torch.testing.assert_close(second.features, first.features[2:])
    assert torch.equal(torch.get_rng_state(), before)


def test_a_model_whose_random_numbers_change_nothing_is_not_called_random():
    model, x = small_mae(mask_ratio=0.0), torch.randn(3, 3, 16, 16)
    assert_close(Recorder(model)(x).features, model(x).last_hidden_state[:, 0].detach())


def test_randomness_that_cannot_be_fixed_is_named():
    numbers = random.Random(0)
    with pytest.warns(UserWarning, match="another answer on each call"):
        Recorder(Tokens(lambda m, t: averaging(m, t + numbers.random())))(sequences())


def test_a_random_model_keeps_its_scores_in_a_file_and_in_an_export(tmp_path):
    warnings.simplefilter("ignore")
    model, x = RANDOM_MODELS["sampling"][0](), sequences(60)
    scorer = trajkern.Scorer(model, "knn", k=3).fit([x])
    scorer.save(tmp_path / "scorer")
    assert torch.equal(trajkern.Scorer.load(tmp_path / "scorer", model)(x).score, scorer(x).score)
    torch.testing.assert_close(scorer.export(x).module()(x)["score"], scorer(x).score, atol=1e-4, rtol=1e-3)


SMALL = {
    "davit_tiny": ({"embed_dims": (8, 8, 8, 8), "num_heads": (1, 1, 1, 1)}, "SpatialBlock ChannelBlock", "maps"),
    "pit_ti_224": ({"img_size": 64, "base_dims": [4] * 3, "depth": [1, 2, 1]}, "Block", "class_token"),
    "tnt_s_patch16_224": ({"img_size": 64, "embed_dim": 12, "depth": 3}, "Block", "class_token"),
    "volo_d1_224": (
        {"img_size": 64, "layers": (1, 1, 1, 1), "embed_dims": (6, 12, 12, 12), "num_heads": (1, 1, 1, 1)},
        "Outlooker Transformer ClassBlock",
        "mean",
    ),
}


@pytest.mark.parametrize("name", SMALL)
def test_states_are_the_blocks_outputs_pooled_one_way(name):
    sizes, blocks, pool = SMALL[name]
    build = timm.models.VOLO if "volo" in name else partial(timm.create_model, name)  # whose sizes are fixed
    model = with_random_weights(lambda: build(num_classes=5, **sizes))
    x = torch.randn(3, 3, 64, 64)
    recorder, recorded = check_classifier(model, {"x": x}, blocks, pool, linear="volo" not in name)
    assert_close(recorded.features, model.forward_head(model.forward_features(x), pre_logits=True).detach())
    assert torch.equal(Recorder(model, recorder.layers[:1])(x).states[0], recorded.states[0])


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class Backbone(nn.Sequential):
    def forward(self, x):
        return {"aux": (early := self[1](self[0](x))), "out": self[2](early)}


@pytest.mark.parametrize("as_pair", [False, True])
def test_a_segmenter_is_read_by_its_main_output_and_its_backbone(as_pair):
    def block():
        return Residual(nn.Conv2d(4, 4, 1))

    backbone, x = Backbone(nn.Conv2d(3, 4, 1), block(), block()), torch.randn(3, 3, 8, 8)
    model = DeepLabV3(backbone, nn.Sequential(block(), FCNHead(4, 5)), nn.Sequential(block(), FCNHead(4, 5)))
    if as_pair:
        model.register_forward_hook(lambda _, args, output: tuple(output.values()))
    _, recorded, output = check_states(with_random_weights(lambda: model), {"x": x}, "backbone.[12]", "maps")
    assert_close(recorded.features, output[0 if as_pair else "out"].mean((2, 3)))


class Tabular(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.head = nn.Linear(4, 6), nn.Linear(6, 3)

    def forward(self, x):
        return self.head(self.hidden(x).relu())


@pytest.mark.parametrize("build", [Tabular, lambda: nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 3))])
def test_one_hidden_layer_gives_one_state(build):
    model, x = build(), torch.randn(5, 4)
    recorded = Recorder(model)(x)
    assert [state.shape for state in recorded.states] == [(5, 6)]
    assert torch.equal(recorded.states[0].relu(), recorded.features)
    assert torch.equal(recorded.logits, model(x))


def saved_by_the_first_release(model, x, path):
    scorer = trajkern.Scorer(model, "knn", k=3, fit_head=False, layers=["blocks.0", "blocks.2"])
    scorer._recorder._rules = 1
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        scorer.fit([x]).save(path)
    with storage.read(path) as (description, tensors):
        del description["options"]["recording_rules"]
        tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    storage.write(path, description, tensors, {})
    return scorer(x).score


def test_an_old_file_keeps_its_reading_and_says_so(tmp_path):
    model, x = Tokens(averaging), sequences(60)
    scores = saved_by_the_first_release(model, x, tmp_path / "old")
    trajkern.Scorer.load(tmp_path / "old", model).save(tmp_path / "again")
    for name in ("old", "again"):
        with pytest.warns(UserWarning, match="earlier release, which misread the head of Tokens"):
            out = trajkern.Scorer.load(tmp_path / name, model)(x)
        assert torch.equal(out.score, scores)
        torch.testing.assert_close(out.logits, model.head(model.tokens(x)[:, 0]))


def test_an_old_file_that_was_read_rightly_gives_no_warning(tmp_path):
    model, x = Tokens(lambda m, t: m.head(t[:, 0])), sequences(60)
    scores = saved_by_the_first_release(model, x, tmp_path / "old")
    assert torch.equal(trajkern.Scorer.load(tmp_path / "old", model)(x).score, scores)


@pytest.mark.parametrize(
    "mixing",
    [nn.BatchNorm1d(5, track_running_stats=False), nn.TransformerEncoderLayer(8, 2, 8, batch_first=False)],
    ids=["batch statistics", "batch taken for the sequence"],
)
def test_rows_that_depend_on_their_batch_are_named(mixing):
    torch.manual_seed(0)
    with pytest.warns(UserWarning, match="depends on the others in its batch") as caught:
        Recorder(nn.Sequential(mixing, nn.Flatten(), nn.Linear(40, 3)), layers=[])(torch.randn(4, 5, 8))
    assert len(caught) == 1
