"""What every detector promises. A newly registered one is tested here with no change to this file."""

import copy
import json
import pickle
import re
from collections import defaultdict

import numpy as np
import pytest
import torch
from synthetic_paths import assert_close, classified, create, head, mapped, pieces, with_readings

import trajkern
from trajkern import Activations
from trajkern.detectors.framework.batch import tensors_of
from trajkern.detectors.framework.graph import all_components
from trajkern.detectors.framework.serialise import dump_detector, restore_detector
from trajkern.errors import MissingInputError, NotFittedError

pytestmark = pytest.mark.filterwarnings("ignore::trajkern.errors.SmallDataWarning")

NAMES = [*trajkern.list_detectors(), "mdspp+trajectory", "odin+trajectory", "gram+trajectory", "dice+react+knn"]
READINGS = [reading for name in NAMES for reading in create(name).readings]
TRAIN, VAL, TEST, OOD = (
    with_readings(classified(count, seed, ood=seed == 3), READINGS) for seed, count in enumerate([320, 80, 100, 100])
)
HEAD = head()
LEAST_AUROC = defaultdict(lambda: 0.85, adascale=0.7, nnguide=0.7, vim=0.7, lts=0.7)
"""This data has little for these: a stand-in perturbation, a bank of three, no larger residual, one top feature."""
LEAST_AUROC |= {"actsub": 0.5, "kernel-pca": 0.6}  # of these 20 features, their defaults leave one to work with
LEAST_AUROC["nac"] = 0.8  # its narrow bins get few of the held-out rows
OUTLIERS = defaultdict(lambda: OOD, residual=mapped(OOD, lambda tensor: 3 * tensor))


@pytest.fixture(scope="module", params=NAMES)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def fitted(name):
    return create(name).fit(TRAIN, val=VAL, head=HEAD)


def refit(detector, train=TRAIN, val=VAL, **options):
    return detector.with_settings().fit(train, val, HEAD, **options)


def only(acts, fields):
    readings = {key: parts for key, parts in acts.readings.items() if key in fields}
    return Activations(**{field: getattr(acts, field) for field in vars(acts).keys() & fields}, readings=readings)


def test_scores_are_finite_and_higher_for_id(fitted, name):
    scores = fitted.score(TEST)
    assert fitted.name == name
    assert scores.shape == (len(TEST),)
    assert scores.isfinite().all()
    assert not scores.requires_grad
    assert trajkern.metrics.evaluate(scores, fitted.score(OUTLIERS[name])).auroc > LEAST_AUROC[name]


def test_val_is_optional(fitted):
    detector = refit(fitted, val=None)
    scores = detector.score(TEST), detector.score(OUTLIERS[fitted.name])
    assert trajkern.metrics.evaluate(*scores).auroc > LEAST_AUROC[fitted.name]


def test_use_before_fit_is_an_error(name):
    with pytest.raises(NotFittedError, match="call fit"):
        create(name).score(TEST)


def test_a_setting_cannot_change_after_fit(fitted):
    for setting in [*fitted.setting_names(), "misspelt"]:
        with pytest.raises(AttributeError, match="with_settings"):
            setattr(fitted, setting, 2)


def test_fit_is_seeded_and_touches_nothing_else(fitted):
    train, generator = mapped(TRAIN, torch.clone), torch.get_rng_state()
    assert torch.equal(refit(fitted, train).score(train), fitted.score(TRAIN))
    assert torch.equal(torch.get_rng_state(), generator)
    assert torch.equal(*(torch.cat([a.features, a.logits, *a.states], 1) for a in (train, TRAIN)))


def test_a_stream_gives_the_one_shot_fit_even_if_it_reuses_its_buffer(fitted):
    def stream():
        for piece in pieces(TRAIN, 37):
            yield (buffer := mapped(piece, torch.clone))
            mapped(buffer, torch.Tensor.zero_)

    assert torch.equal(refit(fitted, stream(), pieces(VAL, 9)).score(TEST), fitted.score(TEST))


def test_a_second_fit_forgets_the_first_and_a_failed_one_changes_nothing(fitted):
    detector = refit(fitted, OOD).fit(TRAIN, VAL, HEAD)
    with pytest.raises(ValueError, match="train is empty"):
        detector.fit(TRAIN[:0], VAL, HEAD)
    assert torch.equal(detector.score(TEST), fitted.score(TEST))


def test_a_score_does_not_depend_on_its_batch(fitted):
    assert_close(torch.cat([fitted.score(piece) for piece in pieces(TEST[:6], 1)]), fitted.score(TEST)[:6], 1e-5)
    assert fitted.score(TEST[:0]).shape == (0,)


@pytest.mark.parametrize(
    ("convert", "tolerance"),
    [
        (torch.Tensor.numpy, 0),
        (torch.Tensor.double, 1e-5),
        (lambda tensor: tensor.T.contiguous().T, 1e-5),
        (lambda tensor: tensor.clone().requires_grad_(), 0),
    ],
    ids=["numpy", "float64", "strided", "requires_grad"],
)
def test_any_array_will_do(fitted, convert, tolerance):
    detector = refit(fitted, mapped(TRAIN, convert), mapped(VAL, convert))
    assert_close(detector.score(mapped(TEST, convert)), fitted.score(TEST), 10 * tolerance)
    assert_close(fitted.score(mapped(TEST, convert)), fitted.score(TEST), tolerance)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_widened_first(fitted, dtype):
    train, test = (mapped(acts, lambda tensor: tensor.to(dtype)) for acts in (TRAIN, TEST))
    expected = refit(fitted, mapped(train, torch.Tensor.float)).score(mapped(test, torch.Tensor.float))
    assert torch.equal(refit(fitted, train).score(test), expected)


def test_the_callers_modes_do_not_change_scores(fitted):
    expected = fitted.score(TEST)
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
            detector = refit(fitted, mapped(TRAIN, torch.clone))
            assert torch.equal(detector.score(mapped(TEST, torch.clone)), expected)
    finally:
        torch.set_float32_matmul_precision("highest")


def test_labels_may_have_any_values(fitted):
    for names in ([42, -1, 7, 3], ["yew", "oak", "elm", "ash"]):
        train, val = (acts.replace(labels=np.array(names)[acts.labels]) for acts in (TRAIN, VAL))
        if "logits" in fitted.inputs and fitted.inputs & {"labels", "val_labels"}:
            with pytest.raises(ValueError, match="number the logits' columns, 0 to 3"):
                refit(fitted, train, val)
        else:
            # These names are not in the columns' order, so `default` does without the logits.
            expected = refit(fitted, TRAIN.replace(logits=None)) if fitted.name == "default" else fitted
            assert torch.equal(refit(fitted, train, val).score(TEST), expected.score(TEST))


def test_it_needs_exactly_what_it_declares(fitted):
    optional = {field for component in all_components([fitted]) for field in component.optional}
    detector = refit(fitted, only(TRAIN, fitted.inputs | optional | {"labels"}))
    assert torch.equal(detector.score(only(TEST, {*fitted.layout, *optional})), fitted.score(TEST))
    assert refit(fitted, only(TRAIN, fitted.inputs)).score(TEST).isfinite().all()
    spare = {"states"} if fitted.name in ("default", "gated-shortfall", "gated-surprise") else set()
    for field in (fitted.inputs - spare) & {"features", "logits", "states", "labels"}:
        with pytest.raises(MissingInputError, match=f"no {field}"):
            refit(fitted, TRAIN.replace(**{field: None}))
    for field in fitted.layout:
        with pytest.raises(MissingInputError, match=re.escape(f"no {field}")):
            fitted.score(only(TEST, fitted.inputs - {field}))
    if "head" in fitted.inputs:
        with pytest.raises(MissingInputError, match="pass head="):
            fitted.with_settings().fit(TRAIN, VAL)
    if "val_labels" in fitted.inputs:
        with pytest.raises(MissingInputError, match="val has no labels"):
            refit(fitted, val=VAL.replace(labels=None))


def test_other_widths_are_refused(fitted):
    with pytest.raises(ValueError, match="widths"):
        fitted.score(mapped(TEST, lambda tensor: tensor.repeat(1, 2)))


def test_a_nan_in_the_fit_data_names_its_row(fitted):
    train = mapped(TRAIN, lambda tensor: tensor.index_fill(0, torch.tensor(123), torch.nan))
    with pytest.raises(ValueError, match="row 123 of train"):
        refit(fitted, pieces(train, 50))


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_bad_query_alone_is_rejected(fitted, value):
    expected = fitted.score(TEST).index_fill(0, torch.tensor(5), -torch.inf)
    for field in fitted.layout:
        test = mapped(TEST, torch.clone)
        tensors_of(test, field)[0][5, -1] = value
        assert torch.equal(fitted.score(test), expected)


def test_overflow_never_gives_nan_or_the_highest_score(fitted):
    assert (fitted.score(mapped(OOD, lambda tensor: tensor * 1e30)) < torch.inf).all()


def test_degenerate_data_gives_finite_scores(name):
    """Ten rows of 64 dimensions, with a constant column, an all-zero row and a class of one."""
    train, test = (classified(count, count, widths=(64, 64), classes=10) for count in (10, 20))
    train.labels[:9] = torch.arange(9) % 4
    for tensor in (train.features, *train.states, test.features):
        tensor[:, 3], tensor[:, 4], tensor[2] = 5, 0, 0
    train, test = with_readings(train, READINGS), with_readings(test, READINGS)
    detector = create(name).fit(train, head=(torch.ones(10, 64), None))
    assert detector.score(test).isfinite().all()
    assert detector.score(train).isfinite().all()


def test_it_is_saved_copied_and_moved_without_change(fitted):
    description, tensors = dump_detector(fitted)
    restored = restore_detector(json.loads(json.dumps(description)), tensors)
    assert restored.identity() == fitted.identity()
    for twin in (restored, copy.deepcopy(fitted).to("cpu"), pickle.loads(pickle.dumps(fitted))):
        assert torch.equal(twin.score(TEST), fitted.score(TEST))
