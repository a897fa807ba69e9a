"""A scorer fitted on five CIFAR-10 classes, saved, loaded and taught the other five, against one fit on all ten.

    python bench/updating.py DATA --cache CACHE --models resnet18 --seeds 0 1 2

Each seed holds 1,000 of CIFAR-10's 5,000 training images out to measure on, and draws the first five classes. OOD is
CIFAR-100's training set. The scorers get no val, and run on the cached activations.
"""

import tempfile
from pathlib import Path

import numpy as np
import torch
from backbones import Backbone, parser_for
from tables import print_table
from torch import Tensor, nn

import trajkern
from trajkern.core.sampling import split_by_label


class Replay(nn.Module):
    """This model takes cached states and features side by side, and gives each state again as a layer's output."""

    def __init__(self, acts: trajkern.Activations) -> None:
        super().__init__()
        self.widths = [part.shape[1] for part in (*acts.states, acts.features)]
        self.blocks = nn.ModuleList(nn.Identity() for _ in acts.states)

    def forward(self, rows: Tensor) -> Tensor:
        *states, features = rows.split(self.widths, 1)
        for block, state in zip(self.blocks, states, strict=True):
            block(state.clone())
        return features.clone()


def side_by_side(acts: trajkern.Activations) -> Tensor:
    return torch.cat([*acts.states, acts.features], 1).float()


def measure(known: trajkern.Activations, unknown: Tensor, seed: int, path: Path) -> list[list[float]]:
    model, rows, labels = Replay(known), side_by_side(known), known.labels
    train, test = map(torch.tensor, split_by_label(labels, 1000, seed))
    is_first = torch.isin(labels[train], torch.randperm(10, generator=torch.Generator().manual_seed(seed))[:5])

    def fitted(index: Tensor) -> trajkern.Scorer:
        layers = [f"blocks.{block}" for block in range(len(model.blocks))]
        return trajkern.Scorer(model, layers=layers, seed=seed).fit([(rows[index], labels[index])])

    def taught(parts: int) -> trajkern.Scorer:
        scorer = trajkern.Scorer.load(path, model)
        for index in train[~is_first].chunk(parts):
            scorer.partial_fit([(rows[index], labels[index])])
        return scorer

    def figures(scorer: trajkern.Scorer) -> list[float]:
        out = scorer(rows[test])
        auroc = trajkern.metrics.auroc(out.score, scorer(unknown).score)
        sizes = []
        for updatable in (True, False):
            scorer.save(path.with_name("size"), updatable=updatable)
            sizes.append(path.with_name("size").stat().st_size / 1e6)
        shares = auroc, (out.label == labels[test]).float().mean(), out.is_ood.float().mean()
        return [*(100 * float(share) for share in shares), *sizes]

    fitted(train[is_first]).save(path)
    return [figures(scorer) for scorer in (fitted(train), taught(1), taught(10))]


def main() -> None:
    options, table = parser_for(__doc__).parse_args(), []
    for name in options.models:
        known, unknown = (Backbone(name, options)[f"{data}_train"] for data in ("cifar10", "cifar100"))
        with tempfile.TemporaryDirectory() as folder:
            results = [measure(known, side_by_side(unknown), seed, Path(folder, "five")) for seed in options.seeds]
        ways = "One fit on ten classes", "Five, then five", "Five, then five in ten calls"
        table += [[name, way, *(f"{x:.1f}" for x in row)] for way, row in zip(ways, np.mean(results, 0), strict=True)]
    columns = ["Model", "Fit", "AUROC", "Accuracy", "False alarms at 5%", "File, MB", "With updatable=False"]
    print_table("Updating, in percent", columns, table)


if __name__ == "__main__":
    main()
