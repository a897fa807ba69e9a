"""The embeddings suite: vectors alone, with a third of the classes held out as near OOD.

    python bench/embedding_suite.py DATA --cache CACHE --seeds 10 11 12

DATA also holds clinc150.csv (`split`, `label`, `text`), grocery.zip and textures.zip. A seed picks the classes, and
those under 10 were used to develop `default`. Far OOD is CLINC150's out-of-scope test set for the sentences, and
textures and photographs for the groceries.
"""

import csv
from argparse import Namespace
from collections.abc import Iterator

import numpy as np
import torch
from backbones import Backbone, parser_for
from leads import print_leads, results
from safetensors.torch import load_file
from tables import Row

import trajkern
from trajkern import Activations

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
SINGLES = ("knn", "mds", "mdspp", "rmds", "rmdspp")
"""These are all the detectors that read only features."""


def embed(texts: list[str]) -> torch.Tensor:
    """Returns the mean of each text's tokens at unit length, as the encoder's authors define its vectors."""
    from transformers import AutoModel, AutoTokenizer

    tokenizer, model = AutoTokenizer.from_pretrained(ENCODER), AutoModel.from_pretrained(ENCODER).eval()
    order, sums = torch.tensor([len(text) for text in texts]).argsort(), []
    with torch.no_grad():
        for rows in order.split(64):
            batch = tokenizer([texts[row] for row in rows], padding=True, return_tensors="pt")
            sums.append((model(**batch).last_hidden_state * batch["attention_mask"][..., None]).sum(1))
    return torch.nn.functional.normalize(torch.cat(sums))[order.argsort()]


def clinc(options: Namespace) -> list[Activations]:
    with (options.data / "clinc150.csv").open(encoding="utf-8") as file:
        table = list(csv.DictReader(file))
    if not (path := options.cache / "minilm-clinc150.safetensors").exists():
        options.cache.mkdir(parents=True, exist_ok=True)
        trajkern.storage.write_tensors(path, {"vectors": embed([row["text"] for row in table])})
    rows = Activations(load_file(path)["vectors"], labels=[row["label"] for row in table])
    return [rows[np.array([row["split"] == split for row in table])] for split in ("train", "test", "oos_test")]


def grocery(backbone: Backbone) -> list[Activations]:
    sets = (backbone[name] for name in ("grocery/train", "grocery/test", "textures/", "pacs/photo"))
    return [Activations(acts.features, labels=acts.labels) for acts in sets]


def run(seeds: list[int], train: Activations, test: Activations, *far: Activations) -> Iterator[Row]:
    classes = np.unique(np.asarray(train.labels))
    for seed in seeds:
        known = np.random.default_rng(seed).permutation(classes)[: 2 * len(classes) // 3]
        fitted, inside = (np.isin(np.asarray(acts.labels), known) for acts in (train, test))
        outside = {"near": [test[~inside]], "far": list(far)}
        yield from results(("default", *SINGLES), train[fitted], test[inside], outside, seed=seed)


def main() -> None:
    parser = parser_for(__doc__)
    parser.set_defaults(seeds=[10])
    options = parser.parse_args()
    print_leads("MiniLM on CLINC150", list(run(options.seeds, *clinc(options))), SINGLES)
    rows = [row for name in options.models for row in run(options.seeds, *grocery(Backbone(name, options)))]
    print_leads("Final features of the grocery set", rows, SINGLES)


if __name__ == "__main__":
    main()
