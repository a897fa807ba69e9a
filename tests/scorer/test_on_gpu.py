"""Detectors and the Scorer on a CUDA device."""

import os
import subprocess
import sys
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny_net import TinyNet, batches, has_mlp, images, outliers, trained_net

import trajkern
from trajkern.detectors.framework.serialise import dump_detector

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.filterwarnings("ignore::trajkern.errors.SmallDataWarning"),
]
needs_kernels = pytest.mark.skipif(
    find_spec("trajkern.ops._cuda") is None or os.environ.get("TRAJKERN_BACKEND") == "reference",
    reason="the torch twin of the kNN kernel waits for the GPU",
)

GPU = torch.device("cuda", 0)
NAMES = [*trajkern.list_detectors(), "mdspp+trajectory", "msp+trajectory"]
READINGS = [reading for name in NAMES for reading in trajkern.create_detector(name).readings]
HEAD = tuple(TinyNet().head.parameters())


@contextmanager
def no_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def assert_close(actual, expected, tolerance=1e-3):
    torch.testing.assert_close(actual.cpu(), expected.cpu(), rtol=0, atol=tolerance * float(expected.abs().max()))


def tensors(acts):
    return [acts.features, acts.logits, *acts.states, *(part for parts in acts.readings.values() for part in parts)]


def devices_of(detector):
    """A bank's metric becomes a tensor only to be saved."""
    return {tensor.device for name, tensor in dump_detector(detector)[1].items() if not name.endswith("metric")}


@pytest.fixture(scope="module")
def train():
    return trajkern.extract(TinyNet(), batches(300), readings=READINGS)


@pytest.fixture(scope="module")
def queries():
    return trajkern.extract(TinyNet(), [images(12, seed=1)[0], outliers(8)], readings=READINGS)


@pytest.fixture(scope="module", params=NAMES)
def detector(request, train):
    return trajkern.create_detector(request.param).fit(train.to(GPU), head=HEAD)


@pytest.fixture(scope="module", params=["default", "msp", "xmds", "gram", "odin", "adascale", "mdspp+trajectory"])
def scorer(request):
    return trajkern.Scorer(TinyNet().to(GPU), request.param).fit(batches(300, names=[3, 7, 42]))


def test_a_detector_stays_where_it_was_fitted_and_answers_where_it_is_asked(detector, queries):
    assert devices_of(detector) <= {GPU}
    there, here = detector.score(queries.to(GPU)), detector.score(queries)
    assert (there.device, here.device.type) == (GPU, "cpu")
    assert there.isfinite().all()
    assert torch.equal(there.cpu(), here)


def test_fitting_is_repeatable_and_agrees_with_the_cpu(detector, train, queries):
    scores = detector.score(queries)
    assert torch.equal(detector.with_settings().fit(train.to(GPU), head=HEAD).score(queries), scores)
    # Training the predictor amplifies the devices' different rounding.
    tolerance = 5e-2 if has_mlp(detector.name) else 1e-3
    assert_close(detector.with_settings().fit(train, head=HEAD).score(queries), scores, tolerance)


@needs_kernels
def test_a_detector_scores_without_waiting(detector, queries):
    acts = queries.to(GPU)
    with no_waiting():
        scores = detector.score(acts)
    assert scores.isfinite().all()


@needs_kernels
def test_scoring_can_be_captured_in_a_graph(detector, queries):
    first, second = queries[:10].to(GPU), queries[10:].to(GPU)
    expected = detector.score(second)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        scores = detector.score(first)
    for slot, value in zip(tensors(first), tensors(second), strict=True):
        slot.copy_(value)
    graph.replay()
    assert_close(scores, expected, 1e-6)


def test_tf32_and_autocast_do_not_change_scores(detector, queries):
    acts = queries.to(GPU)
    expected = detector.score(acts)
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cuda", torch.bfloat16):
            assert torch.equal(detector.score(acts), expected)
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")


def test_a_bad_row_is_rejected_alone(detector, queries):
    acts = queries.to(GPU)
    expected = detector.score(acts)
    for tensor in tensors(acts):
        tensor[3, 0], tensor[5, -1] = torch.nan, torch.inf
    expected[[3, 5]] = -torch.inf
    torch.testing.assert_close(detector.score(acts), expected)


@pytest.mark.parametrize("name", NAMES)
def test_a_detector_moves_there_and_back(name, train, queries):
    detector = trajkern.create_detector(name).fit(train, head=HEAD)
    expected = detector.score(queries)
    assert devices_of(detector.to("cuda")) <= {GPU}
    assert_close(detector.score(queries.to(GPU)), expected)
    assert devices_of(detector.to("cpu")) <= {torch.device("cpu")}
    assert torch.equal(detector.score(queries), expected)


def test_the_default_can_be_fitted_under_deterministic_algorithms(train, queries, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    try:
        scores = trajkern.create_detector("default").fit(train.to(GPU)).score(queries)
    finally:
        torch.use_deterministic_algorithms(False)
    assert scores[:12].mean() > scores[12:].mean()


@needs_kernels
def test_the_default_with_all_its_terms_agrees_with_the_cpu_and_does_not_wait():
    train, queries = (trajkern.extract(trained_net(), batches(count, seed)) for seed, count in enumerate([300, 20]))
    detector, acts = trajkern.create_detector("default").fit(train.to(GPU)), queries.to(GPU)
    assert {"doubt", "path"} <= detector.moments.keys()
    with no_waiting():
        scores = detector.score(acts)
    assert_close(scores, detector.with_settings().fit(train).score(queries))


def test_a_detector_moved_first_fits_host_data_on_the_gpu(train, queries):
    detector = trajkern.create_detector("default").to("cuda").fit(train)
    assert devices_of(detector) == {GPU}
    assert torch.equal(detector.score(queries), trajkern.create_detector("default").fit(train.to(GPU)).score(queries))


@needs_kernels
def test_the_scorer_answers_without_waiting(scorer):
    pixels, classes = images(90, seed=1)
    pixels = pixels.to(GPU)
    scorer(pixels)
    with no_waiting():
        out = scorer(pixels)
        results = [out.logits, out.label, out.score, out.p_value, out.is_ood]
    assert {result.device for result in results} == {GPU}
    assert (out.label.cpu() == torch.tensor([3, 7, 42])[classes]).float().mean() > 0.95
    assert out.is_ood.float().mean() < 0.15


def test_the_scorer_follows_its_model():
    model, pixels = TinyNet(), images(30, seed=1)[0]
    scorer = trajkern.Scorer(model).fit(batches(300, names=["red", "green", "blue"]))
    before = scorer(pixels)
    model.to(GPU)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        after = scorer(pixels)
    assert {after.score.device} == devices_of(scorer.detector) == {GPU}
    assert_close(after.score, before.score, 1e-2)
    assert list(after.label) == list(before.label)
    model.cpu()
    assert torch.equal(scorer(pixels).score, before.score)


def test_scores_after_loading_on_the_gpu_are_identical(scorer, tmp_path):
    scorer.save(tmp_path / "scorer.safetensors")
    loaded, pixels = trajkern.Scorer.load(tmp_path / "scorer.safetensors", scorer.model), images(30, seed=1)[0]
    assert torch.equal(loaded(pixels).score, scorer(pixels).score)
    assert torch.equal(loaded(pixels).p_value, scorer(pixels).p_value)


LOAD_WITHOUT_A_GPU = """
import sys, torch, trajkern
from safetensors.torch import load_file, save_file
sys.path.insert(0, sys.argv[2])
from tiny_net import TinyNet
assert not torch.cuda.is_available()
scorer = trajkern.Scorer.load(f"{sys.argv[1]}/scorer.safetensors", TinyNet())
given = load_file(f"{sys.argv[1]}/acts.safetensors")
acts = trajkern.Activations(given["features"], states=[given[str(block)] for block in range(3)])
save_file({"scores": scorer.detector.score(acts)}, f"{sys.argv[1]}/scores.safetensors")
"""


def test_fit_on_a_gpu_and_load_in_a_process_without_one(queries, tmp_path):
    scorer = trajkern.Scorer(TinyNet().to(GPU)).fit(batches(300))
    scorer.save(tmp_path / "scorer.safetensors")
    states = {str(block): state for block, state in enumerate(queries.states)}
    save_file({"features": queries.features, **states}, tmp_path / "acts.safetensors")
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "TRAJKERN_BACKEND": ""}
    command = [sys.executable, "-c", LOAD_WITHOUT_A_GPU, tmp_path, Path(__file__).parent]
    subprocess.run(command, env=environment, check=True)
    assert_close(load_file(tmp_path / "scores.safetensors")["scores"], scorer.detector.score(queries.to(GPU)))
