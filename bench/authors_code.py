"""Compares the per-sample scores of five recent detectors with those of their authors' code, on random features.

python bench/authors_code.py FOLDER

FOLDER holds clones of the repositories that docs/methods/agreement.md names. Their code is run.
"""

import argparse
import ast
import warnings
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import trajkern
from trajkern import Activations

WIDTH, CLASSES = 128, 100
torch.manual_seed(0)
FC = nn.Linear(WIDTH, CLASSES).requires_grad_(False)


def sample(count: int, strength: float) -> Activations:
    labels = torch.arange(count) % CLASSES
    features = (strength * FC.weight[labels] + torch.randn(count, WIDTH)).relu()
    return Activations(features, FC(features), labels=labels)


TRAIN, TEST = sample(1000, 20), Activations.concatenate([sample(100, 20), sample(100, 2)])
MODEL = nn.ModuleDict({"fc": FC})


def definitions(path: Path, **names: Any) -> Any:
    """Runs only a file's functions and classes, as its imports reach for data sets and other packages."""
    tree = ast.parse(path.read_text("utf-8"))
    tree.body = [node for node in tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    names |= {"torch": torch, "np": np, "F": nn.functional, "nn": nn, "tqdm": lambda items, **_: items}
    exec("from __future__ import annotations\n" + ast.unparse(tree).replace("@torch.jit.script", ""), names)
    return SimpleNamespace(**names)


def fitted(name: str, **settings: Any) -> Any:
    return trajkern.create_detector(name, **settings).fit(TRAIN, head=(FC.weight, FC.bias))


def report(label: str, detector: Any, theirs: Tensor | np.ndarray) -> None:
    expected = torch.as_tensor(theirs)
    print(f"{label:<20}{float((detector.score(TEST) - expected).abs().max() / expected.abs().max()):.0e}")


def cadref(folder: Path) -> None:
    model = SimpleNamespace(eval=lambda: None, get_feature=lambda features: (FC(features), features))
    rows = [TRAIN.features[TRAIN.logits.argmax(1) == number] for number in range(CLASSES)]
    code = definitions(folder / "ood_methods/CADRef.py", get_linear_layer_mapping=lambda *_: FC)
    for ours, name in {"energy": "Energy", "mls": "MaxLogit", "msp": "MSP", "gen": "GEN"}.items():
        theirs = code.CADRef(model, SimpleNamespace(logit_method=name, model=None, ind_dataset=None), "cpu")
        theirs.set_state(*theirs.get_state(rows, [FC(each) for each in rows]))
        report(f"cadref {ours}", fitted("cadref", logit_score=ours), theirs.eval([(TEST.features, None)]))
    theirs = definitions(folder / "ood_methods/CARef.py").CARef(model, None, "cpu")
    theirs.set_state(theirs.get_mean_feature(rows))
    report("cadref none", fitted("cadref", logit_score="none"), theirs.eval([(TEST.features, None)]))


def actsub(folder: Path) -> None:
    folder /= "actsub_openood/openood"
    scale = definitions(folder / "networks/scale_net.py").scale
    code = definitions(folder / "postprocessors/actsub_postprocessor.py", BasePostprocessor=object)
    decisive, rest = code.subspace_transforms(FC.weight, code.find_c_idx(FC.weight, TRAIN.features))
    energies = code.actsub_dec(TEST.features, FC, decisive, scale, 95)
    likeness = code.actsub_insig(TEST.features, rest, TRAIN.features @ rest.T, False)
    report("actsub", fitted("actsub", fraction=1), energies * likeness**2)


def ora(folder: Path) -> None:
    means = torch.stack([TRAIN.features[TRAIN.labels == number].mean(0) for number in range(CLASSES)])
    score = definitions(folder / "util/ood_methods.py").ora_score
    report("ora", fitted("ora"), score(MODEL, [(TEST.features, TEST.logits)], CLASSES, means, "cpu"))


def kernel_pca(folder: Path) -> None:
    """Runs the middle of their script, whose random numbers are replaced by ours."""
    script = (folder / "CoP_CoRP_ImgNet.py").read_text("utf-8")
    script = script[script.index("normalizer =") : script.index("all_results =")]
    for method, share in {"CoP": 0.9, "CoRP": 0.5}.items():
        ours = fitted("kernel-pca", variant=method.lower(), explained=share, fourier_features=512)
        frequencies, phases = (each.numpy() for each in ours.axes.waves or torch.zeros(2, 1))
        random = SimpleNamespace(
            normal=lambda size, x=frequencies: x.T / 6**0.5, rand=lambda _, x=phases: x / 2 / np.pi
        )
        names = {
            "np": SimpleNamespace(**vars(np) | {"random": random}),
            "args": SimpleNamespace(method=method, exp_var_ratio=share, gamma=3, M=512, out_datasets=[]),
            "feat_log": TRAIN.features.double().numpy(),
            "feat_log_val": TEST.features.double().numpy(),
            "print": lambda *_: None,
        }
        exec(script, names)
        report(f"kernel-pca {method.lower()}", ours, names["scores_in"])


def weiper(folder: Path) -> None:
    """Gives their functions our perturbed heads, which their postprocessor would draw afresh for each batch."""
    ours, heads = fitted("weiper"), nn.Linear(WIDTH, 100 * CLASSES).requires_grad_(False)
    heads.weight.data, heads.bias.data = torch.cat(ours.histograms.weights), FC.bias.repeat(100)
    score = definitions(
        folder / "Weiper/OpenOOD/openood/postprocessors/weiper_kldiv/utils.py"
    ).calculate_WeiPerKLDiv_score
    options = {"smoothing": 40, "smoothing_perturbed": 15, "lambda_1": 2.5, "lambda_2": 0.25, "perturbed_fc": heads}
    options["train_min_max"] = [values.aminmax() for values in (TRAIN.features, heads(TRAIN.features))]
    typical = score(MODEL, TRAIN.features, **options)[:2]
    report("weiper", ours, score(MODEL, TEST.features, train_densities=typical, **options))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    warnings.simplefilter("ignore")
    print("The largest difference, as a share of the largest score:")
    cadref(folder / "CADRef")
    actsub(folder / "actsub")
    ora(folder / "ORA-OOD-Detection-with-Relative-Angles")
    kernel_pca(folder / "ood-kernel-pca")
    weiper(folder / "weiper")


if __name__ == "__main__":
    main()
