"""From a name or a path to a model with its own preprocessing."""

import argparse
import json
import sys
from functools import partial

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import torchvision
import transformers as hf
from PIL import Image

from trajkern.models import Recorder, fingerprint, load_model
from trajkern.models.checkpoints import load_checkpoint

VIT = {"image_size": 32, "patch_size": 8, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
PICTURE = Image.fromarray(np.random.default_rng(0).integers(256, size=(50, 70, 3), dtype=np.uint8))


def pretrained(name):
    try:
        return load_model(name)
    except OSError as error:
        pytest.skip(f"cannot download {name}: {error}")


def test_the_same_resnet_50_from_two_libraries_gives_the_same_activations():
    from_timm, from_transformers = pretrained("timm/resnet50.a1_in1k"), pretrained("microsoft/resnet-50")
    images = from_timm.preprocess(PICTURE)[None]
    first, second = Recorder(from_timm.model)(images), Recorder(from_transformers.model)(images)
    assert len(first.states) == 16
    torch.testing.assert_close(
        [first.features, first.logits, *first.states],
        [second.features, second.logits, *second.states],
        atol=1e-4,
        rtol=1e-4,
    )


@pytest.mark.parametrize("classes", [0, 3])
@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("weights.safetensors", safetensors.torch.save_file),
        ("weights.pt", torch.save),
        ("parallel.pth", lambda state, path: torch.save({f"module.{k}": v for k, v in state.items()}, path)),
        ("last.pth.tar", lambda state, path: torch.save({"state_dict": state, "args": argparse.Namespace()}, path)),
    ],
)
def test_a_file_of_weights_with_any_number_of_classes(tmp_path, monkeypatch, name, save, classes):
    model = timm.create_model("test_resnet", num_classes=classes)
    monkeypatch.chdir(tmp_path)
    save(model.state_dict(), name)
    loaded = load_model(name, "test_resnet")
    assert fingerprint(loaded.model) == fingerprint(model)
    assert loaded.source == str(tmp_path / name)
    assert not loaded.model.training
    assert loaded.preprocess(PICTURE).shape == model.pretrained_cfg["input_size"]


@pytest.mark.parametrize(
    "build",
    [
        partial(timm.create_model, "vit_small_patch14_dinov2", img_size=28, embed_dim=12, depth=2),
        torchvision.models.squeezenet1_1,
    ],
    ids=["no head by default", "a convolution as head"],
)
def test_the_number_of_classes_is_found_whatever_the_default_head(tmp_path, build):
    model = build(num_classes=3)
    torch.save(model.state_dict(), tmp_path / "weights.pt")
    assert fingerprint(load_checkpoint(tmp_path / "weights.pt", build)) == fingerprint(model)


def test_torchvision_weights_come_with_torchvision_preprocessing(tmp_path):
    model = torchvision.models.shufflenet_v2_x0_5(num_classes=4)
    torch.save(model.state_dict(), tmp_path / "weights.pt")
    loaded = load_model(str(tmp_path / "weights.pt"), "torchvision/shufflenet_v2_x0_5")
    assert fingerprint(loaded.model) == fingerprint(model)
    own = torchvision.models.ShuffleNet_V2_X0_5_Weights.DEFAULT.transforms()
    assert torch.equal(loaded.preprocess(PICTURE), own(PICTURE))


@pytest.mark.parametrize("entry", ["", "model.safetensors"])
def test_a_folder_saved_by_timm(tmp_path, entry):
    model = timm.create_model("test_resnet", num_classes=3, pretrained_cfg_overlay={"input_size": (3, 48, 48)})
    timm.models._hub.save_for_hf(model, tmp_path, safe_serialization=True)
    loaded = load_model(str(tmp_path / entry))
    assert fingerprint(loaded.model) == fingerprint(model)
    assert loaded.preprocess(PICTURE).shape == (3, 48, 48)


@pytest.mark.parametrize(
    ("build", "has_head"),
    [
        (lambda: hf.ViTForImageClassification(hf.ViTConfig(**VIT)), True),
        (lambda: hf.DeiTForImageClassificationWithTeacher(hf.DeiTConfig(**VIT)), True),
        (lambda: hf.ViTModel(hf.ViTConfig(**VIT), add_pooling_layer=False), False),
        (lambda: hf.CLIPVisionModel(hf.CLIPVisionConfig(**VIT)), False),
        (lambda: hf.CLIPVisionModelWithProjection(hf.CLIPVisionConfig(**VIT)), False),
    ],
    ids=["classifier", "distilled", "no pooler", "clip tower", "clip projection"],
)
def test_a_folder_saved_by_transformers(tmp_path, build, has_head):
    model = build()
    processor = hf.ViTImageProcessor(size={"height": 32, "width": 32}, image_mean=[0.1, 0.2, 0.3])
    model.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    loaded = load_model(str(tmp_path))
    images = loaded.preprocess(PICTURE)[None]
    assert torch.equal(images, processor(PICTURE, return_tensors="pt").pixel_values)
    recorded = Recorder(loaded.model)(images)
    assert (recorded.logits is not None) == has_head
    torch.testing.assert_close(recorded.features, Recorder(model)(images).features)


def test_a_whole_clip_model_gives_its_image_tower(tmp_path):
    text = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = hf.CLIPModel(hf.CLIPConfig(vision_config=VIT, text_config=text))
    model.save_pretrained(tmp_path)
    hf.CLIPImageProcessor(size=32, crop_size=32).save_pretrained(tmp_path)
    assert fingerprint(load_model(str(tmp_path)).model) == fingerprint(model.vision_model)


def test_a_folder_that_lacks_tensors_is_refused(tmp_path):
    hf.ViTModel(hf.ViTConfig(**VIT)).save_pretrained(tmp_path)
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"num_hidden_layers": 3}))
    with pytest.raises(ValueError, match=r"lacks \d+ of the model's tensors"):
        load_model(str(tmp_path))


@pytest.mark.parametrize(
    ("write", "architecture", "message"),
    [
        (lambda path: torch.save(torch.nn.Linear(2, 2), path), "test_resnet", "a pickled model can run code"),
        (lambda path: path.write_bytes(b"not weights"), "test_resnet", "damaged"),
        (lambda path: path.touch(), "test_resnet", "damaged"),
        (lambda path: torch.save([1, 2], path), "test_resnet", "not a state dict"),
        (lambda path: torch.save({"w": torch.ones(2)}, path), "test_resnet", "do not fit the architecture"),
        (lambda path: torch.save({"w": torch.ones(2)}, path), None, "--architecture"),
    ],
)
def test_a_bad_file_of_weights_is_explained(tmp_path, write, architecture, message):
    write(tmp_path / "weights.pt")
    with pytest.raises(ValueError, match=message):
        load_model(str(tmp_path / "weights.pt"), architecture)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("resnet18.a1_inlk", "resnet18.a1_in1k"),
        ("resnnet18", "did you mean 'resnet18'"),
        ("torchvision/resnet18.v9", "IMAGENET1K_V1"),
        ("runs/missing.pt", "neither a file of weights nor a folder"),
    ],
)
def test_a_bad_name_is_explained(name, message):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        load_model(name)


def test_a_missing_package_gets_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(ModuleNotFoundError, match="pip install timm"):
        load_model("resnet18.a1_in1k")
