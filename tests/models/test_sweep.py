"""Every family of timm and torchvision, and the common ones of transformers, against an oracle.

Run it with `pytest -m slow tests/models/test_sweep.py`, and add `--last-failed` to repeat only what failed.
"""

import inspect
from pathlib import Path

import pytest
import timm
import torch
import torchvision
import transformers as hf
from oracle import assert_close, check_classifier, check_states
from random_weights import with_random_weights

from trajkern.models import Recorder

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:.*is random even in eval mode")]

CLASSES = 7
_LINES = Path(__file__).with_name("sweep_timm.txt").read_text("utf-8").splitlines()
TIMM = {name: rest for name, *rest in (line.split(" | ") for line in _LINES if not line.startswith("#"))}
TOO_DEEP = ("beit", "deepseek", "gemma4", "naflexvit", "qwen3", "samvit")


def random_input(model, *shape):
    return {next(iter(inspect.signature(model.forward).parameters)): torch.randn(shape)}


def test_every_family_of_timm_is_listed():
    family = {name: timm.models.model_entrypoint(name).__module__ for name in timm.list_models()}
    assert set(family.values()) == {family[name] for name in TIMM}


@pytest.mark.parametrize("name", TIMM)
def test_timm(name):
    settings = {"depth": 3} if name.startswith(TOO_DEEP) else {}
    model = with_random_weights(lambda: timm.create_model(name, num_classes=CLASSES, **settings))
    config = model.pretrained_cfg
    size = config["input_size"] if config.get("fixed_input_size") else config.get("min_input_size") or (3, 96, 96)
    inputs = random_input(model, 3 if size[1] < 128 else 1, *size)
    blocks, pool, *not_linear = TIMM[name]
    check_classifier(model, inputs, blocks, pool, linear=not not_linear)

    model.reset_classifier(0)
    image = next(iter(inputs.values()))[:1]
    headless = Recorder(model.eval(), [])(image)
    assert headless.logits is None
    with torch.no_grad():
        assert_close(headless.features, model(image))


IMAGE, CLIP = (3, 3, 96, 96), (3, 3, 4, 32, 32)
TORCHVISION = {
    "alexnet": ("features.(2|5|7|9|12)", "maps", IMAGE),
    "convnext_tiny": ("CNBlock", "maps", IMAGE),
    "densenet121": ("_DenseBlock", "maps", IMAGE),
    "efficientnet_b0": ("MBConv", "maps", IMAGE),
    "efficientnet_v2_s": ("FusedMBConv MBConv", "maps", IMAGE),
    "googlenet": ("Inception", "maps", IMAGE),
    "inception_v3": ("Inception[A-E]", "maps", IMAGE),
    "maxvit_t": ("MBConv PartitionAttentionLayer", "maps", (1, 3, 224, 224)),
    "mnasnet0_5": ("_InvertedResidual", "maps", IMAGE),
    "mobilenet_v2": ("InvertedResidual", "maps", IMAGE),
    "mobilenet_v3_small": ("InvertedResidual", "maps", IMAGE),
    "regnet_y_400mf": ("ResBottleneckBlock", "maps", IMAGE),
    "resnet18": ("BasicBlock", "maps", IMAGE),
    "resnext50_32x4d": ("Bottleneck", "maps", IMAGE),
    "shufflenet_v2_x0_5": ("InvertedResidual", "maps", IMAGE),
    "squeezenet1_1": ("Fire", "maps", IMAGE),
    "swin_t": ("SwinTransformerBlock", "mean", IMAGE),
    "swin_v2_t": ("SwinTransformerBlockV2", "mean", IMAGE),
    "vgg11_bn": ("features.(3|7|10|14|17|21|24|28)", "maps", IMAGE),
    "vit_b_32": ("EncoderBlock", "class_token", IMAGE),
    "quantized_resnet18": ("QuantizableBasicBlock", "maps", IMAGE),
    "mc3_18": ("BasicBlock", "maps", CLIP),
    "r3d_18": ("BasicBlock", "maps", CLIP),
    "r2plus1d_18": ("BasicBlock", "maps", CLIP),
    "s3d": ("SepInceptionBlock3D features.[03]", "maps", (3, 3, 8, 32, 32)),
    "swin3d_t": ("SwinTransformerBlock", "mean", CLIP),
}
TORCHVISION_SETTINGS = {
    "googlenet": {"init_weights": False},
    "inception_v3": {"init_weights": False},
    "vit_b_32": {"image_size": 96},
}


@pytest.mark.parametrize("name", TORCHVISION)
def test_torchvision(name):
    settings = TORCHVISION_SETTINGS.get(name, {})
    model = with_random_weights(lambda: torchvision.models.get_model(name, num_classes=CLASSES, **settings))
    if name == "s3d":
        model.avgpool = torch.nn.AvgPool3d(1)  # its own takes clips of 224 pixels only
    blocks, pool, shape = TORCHVISION[name]
    check_classifier(model, random_input(model, *shape), blocks, pool, linear=name != "squeezenet1_1")


@pytest.mark.parametrize("version_2", [False, True])
def test_torchvision_mvit(version_2):
    """Its builders fix the size at 16 frames of 224 pixels, so this builds a smaller one."""
    mvit = torchvision.models.video.mvit
    strides = [[1, 1, 1], [1, 2, 2], [1, 1, 1]]
    blocks = [mvit.MSBlockConfig(1, 16, 16, [3, 3, 3], [3, 3, 3], stride, [1, 2, 2]) for stride in strides]
    model = with_random_weights(lambda: mvit.MViT((32, 32), 4, blocks, *4 * [version_2], num_classes=CLASSES))
    check_classifier(model, random_input(model, *CLIP), "MultiscaleBlock", "class_token")


@pytest.mark.parametrize(
    ("name", "blocks"),
    [
        ("deeplabv3_mobilenet_v3_large", "InvertedResidual"),
        ("fcn_resnet50", "Bottleneck"),
        ("lraspp_mobilenet_v3_large", "InvertedResidual"),
    ],
)
def test_torchvision_segmentation(name, blocks):
    settings = {} if name.startswith("lraspp") else {"aux_loss": True}
    model = with_random_weights(lambda: torchvision.models.get_model(name, weights_backbone=None, **settings))
    _, recorded, output = check_states(model, random_input(model, 3, 3, 48, 48), blocks, "maps")
    assert recorded.logits is None
    assert_close(recorded.features, output["out"].mean((2, 3)))


@pytest.mark.parametrize(
    ("name", "blocks"),
    [
        ("fasterrcnn_mobilenet_v3_large_320_fpn", "InvertedResidual"),
        ("fcos_resnet50_fpn", "Bottleneck"),
        ("keypointrcnn_resnet50_fpn", "Bottleneck"),
        ("maskrcnn_resnet50_fpn", "Bottleneck"),
        ("retinanet_resnet50_fpn", "Bottleneck"),
        ("ssd300_vgg16", None),
        ("ssdlite320_mobilenet_v3_large", None),
    ],
)
def test_a_torchvision_detector_is_refused_for_its_backbone(name, blocks):
    settings = {"box_detections_per_img": 2, "rpn_post_nms_top_n_test": 4} if "rcnn" in name else {}
    settings |= {"num_classes": 2} if name.startswith("ssd") else {"min_size": 64, "max_size": 64, "num_classes": 2}
    model = with_random_weights(lambda: torchvision.models.get_model(name, weights_backbone=None, **settings))
    with pytest.raises(TypeError, match=r"pass model\.backbone"):
        Recorder(model)(torch.rand(2, 3, 64, 64))
    if blocks:
        check_states(model.backbone, random_input(model.backbone, 3, 3, 64, 64), blocks, "maps")


TRANSFORMER = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 24}
VIT = TRANSFORMER | {"image_size": 32, "patch_size": 8}
SWIN = {"image_size": 32, "window_size": 4, "embed_dim": 8, "depths": [2, 2], "num_heads": [1, 2]}
TEXT = TRANSFORMER | {"vocab_size": 50, "pad_token_id": 1}
CAUSAL = TEXT | {"num_key_value_heads": 1, "head_dim": 8, "bos_token_id": 0, "eos_token_id": 2}
WAVE = TRANSFORMER | {"conv_dim": [8, 8], "conv_stride": [4, 4], "conv_kernel": [8, 4], "classifier_proj_size": 12}
WAVE |= {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
BACKBONE = {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [2, 1], "out_features": ["stage1", "stage2"]}
LEVIT = {"image_size": 64, "architectures": ["LevitForImageClassification"]}
DETR = {"d_model": 32, "encoder_layers": 2, "decoder_layers": 2, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}

# For each model type: its settings, the class names of its blocks, and how they are pooled.
VISION = {
    "beit": (VIT, "BeitLayer", "patches"),
    "bit": ({"embedding_size": 32, "hidden_sizes": [128, 256], "depths": [2, 1]}, "Bit.*BottleneckLayer", "maps"),
    "clip": ({"vision_config": VIT}, "CLIPEncoderLayer", "patches"),
    "convnext": ({"num_stages": 2, "hidden_sizes": [8, 16], "depths": [2, 1]}, "ConvNextLayer", "maps"),
    "convnextv2": ({"num_stages": 2, "hidden_sizes": [8, 16], "depths": [2, 1]}, "ConvNextV2Layer", "maps"),
    "cvt": ({"depth": [1, 2, 3]}, "CvtLayer", "mean"),
    "data2vec-vision": (VIT, "Data2VecVisionLayer", "patches"),
    "deit": (VIT | {"architectures": ["DeiTForImageClassification"]}, "DeiTLayer", "class_token"),
    "dinov2": (VIT, "Dinov2Layer", "class_token"),
    "focalnet": ({"embed_dim": 8, "hidden_sizes": [8, 16, 32, 64], "depths": [1, 1, 2, 1]}, "FocalNetLayer", "mean"),
    "ijepa": (VIT, "IJepaLayer", "mean"),
    "levit": (LEVIT, "LevitResidualLayer LevitAttentionSubsample", "mean"),
    "mobilenet_v2": ({"depth_multiplier": 0.25}, "MobileNetV2InvertedResidual", "maps"),
    "mobilevit": ({}, "MobileViTInvertedResidual MobileViTLayer .*downsampling_layer", "maps"),
    "poolformer": ({"hidden_sizes": [8, 8, 16, 16]}, "PoolFormerLayer", "maps"),
    "pvt": ({"image_size": 64}, "PvtLayer", "mean"),
    "regnet": ({"hidden_sizes": [16, 32], "depths": [2, 1], "groups_width": 8}, "RegNetYLayer", "maps"),
    "resnet": (BACKBONE, "ResNetBottleNeckLayer", "maps"),
    "segformer": ({}, "SegformerLayer", "mean"),
    "siglip": ({"vision_config": VIT}, "SiglipEncoderLayer", "mean"),
    "swiftformer": ({}, "SwiftFormerConvEncoder SwiftFormerEncoderBlock", "maps"),
    "swin": (SWIN, "SwinLayer", "mean"),
    "swinv2": (SWIN, "Swinv2Layer", "mean"),
    "vit": (VIT, "ViTLayer", "class_token"),
    "vit_msn": (VIT, "ViTMSNLayer", "class_token"),
}
TEXTS = {
    "albert": (TEXT | {"embedding_size": 8}, "AlbertLayer", "mean"),
    "bert": (TEXT, "BertLayer", "mean"),
    "deberta-v2": (TEXT | {"pooler_hidden_size": 16}, "DebertaV2Layer", "mean"),
    "distilbert": (TEXT | {"hidden_dim": 24}, "TransformerBlock", "mean"),
    "electra": (TEXT | {"embedding_size": 8}, "ElectraLayer", "mean"),
    "modernbert": (TEXT, "ModernBertEncoderLayer", "mean"),
    "mpnet": (TEXT, "MPNetLayer", "mean"),
    "roberta": (TEXT, "RobertaLayer", "mean"),
    "xlm-roberta": (TEXT, "XLMRobertaLayer", "mean"),
    "bloom": (TEXT, "BloomBlock", "last_token"),  # it does not mark its attention as causal
    "gemma2": (CAUSAL, "Gemma2DecoderLayer", "last_token"),
    "gpt2": (TEXT, "GPT2Block", "last_token"),
    "gpt_neox": (TEXT, "GPTNeoXLayer", "last_token"),
    "llama": (CAUSAL, "LlamaDecoderLayer", "last_token"),
    "mistral": (CAUSAL, "MistralDecoderLayer", "last_token"),
    "opt": (TEXT | {"ffn_dim": 24, "word_embed_proj_dim": 16}, "OPTDecoderLayer", "last_token"),
    "phi3": (CAUSAL, "Phi3DecoderLayer", "last_token"),
    "qwen3": (CAUSAL, "Qwen3DecoderLayer", "last_token"),
}
WHISPER = {"d_model": 16, "encoder_layers": 3, "encoder_attention_heads": 2, "encoder_ffn_dim": 24}
WHISPER |= {"num_mel_bins": 10, "max_source_positions": 12, "classifier_proj_size": 12}
AUDIO = {
    "audio-spectrogram-transformer": (TRANSFORMER | {"max_length": 40}, "ASTLayer", "class_token", (3, 40, 128)),
    "hubert": (WAVE, "HubertEncoderLayer", "mean", (3, 400)),
    "wav2vec2": (WAVE, "Wav2Vec2EncoderLayer", "mean", (3, 400)),
    "wavlm": (WAVE, "WavLMEncoderLayer", "mean", (3, 400)),
    "whisper": (WHISPER, "WhisperEncoderLayer", "mean", (3, 10, 24)),
}


def from_config(auto_class, model_type, settings):
    config = hf.AutoConfig.for_model(model_type, num_labels=CLASSES, **settings)
    return with_random_weights(lambda: auto_class.from_config(config))


@pytest.mark.parametrize("name", VISION)
def test_transformers_vision(name):
    settings, blocks, pool = VISION[name]
    model = from_config(hf.AutoModelForImageClassification, name, settings)
    size = settings.get("vision_config", settings).get("image_size", 64)
    check_classifier(model, {"pixel_values": torch.randn(3, 3, size, size)}, blocks, pool)


@pytest.mark.parametrize("name", TEXTS)
def test_transformers_text(name):
    settings, blocks, pool = TEXTS[name]
    model = from_config(hf.AutoModelForSequenceClassification, name, settings)
    inputs = {"input_ids": torch.randint(3, 50, (3, 9)), "attention_mask": torch.ones(3, 9, dtype=torch.long)}
    check_classifier(model, inputs, blocks, pool)


def test_transformers_t5_encoder():
    settings = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 3, "num_heads": 2, "vocab_size": 50}
    model = from_config(hf.AutoModelForTextEncoding, "t5", settings)
    _, recorded, output = check_states(model, {"input_ids": torch.randint(3, 50, (3, 9))}, "T5Block", "mean")
    assert_close(recorded.features, output.last_hidden_state.mean(1))


@pytest.mark.parametrize("name", AUDIO)
def test_transformers_audio(name):
    settings, blocks, pool, shape = AUDIO[name]
    model = from_config(hf.AutoModelForAudioClassification, name, settings)
    check_classifier(model, random_input(model, *shape), blocks, pool)


@pytest.mark.parametrize(
    ("task", "name", "settings", "blocks", "pool"),
    [
        ("ObjectDetection", "detr", DETR, "ResNetBottleNeckLayer", "maps"),
        ("ObjectDetection", "conditional_detr", DETR, "ResNetBottleNeckLayer", "maps"),
        ("SemanticSegmentation", "upernet", {"hidden_size": 8, "use_auxiliary_head": False}, "ResNetBot.*", "maps"),
        ("SemanticSegmentation", "segformer", None, "SegformerLayer", "mean"),
    ],
)
def test_transformers_dense_prediction(task, name, settings, blocks, pool):
    settings = {} if settings is None else settings | {"backbone_config": hf.ResNetConfig(**BACKBONE)}
    model = from_config(getattr(hf, f"AutoModelFor{task}"), name, settings)
    _, recorded, output = check_states(model, {"pixel_values": torch.randn(3, 3, 64, 64)}, blocks, pool)
    assert recorded.logits is None
    assert_close(recorded.features, output.logits.mean(1 if output.logits.ndim == 3 else (2, 3)))
