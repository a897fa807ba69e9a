"""The sizes of the GPU benchmarks: those of the targets, and tiny ones for a rehearsal on the emulator."""

from typing import Any, NamedTuple


class Sizes(NamedTuple):
    bank_rows: int
    width: int
    classes: int
    gaussian_rows: int
    ks: dict[str, int]
    batches: dict[str, int]
    """The benchmarks name a k or a batch by its key, so that both sets of sizes run the same cases."""
    calls: int
    """The most calls that are queued before the host waits."""
    predictor: dict[str, int]
    linear_predictor: dict[str, int]
    resnet_options: dict[str, Any]
    scorer_options: dict[str, int]
    image_size: int
    training_images: int


FULL = Sizes(
    bank_rows=1_281_167,
    width=2048,
    classes=1000,
    gaussian_rows=20_000,
    ks={"k50": 50, "k1000": 1000},
    batches={f"b{batch}": batch for batch in (1, 4, 8, 16, 32, 128, 256, 1024)},
    calls=50,
    predictor={"layers": 12, "width": 768, "hidden": 512},
    linear_predictor={"layers": 16, "width": 256},
    resnet_options={},
    scorer_options={},
    image_size=224,
    training_images=20_480,
)
TINY = Sizes(
    bank_rows=600,
    width=32,
    classes=4,
    gaussian_rows=500,
    ks={"k50": 5, "k1000": 20},
    batches={"b1": 1, "b4": 3, "b8": 4, "b16": 5, "b32": 6, "b128": 7, "b256": 8, "b1024": 9},
    calls=1,
    predictor={"layers": 3, "width": 24, "hidden": 16},
    linear_predictor={"layers": 3, "width": 24},
    resnet_options={"channels": (4, 4, 8, 8)},
    scorer_options={"width": 16, "hidden": 16},
    image_size=32,
    training_images=256,
)
