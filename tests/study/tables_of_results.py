import numpy as np
import pandas as pd

CATEGORIES = ["near", "near", "far", "far", "far", "extreme", "extreme", "synthetic"]


def results(models=4, detectors=5, datasets=8, seed=0):
    random = np.random.default_rng(seed)
    m, d, s = np.indices((models, detectors, datasets)).reshape(3, -1)
    auroc = 70 + random.normal(0, 2, (models, detectors))[m, d] + 0.5 * d + s + random.normal(0, 2, len(m))
    names = {"model": [f"m{i}" for i in m], "detector": [f"d{i}" for i in d], "dataset": [f"s{i}" for i in s]}
    measures = {name: random.uniform(5, 90, models)[m] for name in ("accuracy", "ece")}
    extras = {"training": np.array(["odd", "even"])[m % 2], "id_split": "id-0", "ood_split": names["dataset"]}
    return pd.DataFrame(names | {"category": np.array(CATEGORIES)[s], "auroc": auroc.clip(0, 100)} | measures | extras)
