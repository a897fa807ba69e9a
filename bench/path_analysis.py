"""The four measurements and the continuity test, on both CIFARs' training images.

python bench/path_analysis.py DATA --cache CACHE --bf16 --plot docs/pictures/profiles.png
"""

from pathlib import Path
from statistics import fmean

from backbones import Backbone, parser_for
from tables import print_table

from trajkern import analysis
from trajkern.analysis.plots import CONDITIONS


def r2_values(result: analysis.Continuity) -> list[float]:
    return [*(getattr(result, field) for field in CONDITIONS), *result.by_distance[1:]]


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--plot", type=Path, help="draw the measurements on CIFAR-10 in this image file")
    options = parser.parse_args()
    backbones = [Backbone(name, options) for name in options.models]
    if options.plot:
        profiles = {backbone.name: analysis.profile(backbone["cifar10_train"]) for backbone in backbones}
        analysis.plot_profiles(profiles).savefig(options.plot)

    columns = {}
    for backbone in backbones:
        for data in ("cifar10", "cifar100"):
            runs = [r2_values(analysis.continuity(backbone[f"{data}_train"], seed=seed)) for seed in options.seeds]
            columns[f"{backbone.name}, {data}"] = [f"{fmean(values):.3f}" for values in zip(*runs, strict=True)]
    conditions = [*CONDITIONS.values(), *(f"{distance} blocks ahead" for distance in (2, 3, 4))]
    print_table("Held-out R²", ["Condition", *columns], zip(conditions, *columns.values(), strict=True))


if __name__ == "__main__":
    main()
