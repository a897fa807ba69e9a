"""Every detector through `Scorer` on real images: fit, save, load, score and export.

    python bench/real_images.py FLOWERS OTHER --model resnet18.a1_in1k

FLOWERS has `train` and `test` folders of class folders. Its first nine classes are ID, and the other test images are
near OOD. Every third image of the folder OTHER is far OOD.
"""

import argparse
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory

import onnxruntime
import torch
from torch import Tensor, nn

import trajkern
from trajkern.data import ImageBatch, ImageBatches, find_images
from trajkern.errors import ExportError
from trajkern.models import load_model

ID_CLASSES = 9
DETECTORS = [*trajkern.list_detectors(), "gram+trajectory"]


def export_error(scorer: trajkern.Scorer, images: Tensor, folder: Path) -> str:
    """onnxruntime's largest difference from the scorer, as a share of the largest score."""
    try:
        scorer.export_onnx(images, folder / "scorer.onnx")
    except ExportError:
        return "refused"
    (exported,) = onnxruntime.InferenceSession(folder / "scorer.onnx").run(["score"], {"images": images.numpy()})
    scores = scorer(images).score
    return f"{(torch.from_numpy(exported) - scores).abs().max() / scores.abs().max():.0e}"


def measure(model: nn.Module, name: str, sets: dict[str, list[ImageBatch]], folder: Path) -> list[str]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trajkern.Scorer(model, name).fit(sets["train"], progress=False).save(folder / "scorer.safetensors")
    scorer = trajkern.Scorer.load(folder / "scorer.safetensors", model)
    inside, near, far = (
        torch.cat([scorer(batch.inputs).score for batch in sets[key]]) for key in ("id", "near", "far")
    )
    if not torch.cat([inside, near, far]).isfinite().all():
        raise ValueError(f"{name} gave a score that is not finite")
    aurocs = [f"{100 * trajkern.metrics.evaluate(inside, outside).auroc:.1f}" for outside in (near, far)]
    mixed = torch.cat([sets[key][0].inputs[:4] for key in ("id", "near", "far")])
    return [*aurocs, export_error(scorer, mixed, folder), ", ".join({each.category.__name__ for each in caught})]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("flowers", type=Path)
    parser.add_argument("other", type=Path)
    parser.add_argument("--model", required=True)
    parser.add_argument("--detectors", nargs="+", default=DETECTORS)
    options = parser.parse_args()

    loaded = load_model(options.model)
    train, test = find_images(options.flowers / "train"), find_images(options.flowers / "test")
    known = sorted(set(train.folders))[:ID_CLASSES]
    sets = {"far": list(ImageBatches(find_images(options.other).paths[::3], loaded.preprocess, batch_size=8))}
    for key, files, is_known in (("train", train, True), ("id", test, True), ("near", test, False)):
        rows = [row for row in zip(files.paths, files.folders, strict=True) if (row[1] in known) == is_known]
        paths, labels = zip(*rows, strict=True)
        sets[key] = list(ImageBatches(paths, loaded.preprocess, labels, batch_size=8))

    print(f"| Detector | Near AUROC | Far AUROC | ONNX error | Warnings |\n{'|---' * 5}|")
    for name in options.detectors:
        with TemporaryDirectory() as folder:
            print(f"| `{name}` | {' | '.join(measure(loaded.model, name, sets, Path(folder)))} |", flush=True)


if __name__ == "__main__":
    main()
