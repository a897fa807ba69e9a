"""Defines OpenOOD's four benchmarks and MVTec AD's layout, and lists the detectors of the training-effects paper."""

import shlex
from pathlib import Path
from typing import Any, Literal

Benchmark = Literal["cifar10", "cifar100", "imagenet200", "imagenet"]

PAPER_DETECTORS = [
    *("msp", "mls", "ebo", "odin", "tempscale", "klm", "gen", "mds", "rmds", "knn", "she"),
    *("vim", "ash", "react", "dice", "scale", "nnguide", "fdbd", "gram", "ats", "gradnorm"),
]

_CIFAR = {"images": "images_classic", "val": "tin", "far": ("mnist", "svhn", "texture", "places365")}
_IMAGENET = {
    "images": "images_largescale",
    "val": "openimage_o",
    "near": ("ssb_hard", "ninco"),
    "far": ("inaturalist", "textures", "openimage_o"),
    "preprocess": {"resize": 256, "crop": 224},
}
_BENCHMARKS: dict[str, dict[str, Any]] = {
    "cifar10": {
        **_CIFAR,
        "near": ("cifar100", "tin"),
        "preprocess": {"resize": 32, "mean": (0.4914, 0.4822, 0.4465), "std": (0.2470, 0.2435, 0.2616)},
    },
    "cifar100": {
        **_CIFAR,
        "near": ("cifar10", "tin"),
        "preprocess": {"resize": 32, "mean": (0.5071, 0.4867, 0.4408), "std": (0.2675, 0.2565, 0.2761)},
    },
    "imagenet200": _IMAGENET,
    "imagenet": _IMAGENET,
}


_DOWNLOAD_NAMES = {
    "cifar10": "cifar-10",
    "cifar100": "cifar-10 cifar-100",  # the script's list for CIFAR-100 lacks MNIST
    "imagenet200": "imagenet-200",
    "imagenet": "imagenet-1k",
}
_MVTEC_ADVICE = """\
MVTec AD is at https://www.mvtec.com/company/research/datasets/mvtec-ad. Unpack it, and name one product's folder:
  train/good/000.png
  test/good/000.png
  test/DEFECT/000.png
  ground_truth/DEFECT/000_mask.png"""


def data_advice(benchmark: Benchmark | None, root: Path) -> str:
    """Says where to get the data of one of OpenOOD's benchmarks, or for None of MVTec AD, and how to lay it out."""
    if benchmark is None:
        return _MVTEC_ADVICE
    sets, root = openood_sets(benchmark, Path()), root.absolute()
    listed = [*sets["id"].values(), sets["ood_val"], *sets["ood"]]
    lines = [
        f"To get OpenOOD's {benchmark} benchmark, clone https://github.com/Jingkang50/OpenOOD and run there:",
        "  pip install gdown",
        f"  python scripts/download/download.py --contents datasets --datasets {_DOWNLOAD_NAMES[benchmark]} "
        f"--save_dir {shlex.quote(str(root))}",
        f"The study expects these lists in {root}, each of lines 'path label', and the images under the folder named:",
        *(f"  {each['imglist']}, for {each['root']}/" for each in listed),
    ]
    if benchmark.startswith("imagenet"):
        lines.append(
            "ImageNet's training images come from https://image-net.org, and go in images_largescale/imagenet_1k/train"
        )
    return "\n".join(lines)


def openood_sets(benchmark: Benchmark, root: Path) -> dict[str, Any]:
    """Returns the keys of a study that describe `benchmark`, whose files are in OpenOOD's data folder `root`."""
    preset = _BENCHMARKS[benchmark]

    def listed(split: str, name: str) -> dict[str, Path]:
        images = "images_classic" if name == "textures" else preset["images"]
        return {"imglist": root / "benchmark_imglist" / benchmark / f"{split}_{name}.txt", "root": root / images}

    return {
        "id": {split: listed(split, benchmark) for split in ("train", "val", "test")},
        "ood_val": listed("val", preset["val"]),
        "ood": [
            {"name": name, "category": category, **listed("test", name)}
            for category in ("near", "far")
            for name in preset[category]
        ],
        "preprocess": preset["preprocess"],
    }


def mvtec_sets(folder: Path, relative_to: Path) -> dict[str, Any]:
    """Returns the keys of a study of one product in MVTec AD's layout. Each kind of defect is an OOD set."""
    tests = relative_to / folder.expanduser() / "test"
    if not (tests / "good").is_dir():
        raise ValueError(f"{folder} must be one product's folder, but it has no test/good.\n{_MVTEC_ADVICE}")
    kinds = sorted(path.name for path in tests.iterdir() if path.is_dir() and not path.name.startswith("."))
    return {
        "id": {"train": folder / "train" / "good", "test": folder / "test" / "good"},
        "ood": [
            {"name": kind, "category": "near", "path": folder / "test" / kind, "masks": folder / "ground_truth" / kind}
            for kind in kinds
            if kind != "good"
        ],
        "detectors": ["patches"],
    }
