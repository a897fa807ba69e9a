"""What `trajkern.audit` and cleanlab's Datalab find of planted faults, on the same features and with default settings.

    python bench/audit_quality.py DATA --cache CACHE

DATA also holds cifar10_resnet20.safetensors. A report on a row that was not planted counts as false, though the data
sets have faults of their own. A stray has no right label, so reports on its label do not count.
"""

import contextlib
import io
import warnings

import numpy as np
from backbones import parser_for
from plantings import DEVELOPMENT, FRESH, REPORTED, Planting, plant
from tables import print_table

import trajkern

CASES = {"development": DEVELOPMENT, "held-out": REPORTED, "fresh": FRESH}
KINDS = {"outlier": "Strays", "near_duplicate": "Duplicates", "label": "Wrong labels"}


def by_datalab(features: np.ndarray, labels: np.ndarray) -> list[np.ndarray]:
    from cleanlab import Datalab

    with contextlib.redirect_stdout(io.StringIO()):
        lab = Datalab({"y": labels}, label_name="y", verbosity=0)
        lab.find_issues(features=features, issue_types={kind: {} for kind in KINDS})
    return [lab.get_issues()[f"is_{kind}_issue"].to_numpy() for kind in KINDS]


def by_trajkern(features: np.ndarray, labels: np.ndarray) -> list[np.ndarray]:
    found = trajkern.audit(features, labels)
    is_duplicate = found.duplicate_of >= 0
    is_duplicate[found.duplicate_of[is_duplicate]] = True
    return [found.is_outlier.numpy(), is_duplicate.numpy(), found.is_mislabelled.numpy()]


def counts(planting: Planting) -> np.ndarray:
    """Returns, for each kind of fault, the number planted, and then each tool's true and false reports."""
    _, inverse, sizes = np.unique(planting.source, return_inverse=True, return_counts=True)
    truths = [planting.is_stray, sizes[inverse] > 1, planting.labels != planting.truth]
    columns = [[truth.sum() for truth in truths]]
    for tool in (by_trajkern, by_datalab):
        flags = tool(planting.features, planting.labels)
        flags[2] = flags[2] & ~planting.is_stray
        columns.append([(each & truth).sum() for each, truth in zip(flags, truths, strict=True)])
        columns.append([(each & ~truth).sum() for each, truth in zip(flags, truths, strict=True)])
    return np.array(columns).T


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--cases", choices=CASES, default="held-out", help="the constants were chosen on development")
    parser.set_defaults(seeds=range(30, 36))
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    cases = CASES[options.cases]
    names = [f"{case.model}, {case.rows:,} of {case.inside}" for case in cases]
    totals = [sum(counts(plant(case, options, seed)) for seed in options.seeds) for case in cases]
    header = ["Case", "Planted", "Found", "False", "Datalab found", "Datalab false"]
    for kind, title in enumerate(KINDS.values()):
        lines = [[name, *total[kind]] for name, total in zip([*names, "All"], [*totals, sum(totals)], strict=True)]
        print_table(f"{title}, summed over {len(options.seeds)} seeds", header, lines)


if __name__ == "__main__":
    main()
