"""How often the report's group holds the truly best detectors, and its intervals the true AUROC, in a simulation.

python bench/report_coverage.py
"""

import argparse
from typing import NamedTuple

import numpy as np
from scipy import stats
from tables import print_table

from trajkern.study.report import resampling


class Case(NamedTuple):
    """Normal scores on one ID and two OOD sets. All detectors are truly equal, unless the first has a `lead`."""

    name: str
    detectors: int = 10
    images: int = 100
    auroc: float = 85
    seeds: int = 1
    seed_deviation: float = 0  # of the distance between the ID and the OOD scores, in their deviations
    lead: float = 0
    rare: float = 0  # the share of OOD images that half of the detectors get quite wrong, at the same AUROC


CASES = (
    Case("2 equal detectors", 2),
    Case("10 equal"),
    Case("50 equal", 50),
    Case("50 equal, 30 images", 50, 30),
    Case("2 equal, 1,000 images", 2, 1000),
    Case("50 equal, 1,000 images", 50, 1000),
    Case("10 equal at AUROC 99", auroc=99),
    Case("The same; five fail on 1% of OOD, and are nearly perfect otherwise", auroc=99, rare=0.0099),
    Case("Two such", 2, auroc=99, rare=0.0099),
    Case("10 equal, 3 seeds that change nothing", seeds=3),
    Case("2 equal, 1,000 images, 3 seeds 2 points apart", 2, 1000, seeds=3, seed_deviation=0.12),
    Case("10 equal, the same", 10, 1000, seeds=3, seed_deviation=0.12),
    Case("50 equal, the same", 50, 1000, seeds=3, seed_deviation=0.12),
    Case("One of 10 leads by 8 points", lead=8),
    Case("One of 10 leads by 3 points, 1,000 images", images=1000, lead=3),
)


def trial(case: Case, random: np.random.Generator) -> list[float]:
    truth = case.auroc + case.lead * (np.arange(case.detectors) == 0)
    rare = case.rare * (np.arange(case.detectors) % 2)
    distances = stats.norm.ppf(truth / 100 / (1 - rare)) * np.sqrt(2 + case.seed_deviation**2)
    shared, own = random.normal(size=(3, case.images, 1)), random.normal(size=(3, case.images, case.detectors))
    scores = np.sqrt(0.7) * shared + np.sqrt(0.3) * own
    scores[1:] += 100 * (random.random((2, case.images, 1)) < rare)
    placed = np.zeros((case.seeds, 3, case.images, case.detectors))
    for seed, detector in np.ndindex(case.seeds, case.detectors):
        inside = scores[0, :, detector] + distances[detector] + random.normal(0, case.seed_deviation)
        for ood in (1, 2):
            on_id, placed[seed, ood, :, detector] = resampling.placements(inside, scores[ood, :, detector])
            placed[seed, 0, :, detector] += on_id / 2
    by_seed = placed[:, 0].mean(1)
    means = by_seed.mean(0)
    error = np.vstack([resampling.image_error(placed.mean(0), [1, 0.5, 0.5]), resampling.seed_error(by_seed - means)])
    kept = resampling.resampled_p(means, error) > resampling.LEVEL
    covered = np.abs(means - truth) <= resampling.NORMAL_QUANTILE * np.linalg.norm(error, axis=0)
    return [100 * kept[truth == truth.max()].all(), 100 * (kept.sum() == 1), 100 * covered.mean()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trials", type=int, default=500)
    trials, random = parser.parse_args().trials, np.random.default_rng(0)
    rows = [[case.name, *np.mean([trial(case, random) for _ in range(trials)], 0)] for case in CASES]
    print_table("Percent of trials", ["Case", "Holds all the best", "Names one", "Interval covers"], rows)


if __name__ == "__main__":
    main()
