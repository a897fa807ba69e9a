"""The monitor through its public methods, on a scorer whose score is its input."""

import copy
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch
from blobs import BlobNet, blobs
from scipy.signal import lfilter

from trajkern import Activations, Monitor, NotFittedError, Scorer, ScorerOutput
from trajkern.errors import CalibrationWarning, FileFormatError, ModelMismatchError
from trajkern.io import storage

pytestmark = [
    pytest.mark.filterwarnings("error::RuntimeWarning"),
    pytest.mark.filterwarnings("error:.*(alarm|monitor)"),
]


def rows(scores):
    column = torch.tensor(np.asarray(scores), dtype=torch.float32)[:, None]
    return Activations(column, logits=torch.cat([column, column - 1], 1))


def scorer_of(calibration):
    return Scorer(None, "mls", fit_head=False).fit([rows(np.arange(50) + 1e3)], [rows(calibration)])


def normal(count, seed):
    return np.random.default_rng(seed).normal(size=count).astype(np.float32)


def with_far(scores, share, seed=0):
    return scores - 20 * (np.random.default_rng((seed, 1)).random(len(scores)) < share)


def feed(monitor, scores):
    return monitor.update({"score": scores})


def count_alarms(monitor, scores, batch=50):
    alarms = 0
    for start in range(0, len(scores), batch):
        if feed(monitor, scores[start : start + batch]).alarm:
            alarms += 1
            monitor.reset()
    return alarms


def saved(monitor, path):
    monitor.save(path)
    with storage.read(path, "monitor") as (description, tensors):
        return description, {name: tensor.numpy().tobytes() for name, tensor in tensors.items()}


@pytest.fixture(scope="module")
def scorer():
    return scorer_of(normal(200, 999))


@pytest.mark.filterwarnings("ignore:this alarm may be false")
@pytest.mark.parametrize("shape", [np.asarray, np.round, np.sign, np.zeros_like], ids=lambda shape: shape.__name__)
def test_false_alarms_are_within_the_bound_from_100_samples_with_or_without_ties(shape):
    scorer, alarms = scorer_of(normal(100, 0)), 0
    for seed in range(30):
        scores = shape(normal(2100, seed))
        scorer.calibrate([rows(scores[:100])])
        alarms += count_alarms(Monitor(scorer, 500, seed=seed), scores[100:])
    assert (30 if shape is np.asarray else 0) <= alarms <= 120  # a fit lowers its repeated scores, which is safe


def test_a_fifth_of_far_inputs_is_found_placed_and_measured(scorer):
    found = []
    for seed in range(15):
        stream = np.r_[normal(2000, seed), with_far(normal(1000, seed + 50), 0.2, seed)]
        status = feed(Monitor(scorer, seed=seed), stream)
        found.append((status.alarm_at - 2000, abs(status.since - 2000), abs(status.ood_share - 0.2)))
    assert (np.median(found, 0) <= [25, 6, 0.02]).all()


def test_a_rate_is_told_the_name_of_the_setting(scorer):
    with pytest.raises(TypeError, match="pass false_alarm_every="):
        Monitor(scorer, false_alarm_rate=0.01)


def test_a_status_is_true_only_during_an_alarm(scorer):
    monitor = Monitor(scorer)
    assert not feed(monitor, normal(50, 1))
    assert feed(monitor, normal(50, 2) - 20)


def test_a_mild_shift_of_all_inputs_is_found(scorer):
    shifted = normal(3000, 1) - 0.25
    assert scorer(rows(shifted)).is_ood.float().mean() < 0.12
    status = feed(Monitor(scorer), np.r_[normal(5000, 2), shifted])
    assert 5000 < status.alarm_at < 6000
    assert abs(status.since - 5000) < 200


def test_a_mild_shift_is_found_as_soon_in_scores_that_crowd_near_1():
    def rows_of(margins):
        logits = torch.tensor(np.c_[12 + 3 * margins, 0 * margins])
        return Activations(logits, logits=logits)

    delays = {}
    for name in "mls", "msp":
        scorer = Scorer(None, name, fit_head=False).fit([rows_of(normal(50, 0) + 9)], [rows_of(normal(200, 99))])
        streams = [rows_of(np.r_[normal(3000, seed), normal(2000, seed + 9) - 0.25]) for seed in range(1, 8)]
        delays[name] = np.median([Monitor(scorer).update(scorer(each)).alarm_at - 3000 for each in streams])
    assert delays["msp"] < 1.3 * delays["mls"]


def test_higher_scores_raise_no_alarm(scorer):
    assert not feed(Monitor(scorer), np.r_[normal(500, 0), normal(5000, 1) + 1]).alarm


def test_a_drift_that_the_reference_follows_is_found_against_the_calibration_set():
    monitor = Monitor(scorer_of(normal(2000, 0)), 1e12)
    monitor._detector.tests._weights[:14] = 0  # as if the drift were too slow for the conformal test
    assert not feed(monitor, normal(20_000, 1)).alarm
    assert feed(monitor, normal(20_000, 2) - np.linspace(0, 0.5, 20_000)).alarm


def test_an_alarm_stays_until_reset_and_what_follows_it_is_not_learned(scorer):
    monitor = Monitor(scorer)
    quiet = feed(monitor, normal(1000, 0))
    assert (quiet.alarm, quiet.since, quiet.ood_share, quiet.alarm_at, quiet.inputs) == (False, None, None, None, 1000)
    assert 0 < quiet.evidence < 1
    first = feed(monitor, normal(100_000, 1) - 20)
    later = feed(monitor, normal(100_000, 2))
    assert (first.since, first.ood_share, first.evidence) == (1000, 1, 1)
    assert (later.alarm, later.since, later.alarm_at) == (True, 1000, first.alarm_at)
    assert later.ood_share == pytest.approx(0.5, abs=0.02)
    assert not monitor.reset().status.alarm
    assert not feed(monitor, normal(1000, 3)).alarm
    again = feed(monitor, normal(10, 4) - 20)
    assert (again.alarm, again.since) == (True, pytest.approx(202_000, abs=1))


@pytest.mark.filterwarnings("ignore:this alarm may be false")
def test_a_change_that_goes_on_is_never_silenced_by_resets():
    monitor = Monitor(scorer_of(normal(100, 0)))
    assert count_alarms(monitor, with_far(normal(40_000, 1), 0.5), 200) == 200


@pytest.mark.parametrize("stride", [1, 7])
def test_batches_and_restarts_change_nothing(scorer, stride, tmp_path):
    random = np.random.default_rng(stride)
    before = np.round(normal(1500 * stride, 0), 1)
    parts = [np.r_[before, with_far(normal(300 * stride, 1), 0.3)], np.r_[before, normal(900 * stride, 2) - 0.5]]
    whole, cut = Monitor(scorer, stride=stride, seed=5), Monitor(scorer, stride=stride, seed=5)
    for part in parts:
        cuts = np.sort(np.r_[0, random.integers(0, len(part), 30), 250:270, 260, len(part)])
        for start, stop in pairwise(cuts):
            status = feed(cut, part[start:stop])
            if random.random() < 0.3:
                cut.save(tmp_path / "cut")
                cut = Monitor.load(tmp_path / "cut", scorer)
                assert cut.status == status
        assert feed(whole, part) == status
        assert status.alarm
        assert saved(whole, tmp_path / "whole") == saved(cut, tmp_path / "cut")
        whole.reset(), cut.reset()


def test_the_state_stays_bounded_and_resumes_across_a_thinning(scorer, tmp_path):
    monitor, path = Monitor(scorer, 1e12), tmp_path / "file"
    feed(monitor, normal(65_000, 0))
    monitor.save(path)
    size, resumed, stream = path.stat().st_size, Monitor.load(path, scorer), np.r_[normal(150_000, 1), [-20] * 9]
    assert feed(monitor, stream) == feed(resumed, stream)
    assert monitor.status.since == 215_000
    assert saved(monitor, path) == saved(resumed, path)
    assert path.stat().st_size < 1.02 * size < 1.2e6


@pytest.mark.slow
def test_ten_million_inputs(tmp_path):
    monitor = Monitor(scorer_of(normal(100, 0)))
    assert count_alarms(monitor, normal(10_000_000, 1), 1000) <= 100
    monitor.save(tmp_path / "file")
    assert (tmp_path / "file").stat().st_size < 1.2e6


def test_a_stride_keeps_the_bound_on_correlated_frames_and_its_absence_is_warned_of(scorer):
    frames = lfilter([np.sqrt(1 - 0.9**2)], [1, -0.9], normal(300_000, 0))
    with pytest.warns(CalibrationWarning, match=r"correlation of 0\.[789].*stride above 1"):
        assert feed(Monitor(scorer, 30_000), frames).alarm
    assert count_alarms(Monitor(scorer, 30_000, stride=40), frames, 1000) <= 10
    status = feed(Monitor(scorer, stride=40), np.r_[frames[:40_000], frames[:1000] - 20])
    assert (status.since in (39_960, 40_000), status.alarm_at % 40, status.ood_share > 0.95) == (True, 39, True)


@pytest.mark.filterwarnings("ignore::trajkern.errors.InputMismatchWarning")
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_scores_that_are_not_finite_are_the_most_unusual(scorer, bad, tmp_path):
    monitor = Monitor(scorer)
    assert not feed(monitor, np.r_[normal(500, 0), bad, normal(500, 1)]).alarm
    monitor.save(tmp_path / "file")
    for status in (
        feed(monitor, np.full(9, bad)),
        Monitor.load(tmp_path / "file", scorer).update(scorer(rows([bad] * 9))),
    ):
        assert (status.since, status.ood_share) == (1001, 1)


def test_a_repeated_input_that_rounds_differently_is_no_change():
    scores = np.where(normal(6200, 0) > 0, np.float32(0.3), normal(6200, 1))
    scores[3200:] -= np.float32(2e-6)
    assert not feed(Monitor(scorer_of(scores[:200])), scores[200:]).alarm


def test_the_seed_breaks_ties(scorer):
    ties = np.round(normal(300, 0))
    first, same, other = (feed(Monitor(scorer, 1e20, seed=seed), ties).evidence for seed in (1, 1, 2))
    assert first == same != other


@pytest.mark.parametrize("change", ["calibrate", "partial_fit", "fit"])
def test_the_monitor_follows_a_scorer_that_changes(change, tmp_path):
    scorer = Scorer(BlobNet(), "mds").fit(blobs(range(3), 300, 0), blobs(range(3), 200, 1))
    monitor = Monitor(scorer)
    assert monitor.update(scorer(blobs([4], 50, 2)[0])).alarm
    monitor.save(tmp_path / "file")
    data = [blobs([4], 300, 3), blobs([4], 200, 4)]
    getattr(scorer, change)(*data[: 1 if change == "calibrate" else 2])
    with pytest.raises(ModelMismatchError, match="before it was calibrated or fitted again"):
        Monitor.load(tmp_path / "file", scorer)
    out = scorer(blobs([0, 1, 2, 4, 4, 4] if change == "partial_fit" else [4], 300, 5)[0])
    with pytest.raises(CalibrationWarning, match=r"at input 50 .* ends its alarm"):
        monitor.update(out)
    assert (monitor.status.alarm, monitor.status.inputs) == (False, 350)  # though the warning was an error
    assert monitor.update(scorer(10 * blobs([7], 30, 6)[0][0])).since == pytest.approx(350, abs=2)


def test_another_rate_or_a_loaded_scorer_is_the_same_scorer(scorer, tmp_path):
    monitor = Monitor(scorer, 5000, stride=2)
    status = feed(monitor, normal(301, 0))
    scorer.save(tmp_path / "scorer"), monitor.save(tmp_path / "monitor")
    loaded = Scorer.load(tmp_path / "scorer")
    resumed = Monitor.load(tmp_path / "monitor", loaded)
    loaded.false_alarm_rate = 0.2
    assert feed(resumed, []) == status
    assert repr(resumed) == f"Monitor(false_alarm_every=5_000, stride=2): {status}"
    assert (resumed.false_alarm_every, resumed.stride) == (5000, 2)


@pytest.mark.parametrize("settings", [{"confidence": 0.9}, {"per_class": True}, {"confidence": 0.8, "per_class": True}])
def test_stronger_promises_change_nothing(settings):
    data = blobs(range(6), 300, 0), blobs(range(6), 600, 1)
    stream = torch.cat([blobs(range(6), 600, 2)[0][0], blobs([0, 1, 2, 7], 100, 3)[0][0]])
    plain, strong = Scorer(BlobNet(), "mds").fit(*data), Scorer(BlobNet(), "mds", **settings).fit(*data)
    monitor = Monitor(strong)
    monitor.update(strong(stream[:300]))
    strong.confidence = 0.7
    assert monitor.update(strong(stream[300:])) == Monitor(plain).update(plain(stream))
    assert monitor.status.since == pytest.approx(600, abs=10)


def test_a_file_of_the_first_release_resumes():
    """Never write this file again. Its statistics mean something only with the bets that made them."""
    monitor = Monitor.load(Path(__file__).with_name("first.safetensors"), scorer_of(np.arange(100)))
    fresh = Monitor(scorer_of(np.arange(100)))
    feed(fresh, np.r_[np.arange(300) * 37 % 100, -1, -2] + 0.5)
    found, expected = (feed(each, -np.arange(3, 20)) for each in (monitor, fresh))
    assert found == expected
    assert (found.since, found.alarm_at) == (300, 303)


def test_bad_files_are_refused(scorer, tmp_path):
    path = tmp_path / "file"
    scorer.save(path)
    with pytest.raises(FileFormatError, match="not a saved trajkern monitor"):
        Monitor.load(path, scorer)
    Monitor(scorer).save(path)
    with pytest.raises(ModelMismatchError, match="another scorer"):
        Monitor.load(path, scorer_of(normal(200, 1)))
    with storage.read(path, "monitor") as (description, tensors):
        pass
    path.write_bytes(path.read_bytes()[:-1] + b"x")
    with pytest.raises(FileFormatError, match="damaged"):
        Monitor.load(path, scorer)
    wrong_tensors = [{"reference": -tensors["reference"]}, {"sums": tensors["sums"] * np.nan}, {"codes": torch.ones(1)}]
    wrong_keys = [{"count": 3}, {"inputs": -1}, {"reset_at": 1}, {"options": {"stride": 0}}, {"alarm": {"counts": []}}]
    for keys, others in [({}, each) for each in wrong_tensors] + [(each, {}) for each in wrong_keys]:
        storage.write(path, description | keys, tensors | others, {}, "monitor")
        with pytest.raises(FileFormatError, match="damaged"):
            Monitor.load(path, scorer)


def test_threads_may_share_a_monitor(scorer, tmp_path):
    batch, shared, alone = normal(37, 0) + 1, Monitor(scorer, 1e20), Monitor(scorer, 1e20)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            counts = sorted(pool.map(lambda _: feed(shared, batch).inputs, range(200)))
    finally:
        sys.setswitchinterval(interval)
    feed(alone, np.tile(batch, 200))
    assert counts == list(range(37, 7401, 37))
    assert saved(shared, tmp_path / "shared") == saved(alone, tmp_path / "alone")


def test_a_copy_goes_on_by_itself(scorer):
    monitor = Monitor(scorer)
    before = feed(monitor, normal(100, 0))
    assert feed(copy.deepcopy(monitor), np.full(20, -9)).alarm
    assert monitor.status == before


def test_bad_arguments_are_refused_and_change_nothing(scorer):
    for settings in [{"false_alarm_every": each} for each in (0.01, 1, -5, np.inf, np.nan, "9", True, 1e40)] + [
        *({"stride": each} for each in (0, 1.5, 100_000)),
        {"seed": -1},
    ]:
        with pytest.raises(ValueError, match=next(iter(settings))):
            Monitor(scorer, **settings)
    with pytest.raises(NotFittedError):
        Monitor(Scorer(None))
    with pytest.raises(TypeError, match=r"must be a trajkern\.Scorer"):
        Monitor(BlobNet())
    monitor, out = Monitor(scorer), scorer(rows([0, 1]))
    with pytest.raises(TypeError, match="whole output"):
        monitor.update(out.p_value)
    with pytest.raises(ValueError, match=r"shape \(2, 2\)"):
        feed(monitor, out.logits)
    with pytest.raises(AttributeError):
        monitor.false_alarm_every = 10
    assert monitor.status.inputs == 0


@pytest.mark.gpu
def test_outputs_on_a_gpu():
    scorer = Scorer(BlobNet(), "ebo").fit(blobs(range(6), 100, 0), blobs(range(6), 100, 1))
    stream = torch.cat([blobs(range(6), 100, 2)[0][0], torch.zeros(20, 40)])
    expected, moved = Monitor(scorer).update(scorer(stream)), Monitor(scorer)
    moved.update(scorer(stream[:60]))
    out = scorer.to("cuda")(stream[60:])
    assert out.score.is_cuda
    assert moved.update(out) == Monitor(scorer).update(scorer(stream)) == expected
    assert expected.since == 100
    assert json.dumps(out.to_records(logits=True), allow_nan=False)


@pytest.mark.parametrize(
    ("classes", "label"),
    [
        (None, 1),
        (torch.tensor([7, 9]), 9),
        (np.array(["a", "é"]), "é"),
        (np.array([b"a", b"b\xff"]), "b\\xff"),
        (np.array([0.5, np.inf]), None),
        (np.array(["a", np.int64(3)], dtype=object), 3),
        (np.array(["2020-01-01", "2021-01-01"], dtype="datetime64[D]"), "2021-01-01"),
    ],
)
def test_records_are_strict_json(classes, label):
    logits = torch.tensor([[0, 1], [np.nan, np.inf]], dtype=torch.bfloat16)
    p_value = torch.tensor([0.5, 0.01], dtype=torch.float64)
    out = ScorerOutput(logits, torch.tensor([1.5, -np.inf]), p_value, p_value <= 0.05, classes)
    assert json.loads(json.dumps(out.to_records(logits=True), allow_nan=False)) == [
        {"label": label, "score": 1.5, "p_value": 0.5, "is_ood": False, "logits": [0, 1]},
        {"label": None, "score": None, "p_value": 0.01, "is_ood": True, "logits": [None, None]},
    ]


def test_records_without_logits_or_inputs():
    scorer = Scorer(None, "knn", k=1).fit(normal((200, 2), 0) + 9)
    (record,) = scorer(torch.full((1, 2), -9.0)).to_records(logits=True)
    assert (record["label"], record["logits"], record["is_ood"]) == (None, None, True)
    assert scorer(torch.zeros(0, 2)).to_records() == []
