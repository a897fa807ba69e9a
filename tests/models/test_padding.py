"""Padding changes no activation, or else the user is told that the model itself changes its answer."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sequence_models import SIZES, WIDTH, Handwritten, TorchEncoder, Wrapper, bert, gpt2, hf_model, padded, sentences
from torch.nn.functional import pad

import trajkern
from trajkern.errors import PaddingWarning
from trajkern.models import Recorder

pytestmark = [
    pytest.mark.filterwarnings("error::trajkern.errors.PaddingWarning"),
    pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors"),
]
ROWS = sentences([3, 9, 6])


def assert_same(got, wanted):
    fields = [[acts.features, acts.logits, acts.states, acts.readings] for acts in (got, wanted)]
    torch.testing.assert_close(*fields, atol=2e-4, rtol=2e-4)


def one_by_one(record, rows):
    return trajkern.Activations.concatenate(record(padded([row])) for row in rows)


@settings(derandomize=True, deadline=None, database=None, max_examples=25)
@given(st.lists(st.integers(1, 20), min_size=1, max_size=4), st.integers(0, 16), st.booleans(), st.booleans())
def test_a_mask_of_either_sense_on_either_side_is_honoured(lengths, extra, left, marks_padding):
    readings = [reading for name in ("gram", "ats") for reading in trajkern.create_detector(name).readings]
    recorder, rows = Recorder(Handwritten(marks_padding), readings=readings), sentences(lengths)

    def record(batch):
        return recorder(batch["input_ids"], batch["attention_mask"].bool() != marks_padding)

    assert_same(record(padded(rows, extra, left)), one_by_one(record, rows))


def test_states_are_the_means_of_the_real_tokens():
    model, batch = bert(), padded(ROWS, 4)
    own, acts = model(**batch, output_hidden_states=True), Recorder(model)(**batch)
    means = [torch.stack([x[i, : len(row)].mean(0) for i, row in enumerate(ROWS)]) for x in own.hidden_states[1:]]
    torch.testing.assert_close([acts.logits, *acts.states], [own.logits, *means])


@pytest.mark.parametrize("left", [False, True])
def test_a_causal_model_gives_its_last_real_token(left):
    model, batch = gpt2(), padded(ROWS, 4, left)
    positions = (batch["attention_mask"].cumsum(1) - 1).clamp_min(0)
    acts = Recorder(model)(**batch, position_ids=positions)
    alone = [model(row[None], output_hidden_states=True).hidden_states for row in ROWS]
    last = [torch.stack([states[block][0, -1] for states in alone]) for block in (1, 2, 3)]
    torch.testing.assert_close([*acts.states[:2], acts.features], last, atol=1e-4, rtol=1e-4)


def test_a_language_model_has_the_features_of_its_last_layer_and_not_of_its_vocabulary():
    model, batch = gpt2("GPT2LMHeadModel"), padded(ROWS, 4)
    assert_same(Recorder(model)(batch), Recorder(model.transformer)(batch))


def test_a_causal_classifier_has_its_own_logits():
    model, batch = gpt2("GPT2ForSequenceClassification"), padded(ROWS, 4)
    acts = Recorder(model)(batch)
    torch.testing.assert_close([acts.logits, model.score(acts.features)], 2 * [model(**batch).logits])


@pytest.mark.parametrize("make", [Wrapper, lambda: TorchEncoder(True), lambda: TorchEncoder(False)])
def test_a_mask_that_the_model_makes_itself_is_honoured(make):
    recorder = Recorder(make())
    wanted = one_by_one(lambda batch: recorder(batch["input_ids"]), ROWS)
    assert len(wanted.states) == 3
    for extra in (0, 10, 50):
        assert_same(recorder(padded(ROWS, extra)["input_ids"]), wanted)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_left_padding_that_moves_the_positions_is_named_once(device):
    model = gpt2().to(device)
    recorder = Recorder(model)
    for _ in range(3):
        recorder(padded(ROWS, 4)).to("cpu")
    with pytest.warns(PaddingWarning, match="on the left.*position_ids") as caught:
        [recorder(padded(ROWS, 4, left=True)).to("cpu") for _ in range(5)]
    assert len(caught) == 1


def test_padding_without_a_mask_is_named():
    with pytest.warns(PaddingWarning, match="give the model its mask"):
        Recorder(bert())(padded(ROWS, 4)["input_ids"])


def test_a_mask_of_samples_is_brought_to_the_frames():
    convolutions = {"conv_dim": (8, 8), "conv_kernel": (10, 3), "conv_stride": (5, 2), "feat_extract_norm": "layer"}
    positions = {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
    recorder = Recorder(hf_model("Wav2Vec2ForSequenceClassification", "Wav2Vec2", **SIZES, **convolutions, **positions))
    sound = torch.randn(1, 137)
    mask = pad(torch.ones(1, 137, dtype=torch.long), (0, 200))
    assert_same(recorder(pad(sound, (0, 200)), attention_mask=mask), recorder(sound))


def test_whisper_is_pooled_over_the_sound_alone():
    heads = {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    sizes = {"d_model": WIDTH, "encoder_layers": 2, "decoder_layers": 1, "num_mel_bins": 5, "max_source_positions": 20}
    model = hf_model("WhisperModel", "Whisper", **heads, **sizes)
    with pytest.raises(TypeError, match=r"get_encoder\(\)"):
        Recorder(model)
    encoder, features = model.get_encoder(), torch.randn(2, 5, 40)
    acts = Recorder(encoder)({"input_features": features, "attention_mask": (torch.arange(40) < 14).expand(2, 40)})
    torch.testing.assert_close(acts.features, encoder(features).last_hidden_state[:, :7].mean(1))


def test_naflex_gets_its_mask_and_its_shapes():
    model = hf_model("Siglip2VisionModel", "Siglip2Vision", patch_size=2, num_patches=16, **SIZES)
    recorder, patches, shapes = Recorder(model), torch.randn(1, 6, 12), torch.tensor([[2, 3]])

    def batch(extra):
        mask = pad(torch.ones(1, 6, dtype=torch.int32), (0, extra))
        return {"pixel_values": pad(patches, (0, 0, 0, extra)), "pixel_attention_mask": mask, "spatial_shapes": shapes}

    acts = recorder(batch(10))
    torch.testing.assert_close(acts.features, model(**batch(10)).pooler_output)
    assert_same(acts, recorder(batch(0)))
