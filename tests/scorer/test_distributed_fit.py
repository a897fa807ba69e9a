"""`Scorer.fit(distributed=True)`, with processes that one launch forks for all the cases."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import distributed_cases
import pytest
import torch
from blobs import NAMES, PROBES, BlobNet, assert_alike, bank_of, blobs
from distributed_cases import shares, val_shares

import trajkern
from trajkern import Scorer
from trajkern.errors import DistributedFitError

ENVIRONMENT = os.environ | {
    "PYTHONPATH": str(Path(trajkern.__file__).parents[1]),
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "OMP_NUM_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, count):
    folder = tmp_path_factory.mktemp("distributed")
    subprocess.run([sys.executable, distributed_cases.__file__, folder, str(count)], env=ENVIRONMENT, check=True)
    return folder


@pytest.fixture(scope="module", params=[3, pytest.param(2, marks=pytest.mark.slow)])
def count(request):
    return request.param


@pytest.fixture
def results(folder, count):
    return lambda name: [pickle.loads(path.read_bytes()) for path in sorted(folder.glob(f"{count}/{name}-*"))]


def agreed(outcomes, count):
    """Returns the scorer and the warnings, after checking that every process has the same."""
    assert len(outcomes) == count
    (first, messages), *others = outcomes
    assert isinstance(first, Scorer), first
    for scorer, _ in others:
        assert repr(scorer) == repr(first)
        for field in ("logits", "score", "p_value"):
            assert torch.equal(getattr(scorer(PROBES), field), getattr(first(PROBES), field))
    return first, messages


def joined(parts):
    return [batch for part in parts for batch in part]


def test_a_stronger_promise_is_kept_by_all_or_refused(results, count):
    scorer, _ = agreed(results("promise"), count)
    assert "for each predicted class with 80% confidence" in repr(scorer)
    assert scorer._state.calibration.counts[0] >= 10
    assert scorer(PROBES[-4:]).is_ood.any()
    assert all("differ in per_class" in message for message, _ in results("other promise"))


def test_uneven_shares_give_the_scorer_of_one_process(results, count, tmp_path):
    scorer, messages = agreed(results("val"), count)
    whole = Scorer(BlobNet(False)).fit(joined(shares(count)), joined(val_shares(count)))
    assert not messages
    assert_alike(scorer, whole)
    assert scorer.classes.tolist() == [0, 1, 2, 3, 4, 7]
    assert scorer.explain(shares(count)[-1][0][0][1:2]).neighbours[0][:2] == (311, 7)
    assert f"by {count} processes" in repr(scorer)

    results("val")[1][0].save(tmp_path / "scorer")
    more = blobs([6], 60, 7), blobs([6], 20, 8)
    assert_alike(Scorer.load(tmp_path / "scorer", whole.model).partial_fit(*more), whole.partial_fit(*more))


def test_a_val_that_every_process_has_counts_once(results, count):
    scorer, messages = agreed(results("same val"), count)
    assert not messages
    assert scorer.calibration_size == 55
    assert_alike(scorer, Scorer(BlobNet(), "knn+msp").fit(joined(shares(count)), val_shares(count)[-1]))


def test_without_val_each_share_is_held_out_in_proportion(results, count):
    scorer, messages = agreed(results("no val"), count)
    assert not messages
    assert scorer.calibration_size == 81
    positions = scorer._state.evidence.tensors["positions"]
    assert len(positions) == len(bank_of(scorer)) == 405 - 81 - 49
    assert int((positions >= 310).sum()) == pytest.approx(95 * 275 / 405, abs=1)

    rows, labels = (torch.cat(parts)[positions] for parts in zip(*joined(shares(count)), strict=True))
    whole = Scorer(BlobNet(False)).fit([(rows, [NAMES[label] for label in labels])], blobs(range(5), 60, 9))
    assert_alike(scorer, whole, p_values=False)
    for part in ("distances", "transitions"):
        ours, theirs = (getattr(each.detector, part).op.state_dict() for each in (scorer, whole))
        torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4)


def test_shares_that_overlap_are_warned_of(results, count):
    assert "duplicate in another process's share" in agreed(results("same train"), count)[1][0]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("weights", "differ in the model's fingerprint"),
        ("settings", "differ in the detector"),
        ("labels", "labels of type str"),
        ("empty", "train is empty in every process"),
        ("mlp", "NotUpdatableError: trajectory cannot be fitted by several processes"),
        ("raises", "OSError: the disk is gone"),
        ("dies", "DistributedFitError: a process died"),
    ],
)
def test_every_process_that_lives_hears_of_a_failure_and_changes_nothing(results, count, name, message):
    outcomes = results(name)
    assert len(outcomes) == count - (name == "dies")
    for error, is_unchanged in outcomes:
        assert message in error
        assert is_unchanged


def test_without_a_launcher_it_says_what_to_do(monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    with pytest.raises(DistributedFitError, match="torchrun"):
        Scorer(BlobNet()).fit([], distributed=True)


@pytest.mark.slow
def test_torchrun_needs_no_other_setup(tmp_path):
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone", "--local-addr=127.0.0.1"]
    subprocess.run([sys.executable, *launch, distributed_cases.__file__, tmp_path], env=ENVIRONMENT, check=True)
    whole = Scorer(BlobNet(False)).fit(joined(shares(2)), joined(val_shares(2)))
    for rank in "01":
        assert_alike(Scorer.load(tmp_path / rank, whole.model), whole)
