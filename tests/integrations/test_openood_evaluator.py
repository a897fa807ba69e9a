"""The adapter under OpenOOD's own Evaluator, beside its postprocessors. docs/reference/integrations.md installs it."""

from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from synthetic_paths import assert_close
from tiny_net import images, wide_net
from torch import nn

import trajkern

pytestmark = [
    pytest.mark.skipif(find_spec("openood") is None, reason="OpenOOD is not installed"),
    pytest.mark.filterwarnings("ignore::trajkern.errors.SmallDataWarning"),
]

OOD_SETS = ["cifar100", "tin", "mnist", "svhn", "texture", "places365"]
ADASCALE = {"percentile": [60, 95], "k1": 5, "k2": 1, "lmbda": 10, "o": 0.05}


class OpenOodNet(nn.Module):
    """The network, with the special methods that OpenOOD's postprocessors call and the adapter does not."""

    feature_size = 200

    def __init__(self):
        super().__init__()
        self.net = wide_net()

    def forward(self, x, return_feature=False, return_feature_list=False):
        features = self.net.blocks(self.net.stem(x)).mean((2, 3))
        return (self.net.head(features), features) if return_feature else self.net.head(features)

    def get_fc_layer(self):
        return self.net.head


def preprocess(image):
    return (torch.from_numpy(np.array(image)).permute(2, 0, 1) - 100.0) / 40


@pytest.fixture(scope="module")
def data_root(tmp_path_factory):
    """OpenOOD's CIFAR-10 benchmark in its layout, with small made-up images."""
    root = tmp_path_factory.mktemp("openood")
    (lists := root / "benchmark_imglist/cifar10").mkdir(parents=True)
    names = ["train_cifar10", "val_cifar10", "test_cifar10", "test_cifar10c", "val_tin"]
    for seed, name in enumerate([*names, *(f"test_{name}" for name in OOD_SETS)]):
        dataset = name.partition("_")[2]
        (root / "images_classic" / dataset).mkdir(parents=True, exist_ok=True)
        pixels, labels = images(120 if "train" in name else 40, seed)
        if dataset in OOD_SETS:
            pixels, labels = pixels + 0.3 * pixels.roll(1, 0), torch.full_like(labels, -1)
        files = [f"{dataset}/{name}{row}.png" for row in range(len(pixels))]
        for file, array in zip(files, (40 * pixels + 100).clamp(0, 255).byte().permute(0, 2, 3, 1), strict=True):
            Image.fromarray(array.numpy()).save(root / "images_classic" / file)
        (lists / f"{name}.txt").write_text("".join(map("{} {}\n".format, files, labels.tolist())))
    return root


@pytest.fixture
def evaluator(data_root, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "cuda", lambda self, *args, **kwargs: self)
    monkeypatch.setattr("gdown.download", lambda *args, **kwargs: pytest.fail("OpenOOD wants to download"))
    api, options = import_module("openood.evaluation_api"), {"preprocessor": preprocess, "num_workers": 0}
    return lambda net, postprocessor: api.Evaluator(
        net, "cifar10", str(data_root), postprocessor=postprocessor, batch_size=32, **options
    )


def adapter(name, **settings):
    return import_module("trajkern.integrations.openood").OpenOodPostprocessor(name, **settings)


def scores_of(evaluator):
    """The ID test set's scores, and each OOD set's."""
    ood = evaluator.scores["ood"]["near"] | evaluator.scores["ood"]["far"]
    return [evaluator.scores["id"]["test"][1], *(ood[name][1] for name in OOD_SETS)]


@pytest.mark.parametrize(
    ("name", "settings", "peer", "arguments", "wrapper"),
    [
        ("ebo", {}, "ebo.EBO", {"temperature": 1}, None),
        ("knn", {"k": 5}, "knn.KNN", {"K": 5}, None),
        ("scale", {"percentile": 85}, "scale.Scale", {"percentile": 85}, "scale_net.ScaleNet"),
        ("adascale", {"percentiles": (60, 95)}, "adascale.AdaScale", ADASCALE, "adascale_net.AdaScaleANet"),
        (
            "adascale",
            {"percentiles": (60, 95), "variant": "l"},
            "adascale.AdaScale",
            ADASCALE,
            "adascale_net.AdaScaleLNet",
        ),
    ],
    ids=["ebo", "knn", "scale", "adascale-a", "adascale-l"],
)
def test_scores_and_metrics_equal_openoods_own(name, settings, peer, arguments, wrapper, evaluator):
    # By name, the Evaluator would download the postprocessor's configuration, which the package does not include.
    config = SimpleNamespace(postprocessor_args=SimpleNamespace(**arguments), postprocessor_sweep={})
    module, prefix = peer.split(".")
    postprocessor_class = getattr(
        import_module(f"openood.postprocessors.{module}_postprocessor"), f"{prefix}Postprocessor"
    )
    postprocessor, net = postprocessor_class(SimpleNamespace(postprocessor=config)), OpenOodNet()
    postprocessor.APS_mode = False
    if wrapper:
        module, class_name = wrapper.split(".")
        net = getattr(import_module(f"openood.networks.{module}"), class_name)(net)
    theirs, ours = evaluator(net, postprocessor), evaluator(wide_net(), adapter(name, **settings))
    postprocessor.set_hyperparam(list(arguments.values()))

    expected, table = theirs.eval_ood(progress=False), ours.eval_ood(progress=False)
    assert_close(torch.from_numpy(np.concatenate(scores_of(ours))), np.concatenate(scores_of(theirs)), 1e-5)
    np.testing.assert_allclose(table, expected, atol=0.01)


@pytest.mark.parametrize("name", ["default", "knn+trajectory", "gen"])
def test_its_table_has_our_metrics_of_our_scores(name, evaluator):
    ours = evaluator(wide_net(), adapter(name))
    table, (on_id, *on_ood) = ours.eval_ood(progress=False), scores_of(ours)
    for dataset, scores in zip(OOD_SETS, on_ood, strict=True):
        metrics = trajkern.metrics.evaluate(on_id, scores)
        expected = [metrics.fpr95_ood_positive, metrics.auroc, metrics.aupr_in, metrics.aupr_out]
        assert table.loc[dataset, ["FPR@95", "AUROC", "AUPR_IN", "AUPR_OUT"]].tolist() == pytest.approx(
            [100 * value for value in expected]
        )
    assert ours.eval_ood(fsood=True, progress=False).shape == table.shape
