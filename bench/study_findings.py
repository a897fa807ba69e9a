"""A study's variance shares and ranks on the paper's detectors alone, beside the paper's.

python bench/study_findings.py results/results.csv --plot docs/recipes.png
"""

import argparse
from pathlib import Path

from tables import print_table

from trajkern.study import read_results, statistics
from trajkern.study.config.presets import PAPER_DETECTORS
from trajkern.study.report import figures

PAPER_SHARES = {
    "model": 9.69,
    "method": 7.08,
    "category": 34.22,
    "model × method": 21.05,
    "model × category": 3.39,
    "method × category": 5.30,
    "model × method × category": 8.66,
    "residual": 10.62,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("--plot", type=Path, help="draw every detector's AUROC in this image file")
    options = parser.parse_args()
    results = read_results(options.results)
    if options.plot:
        figures.distributions(results, statistics.baseline_of(results)).savefig(options.plot, dpi=90)

    papers = results[results["detector"].isin(PAPER_DETECTORS)]
    anova = statistics.anova(papers)
    lines = [[name, anova["share"][name], f"{anova['p'][name]:.3f}", share] for name, share in PAPER_SHARES.items()]
    print_table("Variance shares", ["Effect", "Share", "p", "Paper"], lines)
    title = "Mean ranks; Friedman's χ² = {:.1f}, p = {:.1e}".format(*statistics.friedman(papers))
    print_table(title, ["Detector", "Rank", "Low", "High", "AUROC"], statistics.mean_ranks(papers).itertuples())
    correlations = statistics.correlations(papers).query("scope in ('overall', 'baseline')")
    print(f"\n{correlations.to_string(index=False, float_format='%.2f')}")


if __name__ == "__main__":
    main()
