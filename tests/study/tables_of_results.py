from dataclasses import asdict
from itertools import product

import numpy as np
import pandas as pd

from trajkern import metrics

CATEGORIES = ["near", "near", "far", "far", "far", "extreme", "extreme", "synthetic"]


def results(models=4, detectors=5, datasets=8, seed=0):
    random = np.random.default_rng(seed)
    m, d, s = np.indices((models, detectors, datasets)).reshape(3, -1)
    auroc = 70 + random.normal(0, 2, (models, detectors))[m, d] + 0.5 * d + s + random.normal(0, 2, len(m))
    names = {"model": [f"m{i}" for i in m], "detector": [f"d{i}" for i in d], "dataset": [f"s{i}" for i in s]}
    measures = {name: random.uniform(5, 90, models)[m] for name in ("accuracy", "ece")}
    extras = {"training": np.array(["odd", "even"])[m % 2], "id_split": "id-0", "ood_split": names["dataset"]}
    return pd.DataFrame(names | {"category": np.array(CATEGORIES)[s], "auroc": auroc.clip(0, 100)} | measures | extras)


def scored(folder, distances, models=1, seeds=1, images=100, datasets=3, seed=0, own=0.5, seed_deviation=0.0):
    """Writes normal scores as a study does, with ID and OOD `distances` apart, and returns their table."""
    random, rows = np.random.default_rng(seed), []
    shared = np.sqrt(1 - own**2) * random.normal(size=(1 + datasets, images))
    for model, (detector, distance) in product(range(models), distances.items()):
        inside, *outsides = shared + own * random.normal(size=shared.shape)
        for number in range(seeds):
            on_id, name = inside + distance + random.normal(0, seed_deviation), f"{len(rows)}.npz"
            np.savez(folder / name, id=on_id, **{f"ood/s{n}": each for n, each in enumerate(outsides)})
            for n, on_ood in enumerate(outsides):
                row = {"model": f"m{model}", "detector": detector, "dataset": f"s{n}", "category": CATEGORIES[n]}
                row |= {key: 100 * value for key, value in asdict(metrics.evaluate(on_id, on_ood)).items()}
                rows.append(row | {"accuracy": 70.0 + model, "seed": number, "scores": name})
    return pd.DataFrame(rows)
