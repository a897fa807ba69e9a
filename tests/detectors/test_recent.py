"""CORE, CADRef, ActSub, ORA, kernel PCA and WeiPer against plain float64 formulas, and where those break."""

import numpy as np
import pytest
import torch
from scipy.ndimage import uniform_filter1d
from scipy.stats import entropy
from sklearn.decomposition import PCA
from sklearn.metrics.pairwise import rbf_kernel
from synthetic_paths import assert_close, classified, create, head, pieces
from torch.nn.functional import cosine_similarity, linear, normalize

import trajkern
from trajkern import Activations
from trajkern.detectors.framework import chunks
from trajkern.detectors.methods import weiper
from trajkern.errors import SmallDataWarning, TooLittleDataError, UnsuitableDataWarning

SIZES = {"widths": (4, 60), "classes": 12}
HEAD = head(60, 12)
W, B = (part.double() for part in HEAD)
# The classes differ in size, so that the mean of their means is not the mean of the rows.
TRAIN = Activations.concatenate([classified(300, 0, **SIZES), classified(480, 3, **SIZES)[::12]])
TEST = Activations.concatenate([classified(20, 1, **SIZES), classified(20, 2, ood=True, **SIZES)])
H, Z, ROWS, LOGITS = (tensor.double() for acts in (TEST, TRAIN) for tensor in (acts.features, acts.logits))


@pytest.fixture(autouse=True)
def several_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_ROWS", 128)


def fitted(name, train=TRAIN, head=HEAD, **settings):
    return create(name, **settings).fit(train, head=head)


def shifted(acts, offset):
    return acts.replace(logits=acts.logits + offset)


def test_core():
    correct = LOGITS.argmax(1) == TRAIN.labels
    assert not correct.all()

    def residual(h, c):
        return h - (h @ W[c]) / (W[c] @ W[c]) * W[c]

    means = [torch.stack([residual(h, c) for h in ROWS[correct & (TRAIN.labels == c)]]).mean(0) for c in range(12)]

    def terms(rows, logits):
        cosines = [cosine_similarity(residual(h, c), means[c], 0) for h, c in zip(rows, logits.argmax(1), strict=True)]
        return torch.stack([logits.logsumexp(1), torch.stack(cosines)], 1)

    usual = terms(ROWS[correct], LOGITS[correct])
    assert_close(fitted("core").score(TEST), ((terms(H, Z) - usual.mean(0)) / usual.std(0)).mean(1), 1e-5)


def test_core_without_correct_rows():
    with pytest.warns(SmallDataWarning, match="1 classes have no correctly classified row"):
        detector = fitted(
            "core", TRAIN.replace(labels=TRAIN.labels.where(LOGITS.argmax(1) != 3, 4).index_fill(0, torch.tensor(0), 3))
        )
    lacking = Z.argmax(1)[:20] == 3
    assert detector.score(TEST[:20])[lacking].max() < detector.score(TEST[:20])[~lacking].min()
    with pytest.warns(SmallDataWarning, match="every row as its predicted class"):
        detector = fitted("core", TRAIN.replace(labels=LOGITS.argmin(1)))
    assert torch.equal(detector.score(TEST), fitted("core", TRAIN.replace(labels=LOGITS.argmax(1))).score(TEST))


LOGIT_SCORES = {
    "energy": lambda z: z.logsumexp(1),
    "mls": lambda z: z.amax(1),
    "msp": lambda z: z.softmax(1).amax(1),
    "gen": lambda z: 1 / ((p := z.softmax(1).topk(10).values) * (1 - p)).pow(0.1).sum(1),
}


@pytest.mark.parametrize("name", [*LOGIT_SCORES, "none"])
def test_cadref(name):
    errors = (H - torch.stack([ROWS[LOGITS.argmax(1) == c].mean(0) for c in Z.argmax(1)])) / H.abs().sum(1, True)
    expected = -errors.abs().sum(1)
    if name != "none":
        signed, score = errors * W[Z.argmax(1)].sign(), LOGIT_SCORES[name]
        expected = -(signed.relu().sum(1) / score(Z) + (-signed).relu().sum(1) / score(LOGITS).mean())
    assert_close(fitted("cadref", logit_score=name).score(TEST), expected, 1e-5)


def test_cadref_never_rewards_a_negative_energy():
    detector = fitted("cadref")
    scores = torch.stack([detector.score(shifted(TEST, -offset)) for offset in (0, 2, 4, 8, 100)])
    assert (scores.diff(dim=0) <= 0).all()
    with pytest.warns(UnsuitableDataWarning, match="% of the training rows is below 0"):
        fitted("cadref", shifted(TRAIN, -float(LOGITS.logsumexp(1).quantile(0.1))))
    with pytest.warns(UnsuitableDataWarning, match="scores CARef"):
        detector = fitted("cadref", shifted(TRAIN, -100))
    assert torch.equal(detector.score(TEST), fitted("cadref", logit_score="none").score(TEST))


def test_cadref_passes_over_a_class_that_is_never_predicted():
    detector = fitted("cadref", TRAIN[LOGITS.argmax(1) < 10], logit_score="none")
    assert (Z.argmax(1) >= 10).any()
    without = TEST.replace(logits=TEST.logits.index_fill(1, torch.tensor([10, 11]), -50))
    assert torch.equal(detector.score(TEST), detector.score(without))


@pytest.mark.parametrize("name", ["core", "cadref"])
def test_logits_of_another_head_are_refused(name):
    with pytest.raises(ValueError, match="head gives 5 logits, but these activations have 12"):
        fitted(name, head=head(60, 5))


@pytest.mark.parametrize("reduction", ["max", "mean"])
def test_ora(reduction):
    centre = torch.stack([ROWS[TRAIN.labels == c].mean(0) for c in range(12)]).mean(0)
    angles = torch.zeros(len(H), 12, dtype=torch.float64)
    for row, (h, z) in enumerate(zip(H, Z, strict=True)):
        for c in {*range(12)} - {int(z.argmax())}:
            normal = W[z.argmax()] - W[c]
            on_boundary = h - (z.max() - z[c]) / (normal @ normal) * normal
            angles[row, c] = cosine_similarity(h - centre, on_boundary - centre, 0).acos() / torch.pi
    expected = angles.amax(1) if reduction == "max" else angles.mean(1)
    assert_close(fitted("ora", reduction=reduction).score(TEST), expected, 1e-5)


def test_ora_learns_in_parts_and_is_0_at_the_centre():
    whole = fitted("ora")
    in_parts = fitted("ora", TRAIN[TRAIN.labels > 4]).partial_fit(TRAIN[TRAIN.labels <= 4], head=HEAD)
    assert_close(in_parts.score(TEST), whole.score(TEST), 1e-5)
    assert whole.score(Activations(whole.centre[None])) == 0


@pytest.mark.parametrize(
    ("variant", "explained", "share"), [("cop", None, 0.99), ("cop", 0.6, 0.6), ("corp", None, 0.5)]
)
def test_kernel_pca(variant, explained, share):
    detector = fitted("kernel-pca", variant=variant, explained=explained, fourier_features=200)
    train, test = normalize(ROWS), normalize(H)
    if variant == "corp":
        frequencies, phases = (part.double() for part in detector.axes.waves)
        train, test = (0.1 * (rows @ frequencies + phases).cos() for rows in (train, test))
    pca = PCA(share, svd_solver="full").fit(train.numpy())
    errors = test.numpy() - pca.inverse_transform(pca.transform(test.numpy()))
    assert_close(detector.score(TEST), -np.linalg.norm(errors, axis=1), 1e-5)


def test_the_fourier_features_approximate_the_gaussian_kernel():
    frequencies, phases = fitted("kernel-pca", variant="corp", gamma=1.5, fourier_features=600).axes.waves
    mapped = (2 / 600) ** 0.5 * (normalize(H) @ frequencies.double() + phases).cos()
    assert np.abs((mapped @ mapped.T).numpy() - rbf_kernel(normalize(H), gamma=1.5)).mean() < 0.05


def test_kernel_pca_always_leaves_an_error():
    with pytest.warns(SmallDataWarning, match="at most 3 axes"):
        detector = fitted("kernel-pca", TRAIN[:5])
    assert detector.score(TRAIN[:5]).min() < -0.01


@pytest.mark.parametrize(("percentile", "exponent", "k"), [(95, 2, None), (85, 0.5, 1)])
def test_actsub(percentile, exponent, k):
    # With as many classes as features, the lengths balance well inside the head's rank.
    weight, bias = (part.double() for part in head(60, 60))
    axes = torch.linalg.svd(weight).Vh
    projections = [axes[:count].T @ axes[:count] for count in range(60)]
    best = min(projections, key=lambda p: ((ROWS @ p).norm(dim=1).mean() - (ROWS - ROWS @ p).norm(dim=1).mean()).abs())
    assert 5 < best.trace() < 55
    decisive = H @ best
    ratio = decisive.sum(1, True) / decisive.topk(60 - round(0.6 * percentile)).values.sum(1, True)
    cosines = (normalize(H - decisive) @ normalize(ROWS - ROWS @ best).T).topk(k or 10).values.mean(1)
    expected = linear(decisive * ratio.exp(), weight, bias).logsumexp(1) * (-(1 - cosines).log()) ** exponent
    detector = fitted("actsub", head=head(60, 60), percentile=percentile, exponent=exponent, k=k, fraction=1)
    assert_close(detector.score(TEST), expected)


def test_actsubs_limits():
    twice = (HEAD[0][:1].repeat(2, 1), HEAD[1][:2])
    assert fitted("actsub", head=twice).subspaces.basis.shape == (60, 1)
    assert len(fitted("actsub").subspaces.op) == len(TRAIN) // 10
    assert fitted("actsub", k=1, fraction=1).score(TRAIN).isfinite().all()  # cosines of 1
    unlike = fitted("actsub", TRAIN[::12], fraction=1, exponent=0.5).score(Activations(-TRAIN.features[:1]))
    assert unlike == 0  # cosines below 0
    with pytest.raises(TooLittleDataError, match="more than the 34 rows"):
        fitted("actsub", k=35)
    with pytest.warns(UnsuitableDataWarning, match="energies are negative"):
        fitted("actsub", head=(HEAD[0], HEAD[1] - 1000))


@pytest.mark.parametrize("smoothing", [(40, 15), (1, 4)])
def test_weiper(smoothing, monkeypatch):
    monkeypatch.setattr(weiper, "_LOGITS_AT_ONCE", 100)
    detector = fitted("weiper", heads=30, smoothing=smoothing)
    weights = torch.cat(detector.histograms.weights).double().view(30, 12, 60)
    torch.testing.assert_close((weights - W).norm(dim=2), 2.4 * W.norm(dim=1).expand(30, 12), rtol=1e-5, atol=0)
    assert (weights.mean(0) - W).norm() < 1.2 * 2.4 * W.norm() / 30**0.5  # the heads' noise is independent

    def divergence(train, test, width, added):
        limits = float(train.min()), float(train.max())
        typical = np.histogram(train.numpy(), 100, limits)[0] / train.numel() + added
        own = np.stack([np.histogram(row, 100, limits)[0] / len(row) for row in test.numpy()])
        own = uniform_filter1d(own, width, mode="nearest", origin=width % 2 - 1) + added
        return entropy(own, typical, axis=1) + entropy(typical, own, axis=1)

    test = torch.cat([H, 3 * H[:5] - 1])  # with entries beyond the training range
    usual, logits = (torch.einsum("nd,rcd->nrc", rows, weights) + B for rows in (ROWS, test))
    expected = (
        0.25 * logits.softmax(2).amax(2).mean(1).numpy()
        - divergence(ROWS, test, smoothing[0], 0.01)
        - 2.5 * divergence(usual, logits.flatten(1), smoothing[1], 0.025)
    )
    scores = detector.score(Activations(test))
    assert_close(scores, expected, 1e-3)  # a logit at a bin's edge can fall on either side
    assert np.median(np.abs(scores.numpy() - expected)) < 1e-5
    assert_close(torch.cat([detector.score(one) for one in pieces(Activations(test), 1)]), scores, 1e-6)


@pytest.mark.parametrize(
    ("name", "settings"), [("weiper", {}), ("actsub", {}), ("kernel-pca", {"variant": "corp", "fourier_features": 50})]
)
def test_the_seed_decides_the_random_part_and_a_file_keeps_it(name, settings, tmp_path):
    first, second = (create(name, **settings).fit(TRAIN, head=HEAD, seed=seed).score(TEST) for seed in (0, 1))
    assert not torch.allclose(first, second)
    scorer = trajkern.Scorer(None, create(name, **settings)).fit([(TRAIN.features, TRAIN.labels)], progress=False)
    scorer.save(tmp_path / "scorer")
    assert torch.equal(trajkern.Scorer.load(tmp_path / "scorer")(TEST.features).score, scorer(TEST.features).score)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("cadref", {"logit_score": "ebo"}, "one of 'energy'"),
        ("ora", {"reduction": "sum"}, "one of 'max'"),
        ("kernel-pca", {"explained": 99}, "share below 1"),
        ("kernel-pca", {"variant": "rbf"}, "one of 'cop'"),
        ("actsub", {"percentile": 0.95}, "in percent"),
        ("actsub", {"fraction": 10}, "at most 1"),
        ("weiper", {"smoothing": 4}, "two numbers"),
        ("weiper", {"heads": 0}, "heads must be a positive"),
    ],
)
def test_bad_settings(name, settings, message):
    with pytest.raises(ValueError, match=message):
        create(name, **settings)
