"""Every supported family, from each library, against states that the test pools for itself."""

import re
from dataclasses import dataclass
from functools import partial

import pytest
import timm
import torch
import transformers as hf
from torch import nn
from torchvision import models as tv
from torchvision.models.efficientnet import MBConvConfig
from torchvision.models.regnet import BlockParams

from trajkern.models import Recorder

POOL = {
    "maps": lambda x: x.mean((2, 3)),
    "maps_last": lambda x: x.mean((1, 2)),
    "tokens": lambda x: x.mean(1),
    "patches": lambda x: x[:, 1:].mean(1),
    "class_token": lambda x: x[:, 0],
}
CLASSES = 5


@dataclass
class Family:
    build: object  # takes whether to have a head
    block: str  # the blocks' class names, which the code under test may not use
    pool: str
    size: int = 32


def from_timm(name, **settings):
    return lambda head: timm.create_model(name, num_classes=CLASSES if head else 0, **settings)


def from_torchvision(build, head_name):
    def create(head):
        model = build(num_classes=CLASSES)
        if not head:
            model.set_submodule(head_name, nn.Identity())
        return model

    return create


def from_transformers(name, headed=None, **settings):
    def create(head):
        config = getattr(hf, f"{name}Config")(num_labels=CLASSES, **settings)
        return getattr(hf, (headed or f"{name}ForImageClassification") if head else f"{name}Model")(config)

    return create


def transformers_clip(head):
    if head:
        return hf.CLIPForImageClassification(hf.CLIPConfig(vision_config=HF_VIT, num_labels=CLASSES))
    return hf.CLIPVisionModel(hf.CLIPVisionConfig(**HF_VIT))


TIMM_VIT = {"img_size": 32, "patch_size": 8, "embed_dim": 16, "depth": 3, "num_heads": 2}
HF_VIT = {"image_size": 32, "patch_size": 8, "hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2}
HF_CNN = {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [2, 1]}
# The first stage's maps are 8 x 8 x 8, so their shape cannot tell the layout.
SWIN = {"embed_dim": 8, "depths": [2, 2], "num_heads": [1, 2]}
TV_REGNET = BlockParams([1, 2], [16, 32], [8, 8], [1.0, 1.0], [2, 2], se_ratio=0.25)
TV_EFFICIENTNET = [MBConvConfig(1, 3, 1, 8, 16, 1), MBConvConfig(2, 3, 2, 16, 24, 2)]
TV_CONVNEXT = [tv.convnext.CNBlockConfig(8, 16, 2), tv.convnext.CNBlockConfig(16, None, 1)]

FAMILIES = {
    "timm resnet": Family(from_timm("resnet18", channels=(8, 8, 16, 16)), "BasicBlock", "maps"),
    "timm regnet": Family(from_timm("regnety_002"), "Bottleneck", "maps"),
    "timm mobilenet v1": Family(from_timm("mobilenetv1_100"), "DepthwiseSeparableConv", "maps"),
    "timm mobilenet v2": Family(from_timm("mobilenetv2_035"), "DepthwiseSeparableConv|InvertedResidual", "maps"),
    "timm mobilenet v3": Family(from_timm("mobilenetv3_small_050"), "DepthwiseSeparableConv|InvertedResidual", "maps"),
    "timm mobilenet v4": Family(from_timm("mobilenetv4_conv_small_035"), "UniversalInvertedResidual", "maps"),
    "timm efficientnet": Family(from_timm("tinynet_e"), "DepthwiseSeparableConv|InvertedResidual", "maps"),
    "timm convnext": Family(from_timm("convnext_atto", dims=(8, 8, 16, 16)), "ConvNeXtBlock", "maps"),
    "timm convnext v2": Family(
        from_timm("convnextv2_atto", dims=(8, 8, 16, 16), conv_mlp=False), "Conv.*Block", "maps"
    ),
    "timm vit": Family(from_timm("vit_tiny_patch16_224", **TIMM_VIT), "Block", "class_token"),
    "timm vit, registers": Family(from_timm("vit_tiny_patch16_224", reg_tokens=4, **TIMM_VIT), "Block", "class_token"),
    "timm vit, register and mean": Family(from_timm("vit_wee_patch16_reg1_gap_256", **TIMM_VIT), "Block", "patches"),
    "timm vit, attention pool": Family(from_timm("vit_base_patch16_siglip_224", **TIMM_VIT), "Block", "tokens"),
    "timm deit": Family(from_timm("deit3_small_patch16_224", **TIMM_VIT), "Block", "class_token"),
    "timm deit, distilled": Family(from_timm("deit_tiny_distilled_patch16_224", **TIMM_VIT), "Block", "class_token"),
    "timm dinov2": Family(from_timm("vit_small_patch14_reg4_dinov2", **TIMM_VIT), "Block", "class_token"),
    "timm clip": Family(from_timm("vit_base_patch32_clip_224", **TIMM_VIT), "Block", "class_token"),
    "timm swin": Family(
        from_timm("swin_tiny_patch4_window7_224", img_size=32, window_size=4, **SWIN), "Swin.*Block", "maps_last"
    ),
    "timm mobilevit": Family(from_timm("mobilevit_xxs"), "BottleneckBlock|MobileVitBlock", "maps", size=64),
    "torchvision resnet": Family(
        from_torchvision(partial(tv.ResNet, tv.resnet.BasicBlock, [2, 1, 1, 1]), "fc"), "BasicBlock", "maps"
    ),
    "torchvision regnet": Family(from_torchvision(partial(tv.RegNet, TV_REGNET), "fc"), "ResBottleneckBlock", "maps"),
    "torchvision mobilenet v2": Family(
        from_torchvision(partial(tv.mobilenet_v2, width_mult=0.25), "classifier"), "InvertedResidual", "maps"
    ),
    "torchvision mobilenet v3": Family(
        from_torchvision(tv.mobilenet_v3_small, "classifier.3"), "InvertedResidual", "maps"
    ),
    "torchvision efficientnet": Family(
        from_torchvision(partial(tv.EfficientNet, TV_EFFICIENTNET, 0.2), "classifier"), "MBConv", "maps"
    ),
    "torchvision convnext": Family(
        from_torchvision(partial(tv.ConvNeXt, TV_CONVNEXT), "classifier.2"), "CNBlock", "maps"
    ),
    "torchvision shufflenet": Family(from_torchvision(tv.shufflenet_v2_x0_5, "fc"), "InvertedResidual", "maps"),
    "torchvision vit": Family(
        from_torchvision(partial(tv.VisionTransformer, 32, 8, 3, 2, 16, 32), "heads"), "EncoderBlock", "class_token"
    ),
    "torchvision swin": Family(
        from_torchvision(partial(tv.SwinTransformer, [4, 4], window_size=[4, 4], **SWIN), "head"),
        "SwinTransformerBlock",
        "maps_last",
    ),
    "transformers resnet": Family(from_transformers("ResNet", **HF_CNN), "ResNetBottleNeckLayer", "maps"),
    "transformers regnet": Family(from_transformers("RegNet", groups_width=8, **HF_CNN), "RegNetYLayer", "maps"),
    "transformers mobilenet v1": Family(
        from_transformers("MobileNetV1", depth_multiplier=0.25), "MobileNetV1ConvLayer", "maps"
    ),
    "transformers mobilenet v2": Family(
        from_transformers("MobileNetV2", depth_multiplier=0.25), "MobileNetV2InvertedResidual", "maps"
    ),
    "transformers efficientnet": Family(
        from_transformers("EfficientNet", width_coefficient=0.25, depth_coefficient=0.5, hidden_dim=320),
        "EfficientNetBlock",
        "maps",
        size=64,
    ),
    "transformers convnext": Family(
        from_transformers("ConvNext", num_stages=2, hidden_sizes=[8, 16], depths=[2, 1]), "ConvNextLayer", "maps"
    ),
    "transformers vit": Family(from_transformers("ViT", **HF_VIT), "ViTLayer", "class_token"),
    "transformers deit": Family(from_transformers("DeiT", **HF_VIT), "DeiTLayer", "class_token"),
    "transformers deit, distilled": Family(
        from_transformers("DeiT", "DeiTForImageClassificationWithTeacher", **HF_VIT), "DeiTLayer", "class_token"
    ),
    "transformers dinov2": Family(from_transformers("Dinov2", **HF_VIT), "Dinov2Layer", "class_token"),
    "transformers dinov2, registers": Family(
        from_transformers("Dinov2WithRegisters", **HF_VIT), "Dinov2WithRegistersLayer", "class_token"
    ),
    "transformers swin": Family(from_transformers("Swin", image_size=32, window_size=4, **SWIN), "SwinLayer", "tokens"),
    "transformers clip": Family(transformers_clip, "CLIPEncoderLayer", "class_token"),
}


def randomise(model):
    """Default initialisation zeroes some heads and branches, and lets activations vanish, which would hide errors."""
    for parameter in model.parameters():
        fan_in = parameter[0].numel() if parameter.ndim > 1 else 1
        nn.init.normal_(parameter, std=0.7 * fan_in**-0.5)
    return model.eval()


def run_with_own_hooks(model, family, images):
    states = {}

    def keep(name, module, args, output):
        states[name] = POOL[family.pool](output[0] if isinstance(output, tuple) else output).clone()

    for name, module in model.named_modules():
        if re.fullmatch(family.block, type(module).__name__):
            module.register_forward_hook(partial(keep, name))
    with torch.no_grad():
        return model(images), states


@pytest.mark.parametrize("head", [True, False], ids=["head", "headless"])
@pytest.mark.parametrize("name", FAMILIES)
def test_blocks_features_and_head(name, head):
    torch.manual_seed(0)
    family = FAMILIES[name]
    model = randomise(family.build(head))
    images = torch.randn(3, 3, family.size, family.size)
    if family.block == "CLIPEncoderLayer" and head:  # this classifier averages the patches and ignores the class token
        family = Family(family.build, family.block, "patches")

    recorder = Recorder(model)
    recorded = recorder(images)
    again = Recorder(model, layers=recorder.layers)(images)
    output, states = run_with_own_hooks(model, family, images)

    assert recorder.layers == list(states)
    torch.testing.assert_close(recorded.states, list(states.values()))
    assert all(map(torch.equal, [again.features, *again.states], [recorded.features, *recorded.states]))
    if head:
        torch.testing.assert_close(recorded.logits, getattr(output, "logits", output))
        torch.testing.assert_close(nn.functional.linear(recorded.features, *recorder.head), recorded.logits)
    else:
        assert recorded.logits is None
        assert recorder.head is None
        torch.testing.assert_close(recorded.features, getattr(output, "pooler_output", output).flatten(1))
    if family.pool == "class_token":
        norms = [module for module in model.modules() if isinstance(module, nn.LayerNorm)]
        assert recorder.final_norm is norms[-1]
    else:
        assert recorder.final_norm is None


def test_clip_projection_is_not_a_classifier():
    model = hf.CLIPVisionModelWithProjection(hf.CLIPVisionConfig(projection_dim=6, **HF_VIT)).eval()
    images = torch.randn(2, 3, 32, 32)
    recorded = Recorder(model)(images)
    assert recorded.logits is None
    torch.testing.assert_close(recorded.features, model(images).image_embeds)


def test_whole_clip_model_points_to_its_image_tower():
    text = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    with pytest.raises(TypeError, match=r"model\.vision_model"):
        Recorder(hf.CLIPModel(hf.CLIPConfig(vision_config=HF_VIT, text_config=text)))


def test_vit_with_no_pooler_and_as_many_tokens_as_channels():
    config = hf.ViTConfig(**HF_VIT | {"hidden_size": 17, "num_attention_heads": 1})
    model = hf.ViTModel(config, add_pooling_layer=False).eval()
    images = torch.randn(17, 3, 32, 32)
    recorder = Recorder(model)
    recorded = recorder(images)
    torch.testing.assert_close(recorded.features, model(images).last_hidden_state[:, 0])
    torch.testing.assert_close(recorder.final_norm(recorded.states[-1]), recorded.features)


@pytest.mark.parametrize("name", ["timm resnet", "torchvision swin", "transformers dinov2, registers"])
def test_another_input_size_on_a_later_call(name):
    torch.manual_seed(0)
    model = randomise(FAMILIES[name].build(True))
    recorder = Recorder(model)
    recorder(torch.randn(1, 3, 32, 32))
    images = torch.randn(4, 3, 64, 48)
    recorded = recorder(images)
    _, states = run_with_own_hooks(model, FAMILIES[name], images)
    torch.testing.assert_close(recorded.states, list(states.values()))


@pytest.mark.parametrize("name", ["timm resnet", "timm deit, distilled", "torchvision swin", "transformers vit"])
def test_no_value_is_read_on_the_host(name):
    """Meta tensors hold no values, so anything that would make the host wait for a GPU raises on them."""
    model = FAMILIES[name].build(True)
    recorder = Recorder(model)
    expected = recorder(torch.zeros(3, 3, 32, 32))
    model.to("meta")
    recorded = recorder(torch.zeros(3, 3, 32, 32))
    assert repr(recorded) == repr(expected)
    assert all(tensor.is_meta for tensor in (recorded.features, recorded.logits, *recorded.states))
