"""Compares `patches` with anomalib's PatchCore, PaDiM and AnomalyDINO, on the same backbone, images and size.

    python bench/heat_maps.py FOLDER --model resnet18.a1_in1k
    python bench/heat_maps.py FOLDER --model facebook/dinov2-small
    python bench/heat_maps.py FOLDER --model facebook/dinov2-small --paste

FOLDER has MVTec AD's layout. With --paste it is any folder of images, into some of which defects are pasted.
The backbone runs once for each image, and the peers' own models are handed its outputs. It needs anomalib.
"""

import argparse
import statistics
import time
from functools import wraps
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import numpy as np
import torch
from anomalib.models.components import KCenterGreedy
from anomalib.models.image.anomaly_dino import torch_model as anomaly_dino
from anomalib.models.image.padim.torch_model import PadimModel
from anomalib.models.image.patchcore.torch_model import PatchcoreModel
from PIL import Image, ImageDraw
from torch import nn

import trajkern
from trajkern import metrics
from trajkern.data import find_images, read_image, uncropped
from trajkern.data.masks import mask_paths, read_mask
from trajkern.models import load_model
from trajkern.models.collector import Collector

SIZE, BATCH, TIMED_IMAGES = (224, 224), 10, 20
CORESET, TIMED_STEPS, PASTED_IMAGES = 0.1, 100, 150
LAYERS = ["layer1", "layer2", "layer3"]
DINO_LAYERS = {name: f"encoder.layer.{block}" for name, block in zip(LAYERS, (2, 5, 8), strict=True)}
"""PaDiM and PatchCore read a quarter, a half and three quarters of the depth, as they do in a ResNet."""
DINO_LAYERS["blocks.11"] = "layernorm"


class Recorded(nn.Module):
    """Stands in for a peer's backbone, and returns the outputs that it was last given."""

    patch_size = 14

    def __init__(self, *_, layers, **__):
        super().__init__()
        self.layers, self.outputs = layers, {}

    def forward(self, _):
        return {name: self.outputs[name] for name in self.layers}


def read_layout(folder):
    """Returns the training images, and a (kind, image, mask) for each test image."""
    test = []
    for kind in sorted(path.name for path in (folder / "test").iterdir()):
        paths = find_images(folder / "test" / kind).paths
        masks = [None] * len(paths) if kind == "good" else mask_paths(paths, folder / "ground_truth" / kind)
        for path, mask in zip(paths, masks, strict=True):
            test.append((kind, read_image(path), read_mask(mask, SIZE) if mask else np.zeros(SIZE, bool)))
    return [read_image(path) for path in find_images(folder / "train").paths], test


def pasted(folder):
    """Fits on three fifths of a sample, and pastes an ellipse of another image into half of the rest."""
    random = np.random.default_rng(0)
    images = [read_image(path).resize(SIZE) for path in random.permutation(find_images(folder).paths)[:PASTED_IMAGES]]
    train, test = images[: len(images) * 3 // 5], []
    rest = images[len(train) :]
    for number, image in enumerate(rest):
        mask, (centre, radii) = Image.new("L", SIZE), (random.uniform(40, 184, 2), random.uniform(6, 24, 2))
        if number % 2:
            ImageDraw.Draw(mask).ellipse([*(centre - radii), *(centre + radii)], fill=255)
        test.append(
            ("pasted" if number % 2 else "good", Image.composite(rest[number - 2], image, mask), np.array(mask) > 0)
        )
    return train, test


def capture(model, is_cnn):
    """Returns a list that gains the outputs which the peers read, for each whole batch, and the hooks."""
    batches = []

    def keep(name, output):
        if len(output) > 2:  # a trace has two rows
            if name == LAYERS[0]:
                batches.append({})
            if not is_cnn:
                output = output[:, 1:] if name == "blocks.11" else output[:, 1:].mT.unflatten(2, (16, 16))
            batches[-1][name] = output.clone(memory_format=torch.contiguous_format)

    names = {name: name for name in LAYERS} if is_cnn else DINO_LAYERS
    modules = {name: model.get_submodule(path) for name, path in names.items()}
    return batches, [module.register_forward_hook(lambda _, __, x, n=n: keep(n, x)) for n, module in modules.items()]


def peers(is_cnn):
    """Yields each peer's name, model and last step of fitting, with the stand-in for its backbone."""
    torch.manual_seed(0)
    padim, patchcore = PadimModel("resnet18", LAYERS, False), PatchcoreModel(LAYERS[1:], "resnet18", False)
    padim.feature_extractor, patchcore.feature_extractor = (Recorded(layers=m.layers) for m in (padim, patchcore))
    if not is_cnn:
        padim.idx = torch.randperm(384 * len(LAYERS))[: padim.n_features]
        with mock.patch.object(anomaly_dino, "TimmFeatureExtractor", Recorded):
            model = anomaly_dino.AnomalyDINOModel()
        yield "AnomalyDINO", model, model.fit, model.feature_encoder
    yield "PaDiM", padim, padim.fit, padim.feature_extractor
    yield "PatchCore", patchcore, lambda: select_coreset(patchcore), patchcore.feature_extractor


def select_coreset(patchcore):
    """Times the first steps of anomalib's greedy selection, which all cost alike, and takes the rest in batches."""
    rows = torch.vstack(patchcore.embedding_store)
    patchcore.embedding_store.clear()
    sampler, size, ends = KCenterGreedy(rows, CORESET), int(CORESET * len(rows)), []
    sampler.coreset_size, step = TIMED_STEPS, sampler.get_new_idx
    sampler.get_new_idx = lambda: (ends.append(time.perf_counter()), step())[1]
    start = time.perf_counter()
    theirs = sampler.select_coreset_idxs()
    spent = time.perf_counter() - start
    whole = spent + (size - TIMED_STEPS) * np.median(np.diff(ends))
    print(f"PatchCore: {spent:.1f} s for {TIMED_STEPS} of {size:,} steps, so about {whole:.0f} s for all")
    chosen = farthest_points(sampler.features, theirs[0], size)
    print(f"PatchCore: the batched selection has {len({*theirs} & {*chosen[:TIMED_STEPS]})} of those first rows")
    patchcore.memory_bank = rows[chosen]


def farthest_points(rows, first, size):
    """Selects greedily among the farthest rows for as long as no other row could win, and then updates all."""
    rows = rows - rows.mean(0)
    squares, chosen, new = rows.square().sum(1), [first], [first]
    gaps = torch.full_like(squares, torch.inf)
    while len(chosen) < size:
        nearest = [torch.addmm(squares[new], part, rows[new].T, alpha=-2).amin(1) for part in rows.split(4096)]
        gaps = gaps.minimum(torch.cat(nearest) + squares)
        gaps[new] = -torch.inf
        values, places = gaps.topk(1024)
        between, values, new = torch.cdist(rows[places], rows[places]).square().numpy(), values.numpy(), []
        bound = values[-1]
        while values.max() >= bound:
            new.append(int(places[best := values.argmax()]))
            values = np.minimum(values, between[best])
            values[best] = -np.inf
        chosen += new
    return chosen[:size]


def seconds(call, *arguments):
    start = time.perf_counter()
    call(*arguments)
    return time.perf_counter() - start


def print_quality(name, peaks, heat_maps, test):
    kinds, masks = np.array([kind for kind, _, _ in test]), np.stack([mask for _, _, mask in test])
    good = kinds == "good"
    for kind in sorted(set(kinds) - {"good"}):
        rows = good | (kinds == kind)
        maps = heat_maps[rows], masks[rows]
        values = metrics.auroc(-peaks[good], -peaks[kinds == kind]), metrics.pixel_auroc(*maps), metrics.aupro(*maps)
        print(f"{name}, {kind}: image / pixel AUROC / AUPRO", " / ".join(f"{100 * x:.1f}" for x in values), flush=True)


def fit_beyond_backbone(scorer, batches):
    """Fits, and returns the time outside the model's `forward`, with that of our hooks inside it."""
    spent = {"forward": 0.0, "_record": 0.0}

    def timed(owner, name):
        call = getattr(owner, name)

        @wraps(call)
        def timed_call(*args, **kwargs):
            start = time.perf_counter()
            result = call(*args, **kwargs)
            spent[name] += time.perf_counter() - start
            return result

        return mock.patch.object(owner, name, timed_call)

    with timed(scorer.model, "forward"), timed(Collector, "_record"):
        return seconds(lambda: scorer.fit(batches, progress=False)) - spent["forward"] + spent["_record"]


def measure_ours(loaded, train, images, test, is_cnn, timed):
    """Prints our rows, and returns the backbone's outputs for the training and the test batches."""
    scorer = trajkern.Scorer(loaded.model, "patches")
    outputs, hooks = capture(loaded.model, is_cnn)
    print(f"patches: fit {fit_beyond_backbone(scorer, train):.2f} s beyond the backbone", flush=True)
    acts = trajkern.extract(loaded.model, images, readings=scorer.detector.readings, progress=False)
    for hook in hooks:
        hook.remove()
    # The surprise does not depend on the bank, so this spares a second pass. Its threshold is not used.
    with TemporaryDirectory() as folder:
        scorer.save(Path(folder, "scorer"))
        no_bank = trajkern.Scorer.load(Path(folder, "scorer"), loaded.model)
    no_bank.detector.bank = None
    for name, each in (("patches", scorer), ("patches, no bank", no_bank)):
        heat_maps = each.detector.heat_map(acts).numpy()
        print_quality(name, heat_maps.max((1, 2)), heat_maps, test)
    flagged, kinds = -scorer.detector.score(acts).numpy() > scorer.heat_threshold, np.array([row[0] for row in test])
    print("patches flags", ", ".join(f"{flagged[kinds == kind].mean():.0%} of {kind}" for kind in sorted(set(kinds))))

    print(f"patches: {len(scorer.detector.bank):,} rows in the bank, {scorer.calibration_size} images to calibrate")
    if timed:
        print_times(loaded.model, {"patches": scorer, "patches, no bank": no_bank}, images)
    return outputs[: len(train)], outputs[len(train) :]


def print_times(model, scorers, images):
    times = [[seconds(call, image) for call in (model, *scorers.values())] for image in spread(images)]
    backbone = statistics.median(row[0] for row in times)
    print(f"backbone: {1000 * backbone:.1f} ms an image")
    for column, name in enumerate(scorers, 1):
        extra = statistics.median(row[column] - row[0] for row in times)
        print(f"{name}: {1000 * extra:.1f} ms an image beyond the backbone ({extra / backbone:.1%})", flush=True)


def spread(batches):
    """Returns single rows from all over the batches."""
    rows = torch.cat(batches)
    return rows[:: max(1, len(rows) // TIMED_IMAGES)].split(1)


def measure_peer(name, model, finish, backbone, train_outputs, test_outputs, test, timed):
    def call(outputs):
        backbone.outputs = outputs
        return model(torch.zeros(1).expand(len(next(iter(outputs.values()))), 3, *SIZE))

    model.train()
    reading, finishing = sum(seconds(call, each) for each in train_outputs), seconds(finish)
    print(f"{name}: {reading:.2f} s to read train" + f", and {finishing:.2f} s to fit" * (name != "PatchCore"))
    model.eval()
    results = [call(each) for each in test_outputs]
    peaks = torch.cat([each.pred_score.flatten() for each in results]).numpy()
    print_quality(name, peaks, torch.cat([each.anomaly_map[:, 0] for each in results]).numpy(), test)
    if not timed:
        return
    names = backbone.layers
    rows = zip(*(spread([each[name] for each in test_outputs]) for name in names), strict=True)
    singles = [dict(zip(names, row, strict=True)) for row in rows]
    print(f"{name}: {1000 * statistics.median(seconds(call, each) for each in singles):.1f} ms an image")
    if name == "AnomalyDINO":
        with mock.patch.object(model.anomaly_map_generator, "forward", lambda patches, _: patches):
            print(f"{name}: {1000 * statistics.median(seconds(call, each) for each in singles):.1f} ms to search")


@torch.no_grad()
def compare(loaded, train, test, is_cnn, timed):
    preprocess = uncropped(loaded.preprocess, SIZE)
    train, images = (torch.stack([*map(preprocess, x)]).split(BATCH) for x in (train, [row[1] for row in test]))
    outputs = measure_ours(loaded, train, images, test, is_cnn, timed)
    for peer in peers(is_cnn):
        measure_peer(*peer, *outputs, test, timed)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", choices=["resnet18.a1_in1k", "facebook/dinov2-small"], required=True)
    parser.add_argument("--paste", action="store_true")
    options = parser.parse_args()
    data = (pasted if options.paste else read_layout)(options.folder)
    compare(load_model(options.model), *data, options.model.startswith("resnet"), timed=not options.paste)


if __name__ == "__main__":
    main()
