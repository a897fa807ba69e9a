"""pytorch-ood's own detectors on cached activations, set up to compute what ours do. The benchmark uses them too."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from pytorch_ood import detector as peer


class Peer(NamedTuple):
    build: Callable
    reads: str  # the suffix of its fit_ and predict_ methods
    settings: dict
    to_ours: Callable = lambda scores, train: -scores
    wide: bool = False  # it gets float64 logits, as it would round float32 ones by adding 10,000

    def fit(self, train):
        detector = self.build()
        if detector.requires_fit:
            getattr(detector, f"fit_{self.reads}")(self._inputs(train), train.labels)
        return lambda acts: self.to_ours(getattr(detector, self._predict)(self._inputs(acts)).detach(), train)

    @property
    def _predict(self):
        return f"predict_{self.reads}" if self.reads else "predict"

    def _inputs(self, acts):
        logits = acts.logits.double() if self.wide else acts.logits
        fields = {"logits": logits, "feature_maps": acts.features[:, :, None, None], "structured": acts.states}
        return fields.get(self.reads, acts.features)


def peers(weight, bias, dim, k):
    head = torch.nn.Linear(*weight.shape[::-1])
    head.weight.data, head.bias.data = weight, bias
    on_maps, classes = torch.nn.Sequential(torch.nn.Flatten(), head), len(weight)
    random = torch.Generator().manual_seed(0)
    weights, texts = 0.5 + torch.randn(classes, generator=random), torch.randn(weight.shape, generator=random)
    return {
        "entropy": Peer(lambda: peer.Entropy(None), "logits", {}),
        "weighted-ebo": Peer(lambda: peer.WeightedEBO(None, weights), "logits", {"weights": weights}),
        "mcm": Peer(lambda: peer.MCM(None, texts, 0.5), "features", {"text_embeddings": texts, "temperature": 0.5}),
        "gmm": Peer(lambda: peer.GMM(None), "features", {}),
        "lts": Peer(lambda: peer.LTS(None, head), "features", {}),
        "pnml": Peer(lambda: peer.PNML(None, head), "features", {}),
        "vra": Peer(lambda: peer.VRA(None, on_maps), "feature_maps", {}),
        "openmax": Peer(lambda: peer.OpenMax(None), "logits", {}, wide=True),
        "multi-mds": Peer(
            lambda: peer.MultiMahalanobis([head], [1, 0.5]),
            "structured",
            {"block_weights": [1, 0.5]},
            lambda scores, train: -2 * len(train) * scores,
        ),
        "msp": Peer(lambda: peer.MaxSoftmax(None), "logits", {}),
        "mls": Peer(lambda: peer.MaxLogit(None), "logits", {}),
        "ebo": Peer(lambda: peer.EnergyBased(None), "logits", {}),
        "tempscale": Peer(
            lambda: peer.TemperatureScaling(None), "logits", {}, lambda scores, _: None
        ),  # it stops early
        "klm": Peer(lambda: peer.KLMatching(None), "logits", {}),
        "gen": Peer(lambda: peer.GEN(None, M=100), "logits", {}, lambda scores, _: -min(100, classes) * scores),
        "mds": Peer(lambda: peer.Mahalanobis(None), "features", {}, lambda scores, train: -2 * len(train) * scores),
        "rmds": Peer(lambda: peer.RMD(None), "features", {}, lambda scores, train: -len(train) * scores),
        "knn": Peer(lambda: peer.KNN(None, k), "features", {"k": k}, lambda scores, _: -scores.square()),
        "she": Peer(lambda: peer.SHE(None, head), "features", {}),
        "vim": Peer(lambda: peer.ViM(None, dim, weight, bias), "features", {"dim": dim}),
        **{
            f"ash {variant}": Peer(
                lambda v=variant: peer.ASH(None, on_maps, f"ash-{v}", 0.9), "feature_maps", {"variant": variant}
            )
            for variant in "bps"
        },
        "react": Peer(lambda: peer.ReAct(None, on_maps), "feature_maps", {}),
        "dice": Peer(lambda: peer.DICE(None, weight, bias, 0.9), "features", {}),
        "scale": Peer(lambda: peer.SCALE(None, on_maps, 0.85), "feature_maps", {}),
        "nnguide": Peer(lambda: peer.NNGuide(None, head, k), "features", {"k": k, "fraction": 1}),
        "fdbd": Peer(lambda: peer.fDBD(None, head), "features", {}, lambda scores, _: -(classes - 1) * scores),
        "nci": Peer(lambda: peer.NCI(None, head, 1e-4), "features", {}),
        "gradnorm": Peer(lambda: peer.GradNorm(head, lambda name: name == "weight"), "", {}, lambda s, _: -classes * s),
    }
