"""Train one small ResNet on the CIFAR-10 sample under six recipes, for studies/recipes.toml.

    python bench/train_recipes.py studies/data/cifar10_train.npz --out studies/data/recipes

It holds out a tenth of the images as val.npz, trains on the rest, train.npz, and writes RECIPE.safetensors.
Every recipe has the same start, order of batches, schedule, shifts and flips.
"""

import argparse
from pathlib import Path

import numpy as np
import small_resnet
import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torchvision.transforms import v2

import trajkern
from trajkern.core.sampling import stratified_split

RECIPES = ("plain", "label-smoothing", "mixup", "cutmix", "strong-ema", "adversarial")
NORMALISE = v2.Normalize((0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616))
_BATCH = 64
_EPSILON = 4 / 255


def shifted_and_flipped(images: Tensor, random: np.random.Generator) -> Tensor:
    padded = nn.functional.pad(images, 4 * [4], "reflect")
    draws = random.integers((9, 9, 2), size=(len(images), 3)).tolist()
    crops = ((each[:, y : y + 32, x : x + 32], flip) for each, (y, x, flip) in zip(padded, draws, strict=True))
    return torch.stack([crop.flip(2) if flip else crop for crop, flip in crops])


def attacked(model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
    """One signed-gradient step from a random start, within 4/255."""
    noise = torch.empty_like(images).uniform_(-_EPSILON, _EPSILON).requires_grad_()
    (gradient,) = torch.autograd.grad(cross_entropy(model(NORMALISE(images + noise)), labels), noise)
    return (images + (noise.detach() + 1.25 * _EPSILON * gradient.sign()).clamp(-_EPSILON, _EPSILON)).clamp(0, 1)


def prepared(recipe: str, model: nn.Module, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    if recipe == "strong-ema":
        augment = v2.Compose([v2.TrivialAugmentWide(), v2.RandomErasing(0.25)])
        images = torch.cat([augment(group) for group in images.split(8)])  # a draw for each image is slow
    images = (images / 255).contiguous(memory_format=torch.channels_last)
    if recipe in ("mixup", "cutmix"):
        images, labels = (v2.MixUp if recipe == "mixup" else v2.CutMix)(alpha=1.0, num_classes=10)(images, labels)
    return NORMALISE(attacked(model, images, labels) if recipe == "adversarial" else images), labels


def train(recipe: str, images: Tensor, labels: Tensor, epochs: int) -> nn.Module:
    torch.manual_seed(0)
    model, random = small_resnet.build().to(memory_format=torch.channels_last), np.random.default_rng(0)
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.99), use_buffers=True)
    optimiser = torch.optim.SGD(model.parameters(), momentum=0.9, weight_decay=5e-4, nesterov=True)
    steps = len(images) // _BATCH
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.1, epochs * steps, pct_start=0.2)
    for _ in range(epochs):
        for rows in torch.from_numpy(random.permutation(len(images))).split(_BATCH)[:steps]:
            inputs, targets = prepared(recipe, model, shifted_and_flipped(images[rows], random), labels[rows])
            loss = cross_entropy(model(inputs), targets, label_smoothing=0.1 * (recipe == "label-smoothing"))
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            schedule.step()
            if recipe == "strong-ema":
                average.update_parameters(model)
    return (average.module if recipe == "strong-ema" else model).eval()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=RECIPES)
    parser.add_argument("--epochs", type=int, default=20)
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)

    with np.load(options.data) as data:
        images, labels = data["images"], data["labels"]
    kept, held = (rows.numpy() for rows in stratified_split(trajkern.Activations(labels=labels), len(labels) // 10, 0))
    for name, rows in {"train": kept, "val": held}.items():
        np.savez(options.out / f"{name}.npz", images=images[rows], labels=labels[rows])
    pixels, targets = torch.from_numpy(images).permute(0, 3, 1, 2), torch.from_numpy(labels)
    for recipe in options.recipes:
        model = train(recipe, pixels[kept], targets[kept], options.epochs)
        save_file({k: v.contiguous() for k, v in model.state_dict().items()}, options.out / f"{recipe}.safetensors")
        with torch.no_grad():
            accuracy = (model(NORMALISE(pixels[held] / 255)).argmax(1) == targets[held]).float().mean()
        print(f"{recipe}: {accuracy:.1%} on val", flush=True)


if __name__ == "__main__":
    main()
