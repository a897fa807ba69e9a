"""A file of weights gives the network that it was saved from, or the choice is named."""

import argparse
import datetime
import re
import warnings
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import torchvision.models as tv
import transformers as hf
from PIL import Image

from trajkern.errors import CheckpointWarning
from trajkern.models import fingerprint, load_model
from trajkern.models.checkpoints import load_weights

PICTURE = Image.fromarray(np.random.default_rng(0).integers(256, size=(50, 70, 3), dtype=np.uint8))
pytestmark = pytest.mark.filterwarnings("error::trajkern.errors.CheckpointWarning")


@pytest.fixture
def load(tmp_path):
    def load(content, architecture="test_resnet", **options):
        torch.save(content, tmp_path / "weights.pt")
        return load_model(str(tmp_path / "weights.pt"), architecture, **options)

    return load


def resnet(**arguments):
    return timm.create_model("test_resnet", **{"num_classes": 3} | arguments)


def assert_same_network(loaded, model):
    images = loaded.preprocess(PICTURE)[None]
    assert fingerprint(loaded.model) == fingerprint(model)
    with torch.no_grad():
        assert torch.equal(loaded.model(images), model.eval()(images))


@pytest.mark.parametrize("key", ["state_dict", None])
def test_what_a_training_script_keeps_beside_the_weights_is_passed_over(load, key):
    model = resnet()
    beside = {"best": np.float64(0.9), "losses": np.ones(3), "step": np.int64(4), "torch": torch.__version__}
    beside |= {"args": argparse.Namespace(out=Path("runs")), "at": datetime.datetime.now(), "model": "resnet"}
    assert_same_network(load(beside | ({key: model.state_dict()} if key else model.state_dict())), model)


@pytest.mark.parametrize("in_an_array", [False, True])
def test_no_code_runs(load, tmp_path, in_an_array):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    with pytest.raises(ValueError, match=r"holds a \S*open"):
        load({"state_dict": resnet().state_dict(), "note": np.array([Trap()]) if in_an_array else Trap()})
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["checkpoint_path", "pretrained", "pretrained_cfg_overlay", "weights"])
def test_an_argument_cannot_load_other_weights(load, name):
    with pytest.raises(ValueError, match=f"{name} cannot be among"):
        load(resnet().state_dict(), arguments={name: "other.pt"})


@pytest.mark.parametrize("keys", [("state_dict", "state_dict_ema"), ("model", "model_ema")])
def test_the_moving_average_is_taken_as_timm_takes_it(load, tmp_path, keys):
    raw, average = resnet(), resnet()
    checkpoint = dict(zip(keys, (raw.state_dict(), average.state_dict()), strict=True))
    with pytest.warns(CheckpointWarning, match=f"{keys[1]}.*--no-ema"):
        loaded = load(checkpoint)
    assert loaded.ema
    assert_same_network(loaded, resnet(checkpoint_path=tmp_path / "weights.pt"))
    assert_same_network(load(checkpoint, ema=True), average)
    assert_same_network(load(checkpoint, ema=False), raw)
    assert fingerprint(load_weights(tmp_path / "weights.pt", resnet(), ema=False)) == fingerprint(raw)


def test_an_average_that_is_absent_or_torchs_own_or_unusable(load):
    raw, average = resnet(), torch.optim.swa_utils.AveragedModel(resnet())
    assert_same_network(load({"state_dict": raw.state_dict(), "state_dict_ema": None}), raw)
    assert_same_network(load({"model": raw.state_dict(), "model_ema": average.state_dict()}, ema=True), average.module)
    with pytest.warns(CheckpointWarning, match="raw weights in 'model' were taken"):
        assert_same_network(load({"model": raw.state_dict(), "model_ema": {"decay": torch.ones(())}}), raw)
    with pytest.raises(ValueError, match="no moving average"):
        load(raw.state_dict(), ema=True)


def test_mnasnet_with_and_without_its_metadata(load, tmp_path):
    model = tv.mnasnet0_5()
    assert_same_network(load(torch.nn.DataParallel(model).state_dict(), "torchvision/mnasnet0_5"), model)
    safetensors.torch.save_file(model.state_dict(), tmp_path / "weights.safetensors")
    assert_same_network(load_model(str(tmp_path / "weights.safetensors"), "mnasnet0_5"), model)


def test_a_modules_version_survives_the_prefixes(tmp_path):
    torch.save(
        torch.nn.ModuleDict({"model": torch.nn.DataParallel(model := tv.mnasnet0_5())}).state_dict(), tmp_path / "w"
    )
    assert fingerprint(load_weights(tmp_path / "w", tv.mnasnet0_5())) == fingerprint(model)


def test_googlenet_as_fine_tuning_leaves_it(load):
    model = tv.googlenet(aux_logits=False, transform_input=True, init_weights=False, num_classes=3)
    with pytest.warns(CheckpointWarning, match="taken to be on.*transform_input=true"):
        loaded = load(model.state_dict(), "googlenet")
    assert loaded.arguments == {"transform_input": True}
    assert_same_network(loaded, model)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["googlenet", "inception_v3"])
@pytest.mark.parametrize("fine_tuned", [False, True])
def test_auxiliary_heads_of_any_size_and_the_choice_of_transform_input(load, name, fine_tuned):
    model = tv.get_model(name, transform_input=fine_tuned, init_weights=False, num_classes=1000 if fine_tuned else 3)
    model.fc = torch.nn.Linear(model.fc.in_features, 3)
    with pytest.warns(CheckpointWarning, match="transform_input"):
        assert_same_network(load(model.state_dict(), f"torchvision/{name}"), model)
    other = load(model.state_dict(), f"torchvision/{name}", arguments={"transform_input": not fine_tuned})
    assert other.model.transform_input is not fine_tuned


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["torchvision/densenet121", "densenet121"])
def test_densenets_old_names(load, architecture):
    model = tv.densenet121(num_classes=3).eval()
    old = {re.sub(r"(denselayer\d+\.(norm|conv))([12])", r"\1.\3", k): v for k, v in model.state_dict().items()}
    loaded = load({name: tensor for name, tensor in old.items() if "num_batches" not in name}, architecture)
    images = loaded.preprocess(PICTURE)[None]
    torch.testing.assert_close(loaded.model(images), model(images))


@pytest.mark.slow
def test_torchvisions_vit_at_another_size_and_with_its_old_names(load):
    model = tv.vit_b_32(image_size=64, num_classes=3)
    torch.nn.init.normal_(model.heads.head.weight)
    old = OrderedDict(
        (k.replace("mlp.0", "mlp.linear_1").replace("mlp.3", "mlp.linear_2"), v) for k, v in model.state_dict().items()
    )
    assert_same_network(load(old, "torchvision/vit_b_32"), model)


def test_a_grey_model_gets_grey_images(load):
    model = resnet(in_chans=1)
    with pytest.warns(CheckpointWarning, match="grey images.*0.500"):
        assert_same_network(load(model.state_dict()), model)
    loaded = load(model.state_dict(), arguments={"mean": [0.25], "std": 0.5})
    level = Image.new("RGB", (9, 9), (200, 40, 90)).convert("L").getpixel((0, 0))
    expected = torch.full((1, 160, 160), (level / 255 - 0.25) / 0.5)
    torch.testing.assert_close(loaded.preprocess(Image.new("RGB", (9, 9), (200, 40, 90))), expected)


def test_a_grey_model_in_a_folder(tmp_path):
    timm.models._hub.save_for_hf(model := resnet(in_chans=1), tmp_path / "timm", safe_serialization=True)
    assert_same_network(load_model(str(tmp_path / "timm")), model)
    sizes = {"image_size": 16, "patch_size": 8, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    hf.ViTModel(hf.ViTConfig(num_channels=1, **sizes)).save_pretrained(tmp_path)
    hf.ViTImageProcessor(size=16, image_mean=[0.5], image_std=[0.5]).save_pretrained(tmp_path)
    assert load_model(str(tmp_path)).preprocess(PICTURE).shape == (1, 16, 16)


def test_other_channels_load_but_no_image_gives_them(load):
    loaded = load((model := resnet(in_chans=5)).state_dict())
    assert fingerprint(loaded.model) == fingerprint(model)
    with pytest.raises(ValueError, match="takes 5 channels"):
        loaded.preprocess(PICTURE)


def test_a_vit_keeps_the_image_size_that_it_was_trained_at(load):
    model = timm.create_model("test_vit", img_size=64, num_classes=3)
    assert_same_network(load(model.state_dict(), "test_vit"), model)
    with pytest.warns(CheckpointWarning, match="resized 'pos_embed'"):
        assert load(model.state_dict(), "test_vit", arguments={"img_size": 32}).preprocess(PICTURE).shape == (3, 32, 32)


@pytest.mark.parametrize("classes", [3, 1000])
def test_an_authors_layout_goes_through_timms_filter(load, classes):
    model = timm.create_model("test_convnext", num_classes=classes)
    names = {r"^stem": "downsample_layers.0", r"stages.(\d).downsample": r"downsample_layers.\1", r"blocks\.": ""}
    names |= {"conv_dw": "dwconv", "mlp.fc": "pwconv", "head.norm": "norm", "head.fc": "head"}
    state = model.state_dict()
    for ours, theirs in names.items():
        state = {re.sub(ours, theirs, name): tensor for name, tensor in state.items()}
    assert_same_network(load({"model": state}, "test_convnext"), model)
    del state["norm.bias"]
    with pytest.raises(ValueError, match="do not fit"):
        load({"model": state}, "test_convnext")


def test_the_options_of_timms_training_script_are_named_until_they_are_applied(load):
    model = resnet(global_pool="max")
    usual = {"gp": "avg", "mean": [0.5], "img_size": 160, "interpolation": "", "model_kwargs": {}}
    load({"state_dict": model.state_dict(), "args": argparse.Namespace(**usual)})
    checkpoint = {"state_dict": model.state_dict(), "args": argparse.Namespace(**usual | {"gp": "max", "img_size": 48})}
    with pytest.warns(CheckpointWarning, match="--model-argument global_pool=max --model-argument img_size=48"):
        load(checkpoint)
    loaded = load(checkpoint, arguments={"global_pool": "max", "img_size": 48})
    assert loaded.preprocess(PICTURE).shape == (3, 48, 48)
    assert_same_network(loaded, model)


def test_a_jax_checkpoint_loads_as_in_timm(tmp_path):
    random, path, width = np.random.default_rng(0), tmp_path / "vit.npz", 64
    shapes = {"embedding/kernel": (16, 16, 3, width), "embedding/bias": (width,), "cls": (1, 1, width)}
    shapes |= {
        "Transformer/posembed_input/pos_embedding": (1, 101, width),
        "head/kernel": (width, 3),
        "head/bias": (3,),
    }
    shapes |= {f"Transformer/encoder_norm/{name}": (width,) for name in ("scale", "bias")}
    np.savez(path, **{name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()})
    model = timm.create_model("test_vit", depth=0, num_classes=3, checkpoint_path=str(path))
    assert_same_network(load_model(str(path), "test_vit", arguments={"depth": 0}), model)
    with pytest.raises(ValueError, match="not a JAX checkpoint of test_vit"):
        load_model(str(path), "test_vit")


def test_the_choices_go_only_with_a_file():
    with pytest.raises(ValueError, match="only with a file"):
        load_model("test_resnet", ema=False)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    "alexnet convnext_tiny densenet121 efficientnet_b0 efficientnet_v2_s maxvit_t mnasnet1_3 mobilenet_v2 "  # noqa: SIM905
    "mobilenet_v3_small regnet_y_400mf resnet18 shufflenet_v2_x0_5 squeezenet1_0 swin_v2_t".split(),
)
def test_every_family_of_torchvision(load, name):
    model = tv.get_model(name, num_classes=3)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_same_network(load(model.state_dict(), f"torchvision/{name}"), model)
