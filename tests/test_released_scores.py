"""Fitting gives the scores that it gave in the last release, for every detector and every way to fit one.

`python tests/test_released_scores.py FILE` records them in FILE, or compares them with FILE bit for bit if it exists.
Equal bits need the same machine, so the test allows for rounding.
"""

import sys
import warnings
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import trajkern

sys.path += [str(Path(__file__).with_name(folder)) for folder in ("detectors", "scorer")]  # when run as a script

from synthetic_paths import assert_close, classified, head, pieces, with_readings
from synthetic_paths import create as create_quick
from tiny_net import TinyNet, batches, images, outliers

RECORD = Path(__file__).with_name("released_scores.safetensors")
PIXELS = torch.cat([images(6, seed=2)[0], outliers(2) / 4])
NAMES = ["yew", "oak", "elm"]

pytestmark = pytest.mark.filterwarnings("ignore::trajkern.errors.SmallDataWarning")


def create(name):
    """The released `default` is the one that an MLP's settings select."""
    return create_quick(name, **{"hidden": 32, "epochs": 3} if name == "default" else {})


def on_activations(name, with_val):
    detector = create(name)
    train, val, test = (with_readings(classified(n, seed), detector.readings) for seed, n in enumerate([320, 80, 8]))
    return detector.fit(pieces(train, 70), val if with_val else None, head(), seed=1, progress=False).score(test)


def in_a_scorer(name, outputs, with_val, **options):
    scorer = trajkern.Scorer(TinyNet(outputs), create(name), seed=2, **options)
    names = None if outputs else NAMES
    scorer.fit(iter(batches(300, names=names)), iter(batches(90, 1, names)) if with_val else None, progress=False)
    return torch.cat([scorer(PIXELS).score.double(), torch.tensor([scorer.calibration_size / 100])])


def tuned(name):
    model = TinyNet(0)
    result = trajkern.tune(name, batches(200), batches(60, 1), [outliers(40) / 4], model=model, progress=False)
    return result.best.score(trajkern.extract(model, [PIXELS], head=result.head, readings=result.best.readings))


def path_classifier():
    classifier = trajkern.PathClassifier(seed=3).fit(classified(320, 0), progress=False)
    return classifier.predict_proba(classified(4, 1, ood=True)).flatten()


def cases():
    released = [*trajkern.list_detectors(), "mdspp+trajectory", "dice+react+knn"]
    yield from ((f"{name} on activations", partial(on_activations, name, True)) for name in released)
    yield from ((f"{name} without val", partial(on_activations, name, False)) for name in released)
    yield from ((f"{name} in a scorer", partial(in_a_scorer, name, 0, False)) for name in released)
    for name in ("default", "odin", "adascale", "vim", "msp", "knn"):
        yield f"{name} in a scorer with val", partial(in_a_scorer, name, 5, True, fit_head=False)
    yield "ebo on a path head", partial(in_a_scorer, "ebo", 0, True, fit_head="path")
    yield from ((f"{name} tuned", partial(tuned, name)) for name in ("react", "odin", "knn"))
    yield "path classifier", path_classifier


CASES = dict(cases())


@pytest.mark.parametrize("case", load_file(RECORD) if RECORD.exists() else ())
def test_the_scores_are_as_released(case):
    assert_close(CASES[case](), load_file(RECORD)[case], 5e-3)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    scores, path = {case: run().contiguous() for case, run in CASES.items()}, Path(sys.argv[1])
    if not path.exists():
        save_file(scores, path)
    gaps = {case: (scores[case] - old).abs().max() / old.abs().max() for case, old in load_file(path).items()}
    sys.exit("\n".join(f"{case}: off by {gap:.1e}" for case, gap in gaps.items() if gap != 0) or None)
