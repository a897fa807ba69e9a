"""The main job through the CUDA kernels, with a trained model and real images. Pass -s to see the figures."""

from collections import Counter

import numpy as np
import pytest
import torch
from resnet20 import ResNet20
from safetensors.torch import load_file
from shared_data import DATA, needs_data

import trajkern
from trajkern.ops.backend import VARIABLE

pytestmark = [
    pytest.mark.gpu,
    needs_data,
    pytest.mark.filterwarnings("error:.*fallback:RuntimeWarning"),
    # A rehearsal builds no CPU kernels. The CPU's fallback is exact too.
    pytest.mark.filterwarnings("ignore:trajkern runs on its slow torch fallback, because this copy"),
]

LAUNCHERS = ("Knn", "Mahalanobis", "LinearSurprise")
MEAN, DEVIATION = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])
BATCH = 16  # small enough for the fused surprise kernel


def resnet(device):
    model = ResNet20()
    model.load_state_dict(load_file(DATA / "cifar10_resnet20.safetensors"))
    return model.eval().to(device)


def sample(name, count):
    """Normalised images and their labels, evenly spaced through the set."""
    with np.load(DATA / f"{name}.npz") as arrays:
        rows = np.linspace(0, len(arrays["labels"]) - 1, min(count, len(arrays["labels"]))).astype(int)
        pixels, labels = torch.from_numpy(arrays["images"][rows]), torch.from_numpy(arrays["labels"][rows])
    return ((pixels / 255 - MEAN) / DEVIATION).permute(0, 3, 1, 2).contiguous(), labels


def answers(scorer, images):
    outputs = [scorer(batch) for batch in images.split(BATCH)]
    return {name: torch.cat([getattr(out, name) for out in outputs]).cpu() for name in ("label", "score", "is_ood")}


@pytest.fixture
def launcher_calls(monkeypatch):
    from trajkern.ops import _cuda

    calls = Counter()

    def counted(name, run):
        return lambda *args, **kwargs: calls.update([name]) or run(*args, **kwargs)

    for name in LAUNCHERS:
        launcher = getattr(_cuda, name)
        for method in [method for method in dir(launcher) if method.startswith("run")]:
            monkeypatch.setattr(launcher, method, counted(name, getattr(launcher, method)))
    return calls


@pytest.fixture(autouse=True)
def _kernels_in_float32(monkeypatch):
    monkeypatch.setenv(VARIABLE, "cuda")  # a kernel that cannot run is then an error
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.mark.parametrize(("fitted", "scored"), [(500, 32), pytest.param(5000, 1000, marks=pytest.mark.slow)])
def test_a_saved_scorer_gives_the_cpus_verdicts(fitted, scored, launcher_calls, tmp_path):
    train = list(zip(*(part.split(100) for part in sample("cifar10_train", fitted)), strict=True))
    sets = {name: sample(f"{name}_test", scored) for name in ("cifar10", "cifar100", "textures32")}
    images, sizes = torch.cat([pixels for pixels, _ in sets.values()]), [len(labels) for _, labels in sets.values()]
    path = tmp_path / "scorer.safetensors"

    trajkern.Scorer(resnet("cuda")).fit(train, progress=False).save(path)
    loaded = trajkern.Scorer.load(path, resnet("cuda"))
    launcher_calls.clear()
    on_gpu = answers(loaded, images)
    assert min(launcher_calls[name] for name in LAUNCHERS) >= len(images.split(BATCH)), launcher_calls

    calls = launcher_calls.copy()
    on_cpu = answers(trajkern.Scorer.load(path, resnet("cpu")), images)
    fitted_on_cpu = answers(trajkern.Scorer(resnet("cpu")).fit(train, progress=False), images)
    assert launcher_calls == calls

    flagged = {name: float(part.float().mean()) for name, part in zip(sets, on_gpu["is_ood"].split(sizes), strict=True)}
    accuracy = float((on_gpu["label"][: sizes[0]] == sets["cifar10"][1]).float().mean())
    print(f"\n{len(images)} images, launcher calls {dict(calls)}, accuracy {accuracy:.3f}, flagged {flagged}")
    for name, other in (("the same file on the CPU", on_cpu), ("a fit on the CPU", fitted_on_cpu)):
        verdicts, gap = (on_gpu["is_ood"] != other["is_ood"]).sum(), (on_gpu["score"] - other["score"]).abs().max()
        print(f"against {name}: {verdicts} verdicts differ, and scores by at most {gap:.1e}")

    assert torch.equal(on_gpu["is_ood"], on_cpu["is_ood"])
    assert torch.equal(on_gpu["label"], on_cpu["label"])
    torch.testing.assert_close(on_gpu["score"], on_cpu["score"], rtol=1e-3, atol=1e-3)
    assert (on_gpu["is_ood"] == fitted_on_cpu["is_ood"]).float().mean() > 0.97
    assert accuracy > 0.75
    assert flagged["cifar10"] < 0.2 < flagged["cifar100"] < flagged["textures32"]
