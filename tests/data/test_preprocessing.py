"""A preprocessing is described as plain data and rebuilt exactly, or else refused."""

import json
import pickle

import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers as hf
from PIL import Image
from torchvision import transforms as v1
from torchvision.transforms import v2

from trajkern.data.preprocessing import Preprocessing, ProcessorCall, describe_preprocessing, in_grey

PICTURE = Image.fromarray(np.random.default_rng(5).integers(256, size=(61, 47, 3), dtype=np.uint8))
MOMENTS = ((0.4, 0.5, 0.6), (0.2, 0.3, 0.25))
USUAL = {
    "timm": lambda: timm.data.create_transform(32, interpolation="bicubic", crop_pct=0.9),
    "timm squash": lambda: timm.data.create_transform(32, crop_mode="squash"),
    "timm border": lambda: timm.data.create_transform(32, crop_mode="border", crop_border_pixels=2),
    "timm oblong": lambda: timm.data.create_transform((3, 24, 40), normalize=False),
    "preset": lambda: torchvision.models.ResNet50_Weights.DEFAULT.transforms(),
    "v1": lambda: v1.Compose([v1.Resize(40, 3), v1.Pad(2), v1.CenterCrop(32), v1.ToTensor(), v1.Normalize(*MOMENTS)]),
    "v1 tensors": lambda: v1.Compose(
        [v1.PILToTensor(), torch.nn.Sequential(v1.Resize((20, 30), antialias=False), v1.ConvertImageDtype(torch.half))]
    ),
    "v2": lambda: v2.Compose(
        [
            v2.RGB(),
            v2.ToImage(),
            v2.Resize(40),
            v2.CenterCrop(32),
            v2.ToDtype(torch.float32, True),
            v2.Normalize(*MOMENTS),
        ]
    ),
    "grey": lambda: in_grey(v1.Compose([v1.ToTensor(), v1.Normalize(0.5, np.float32(0.2))])),
    "one step": v1.ToTensor,
}
PROCESSORS = (
    "Beit Bit Blip CLIP ChineseCLIP ConvNext DeiT DINOv3ViT EfficientNet Levit MobileNetV1 MobileNetV2 MobileViT"
)
PROCESSORS += " PoolFormer Pvt Segformer Siglip ViT"


def through_json(preprocess):
    return Preprocessing(json.loads(json.dumps(describe_preprocessing(preprocess).steps)))


@pytest.mark.parametrize("name", USUAL)
def test_the_usual_transforms_come_back_exactly(name):
    transform = USUAL[name]()
    rebuilt = through_json(transform)
    assert torch.equal(rebuilt(PICTURE), transform(PICTURE))
    assert torch.equal(pickle.loads(pickle.dumps(rebuilt))(PICTURE), transform(PICTURE))


@pytest.mark.parametrize("family", PROCESSORS.split())
def test_a_hugging_face_processor_comes_back_exactly(family):
    processor = getattr(hf, f"{family}ImageProcessor")(image_mean=[0.1, 0.2, 0.3])
    assert torch.equal(through_json(processor)(PICTURE), processor(PICTURE, return_tensors="pt").pixel_values[0])


@pytest.mark.parametrize("seed", range(10))
def test_any_chain_of_known_steps_comes_back_exactly(seed):
    random = np.random.default_rng(seed)
    module, sizes = (v1, v2)[seed % 2], random.integers(4, 50, 4).tolist()
    steps = [module.Resize(sizes[0], max_size=60), module.CenterCrop(sizes[1:3]), module.Pad(sizes[3], fill=seed)]
    steps += [module.Grayscale(3), module.PILToTensor()]
    transform = module.Compose([steps[number] for number in random.permutation(5)])
    assert torch.equal(through_json(transform)(PICTURE), transform(PICTURE))


class OwnResize(v1.Resize):
    pass


def altered():
    normalise = v1.Normalize(*MOMENTS)
    normalise.register_forward_hook(lambda module, inputs, output: output + 1)
    return v1.Compose([v1.ToTensor(), normalise])


@pytest.mark.parametrize(
    ("preprocess", "message"),
    [
        (lambda image: v1.ToTensor()(image), "its step <lambda>"),
        (v1.Compose([v1.RandomHorizontalFlip(), v1.ToTensor()]), "its step RandomHorizontalFlip"),
        (v1.Compose([OwnResize(8), v1.ToTensor()]), "its step OwnResize"),
        (v2.Compose([v2.ToImage(), v2.ToDtype({torch.Tensor: torch.float32, "others": None})]), "cannot be saved"),
        (ProcessorCall(object()), "its step object"),
        (v1.Resize(8), "into a tensor"),
        (altered(), "gives other values"),
    ],
)
def test_what_has_no_description_is_refused(preprocess, message):
    with pytest.raises(ValueError, match=message):
        describe_preprocessing(preprocess)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("builtins.print", {}),
        ("torchvision.transforms.Lambda", {}),
        ("transformers.AutoImageProcessor", {}),
        ("transformers.ViTImageProcessor", {"auto_map": {}}),
        ("transformers.ViTImageProcessor", {"size": {"height": 10**6, "width": 10**6}}),
        ("transformers.ConvNextImageProcessor", {"crop_pct": 1e-6}),
        ("torchvision.transforms.ConvertImageDtype", {"dtype": "torch.load"}),
    ],
)
def test_a_description_names_only_known_classes_and_bounded_settings(name, settings):
    with pytest.raises(ValueError, match=r"does not know|limit|dtype"):
        Preprocessing([{"class": name, "settings": settings}])
