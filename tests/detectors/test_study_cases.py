"""Inputs on which other libraries' versions of the study's detectors failed."""

import numpy as np
import pytest
import torch
from synthetic_paths import assert_close, classified, create, head, pieces, with_readings

import trajkern
from trajkern import Activations
from trajkern.errors import MissingInputError, SmallDataWarning, TooLittleDataError, UnsuitableDataWarning

TRAIN, VAL, TEST, HEAD = classified(400, 0), classified(80, 1), classified(40, 2), head()


@pytest.mark.parametrize("name", ["msp", "gen", "klm", "ebo", "mls"])
def test_extreme_logits(name):
    logits = Activations(logits=torch.tensor([[1000.0, 0, 0], [0, 1000, 0], [-1000, 0, 0], [0, 0, 0]]))
    assert create(name).fit(logits, logits[:2]).score(logits).isfinite().all()


def test_gen_keeps_the_top_term_of_a_confident_row():
    logits = Activations(logits=torch.tensor([[200.0, 0]]))
    assert create("gen", gamma=0.01).fit(logits).score(logits).item() == pytest.approx(-2 * np.exp(-2))


def test_vim_tells_large_logits_apart():
    """Both queries lie in the principal subspace, so only their logits can part them."""
    axes = torch.tensor([9.0, 8, 2, 1]).diag()
    detector = create("vim", dim=2).fit(Activations(torch.cat([axes, -axes])), head=(torch.eye(2, 4), None))
    scores = detector.score(Activations(torch.tensor([[150.0, 0, 0, 0], [300, 0, 0, 0]])))
    assert scores.tolist() == pytest.approx([150, 300])


@pytest.mark.parametrize(("decades", "size"), [(1, 1), (3, 1), (5, 1), (1, 1e-21), (1, 1e18)])
def test_vim_finds_the_subspace_that_float64_finds(decades, size):
    generator = torch.Generator().manual_seed(0)
    rotation = torch.linalg.qr(torch.randn(12, 12, generator=generator)).Q
    rows = size * (torch.randn(3000, 12, generator=generator) * torch.logspace(0, -decades, 12)) @ rotation
    detector = create("vim", dim=9).fit(Activations(rows), head=(torch.eye(2, 12) / size, None))
    least = torch.linalg.eigh(rows.double().T @ rows.double()).eigenvectors[:, :3]
    torch.testing.assert_close(detector.basis @ detector.basis.T, (least @ least.T).float(), rtol=0, atol=1e-3)


def test_vim_ignores_the_rounding_of_a_head_whose_rows_sum_to_zero():
    weight = HEAD[0].double() - HEAD[0].double().mean(0)
    detector = create("vim", dim=5).fit(TRAIN, head=(weight, HEAD[1]))
    assert_close(detector.axes.origin, -weight.pinverse(1e-10) @ HEAD[1].double())


def test_react_takes_more_values_than_torch_quantile():
    acts = Activations(torch.rand(8300, 2048, generator=torch.Generator().manual_seed(0)))
    detector = create("react").fit(acts, acts, (torch.ones(2, 2048), None))
    assert detector.threshold == pytest.approx(np.percentile(acts.features, 90), abs=1e-6)
    assert_close(detector.score(acts), acts.features.clamp_max(detector.threshold).sum(1) + np.log(2), 1e-5)


@pytest.mark.parametrize(
    ("name", "setting", "message"), [("vim", {"dim": 20}, "from 256 to 10"), ("nnguide", {"k": 5}, "from 100 to 4")]
)
def test_a_default_shrinks_but_a_given_value_raises(name, setting, message):
    with pytest.warns(SmallDataWarning, match=message):
        create(name).fit(TRAIN, head=HEAD)
    with pytest.raises(TooLittleDataError, match="is more than"):
        create(name, **setting).fit(TRAIN, head=HEAD)


@pytest.mark.parametrize("name", ["ash", "scale"])
def test_a_percentile_that_keeps_nothing(name):
    with pytest.raises(TooLittleDataError, match="keeps none of the 20"):
        create(name, percentile=99).fit(TRAIN, head=HEAD)


@pytest.mark.parametrize("fraction", [0.01, 0.05, 0.3, 0.77])
def test_nnguides_bank_covers_a_class_sorted_list(fraction):
    train = TRAIN[TRAIN.labels.argsort(stable=True)][80:]  # the first class is now rare
    train = train.replace(features=torch.eye(4)[train.labels])
    rows = create("nnguide", k=1, fraction=fraction * 1.25).fit(pieces(train, 33)).bank.op.rows
    assert len(rows) == round(400 * fraction)
    assert rows[:, :4].argmax(1).unique().tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("name", ["ash", "scale"])
def test_signed_features_warn_and_still_score(name):
    signed = TRAIN.replace(features=TRAIN.features - 4)
    with pytest.warns(UnsuitableDataWarning, match=f"{name} presumes features that are not negative"):
        assert create(name).fit(signed, head=HEAD).score(signed).isfinite().all()


@pytest.mark.parametrize(("name", "settings"), [("vim", {"dim": 5}), ("nnguide", {"k": 2}), ("ats", {})])
def test_negative_logits_warn(name, settings):
    detector = create(name, **settings)
    train = with_readings(TRAIN.replace(logits=TRAIN.logits - 50), detector.readings)
    with pytest.warns(UnsuitableDataWarning, match="negative"):
        detector.fit(train, head=(HEAD[0], HEAD[1] - 50))


def test_ash_breaks_ties_by_index_and_leaves_its_input():
    acts = Activations(torch.tensor([[0.0, 0, 6, 0, 0, 0]]))
    weight = torch.tensor([[1.0, 10, 100, 1000, 1e4, 1e5]])
    assert create("ash", percentile=50).fit(acts, head=(weight, None)).score(acts) == 222
    assert acts.features.tolist() == [[0, 0, 6, 0, 0, 0]]


def test_she_without_a_correct_row_or_without_any():
    train = Activations(torch.tensor([[1.0, 0], [0, 2]]), torch.tensor([[1.0, 0, 0], [1, 0, 0]]), labels=[0, 1])
    with pytest.warns(SmallDataWarning, match="1 classes have no correctly classified"):
        detector = create("she").fit(train)
    assert detector.score(
        Activations(torch.ones(3, 2), torch.tensor([[1.0, 0, 0], [0, 1, 0], [0, 1, 9]]))
    ).tolist() == [1, 2, 2]


def test_gram_uses_the_likeliest_class_that_it_has_bounds_for():
    readings = create("gram").readings
    train, val, test = (with_readings(acts, readings) for acts in (TRAIN, VAL, TEST))
    wider = [
        a.replace(logits=torch.cat([a.logits[:, :1] * 0 - 99, a.logits], 1), labels=a.labels + 1)
        for a in (train, val, test)
    ]
    detector = create("gram").fit(*wider[:2])
    assert_close(detector.score(wider[2]), create("gram").fit(train, val).score(test))
    wider[2].logits[:, 0] = 99
    assert detector.score(wider[2]).isfinite().all()


@pytest.mark.parametrize(("shift", "cause"), [(0, "every val row"), (1, "no better than chance")])
def test_tempscale_without_an_optimum(shift, cause):
    val = VAL.replace(labels=(VAL.logits.argmax(1) + shift) % 4)
    with pytest.warns(SmallDataWarning, match=cause):
        assert create("tempscale").fit(TRAIN, val).fitted_temperature == 1


@pytest.mark.parametrize("scale", [1e-4, 1e4])
def test_tempscale_converges_from_far(scale):
    near, far = (create("tempscale").fit(TRAIN, VAL.replace(logits=VAL.logits * by)) for by in (1, scale))
    assert far.fitted_temperature == pytest.approx(scale * near.fitted_temperature, rel=1e-4)


def test_a_given_temperature_needs_no_val():
    assert create("tempscale", temperature=2).inputs == {"logits"}


@pytest.mark.parametrize("name", ["gram", "ats"])
def test_pooled_states_stand_in_for_maps_with_a_warning(name):
    with pytest.warns(UnsuitableDataWarning, match="pooled states"):
        pooled = create(name).fit(TRAIN, VAL)
    train, val, test = (with_readings(acts, create(name).readings) for acts in (TRAIN, VAL, TEST))
    assert torch.equal(pooled.score(test), pooled.score(TEST))
    with pytest.raises(MissingInputError, match=r"readings=detector\.readings"):
        pooled.fit(train, val).score(TEST)
    with pytest.raises(MissingInputError, match="no states"):
        create(name).fit(TRAIN.replace(states=None), VAL)


def test_a_detector_that_learns_nothing_leaves_the_stream():
    stream = iter(100 * [TRAIN])
    trajkern.fit_together([create("msp"), create("react")], stream, VAL, HEAD)
    assert len(list(stream)) > 90


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("ebo", {"temperature": 0}, "above 0"),
        ("tempscale", {"temperature": -1}, "above 0"),
        ("gen", {"top_m": 1.5}, "positive integer"),
        ("react", {"percentile": 0.9}, "in percent"),
        ("dice", {"percentile": 101}, "in percent"),
        ("ash", {"variant": "x"}, "one of 'b', 'p', 's'"),
        ("she", {"metric": "l1"}, "one of"),
        ("nnguide", {"fraction": 2}, "at most 1"),
        ("odin", {"std": (1, 0)}, "std must be above 0"),
        ("odin", {"epsilon": -1}, "not be negative"),
        ("adascale", {"percentiles": (90, 80)}, "a lower and an upper"),
        ("adascale", {"percentiles": 80}, "a lower and an upper"),
        ("fdbd", {"distance_as_normalizer": "no"}, "one of True, False"),
    ],
)
def test_bad_settings(name, settings, message):
    with pytest.raises(ValueError, match=message):
        create(name, **settings)


def test_a_head_with_a_nan():
    with pytest.raises(ValueError, match="head has a NaN"):
        create("dice").fit(TRAIN, head=(HEAD[0], HEAD[1] * torch.nan))


def test_nnguides_bank_is_random_whatever_the_order_and_the_batches():
    rows = torch.eye(10)[torch.arange(20_000) % 10]
    train = Activations(rows, rows)
    banks = [create("nnguide").fit(train, seed=seed).bank.op.rows for seed in (0, 1)]
    assert all(len(bank) == 200 and bank[:, :10].argmax(1).bincount(minlength=10).min() > 5 for bank in banks)
    assert not torch.equal(*banks)
    assert torch.equal(banks[0], create("nnguide").fit(pieces(train, 999)).bank.op.rows)


@pytest.mark.parametrize("name", ["msp", "gen", "klm", "gradnorm", "fdbd", "tempscale"])
def test_one_logit_is_refused_where_it_gives_a_constant(name):
    train = TRAIN.replace(logits=TRAIN.logits[:, :1])
    with pytest.raises(TooLittleDataError, match=f"{name} needs two logits"):
        create(name).fit(train, head=(HEAD[0][:1], None))


@pytest.mark.parametrize("name", ["gram", "ats"])
def test_a_pooled_fit_still_names_the_reading_that_it_lacked(name):
    with pytest.warns(UnsuitableDataWarning, match="pooled states"):
        assert create(name).fit(TRAIN).readings == create(name).readings


def test_rows_of_an_unknown_class_do_not_move_the_temperature():
    unknown = VAL.replace(logits=-VAL.logits, labels=torch.full((80,), -1))
    plain, mixed = (create("tempscale").fit(TRAIN, val).fitted_temperature for val in (VAL, [VAL, unknown]))
    assert plain == mixed
    with pytest.raises(MissingInputError, match="classes in train"):
        create("tempscale").fit(TRAIN, unknown)
