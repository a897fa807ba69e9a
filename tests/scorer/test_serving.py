"""One scorer in a server: threads, forks, and a long life."""

import gc
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from children import in_a_child, needs_linux, status_bytes
from tiny_net import TinyNet, batches, has_mlp, images

import trajkern
from trajkern import Scorer
from trajkern.core.forking import fork_safe_lock

pytestmark = pytest.mark.filterwarnings("ignore::trajkern.errors.SmallDataWarning")


def fitted(name="default"):
    quick = {"hidden": 8, "epochs": 1} if has_mlp(name) else {}
    return Scorer(TinyNet().train(), name, **quick).fit(batches(150))


def answer(scorer, pixels):
    out = scorer(pixels)
    return out.label.tolist(), out.score.tolist(), out.p_value.tolist()


@pytest.fixture
def hasty_threads():
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(usual)


@pytest.fixture
def two_torch_threads():
    usual = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(usual)


@pytest.mark.usefixtures("hasty_threads")
@pytest.mark.parametrize("name", trajkern.list_detectors())
def test_each_thread_gets_its_own_result_from_the_first_call_on(name, tmp_path):
    scorer, inputs = fitted(name), [images(1 + seed % 5, seed)[0] for seed in range(24)]
    scorer.save(tmp_path / "scorer")
    loaded = Scorer.load(tmp_path / "scorer", model := TinyNet().train())
    with ThreadPoolExecutor(6) as pool:
        answers = list(pool.map(lambda pixels: answer(loaded, pixels), inputs))
    assert answers == [answer(scorer, pixels) for pixels in inputs]
    assert all(module.training and not module._forward_hooks for module in model.modules())


@needs_linux
@pytest.mark.usefixtures("two_torch_threads")
def test_a_child_scores_after_its_parent_has_used_torchs_threads():
    scorer, pixels = fitted(), images(2000, seed=1)[0]
    expected = scorer(pixels).score

    def score():
        torch.testing.assert_close(scorer(pixels).score, expected, rtol=1e-3, atol=1e-3)

    assert in_a_child(lambda: score() or in_a_child(score)) == 0
    score()


@needs_linux
def test_a_child_scores_though_another_thread_was_in_a_call():
    scorer, pixels = fitted(), images(4, seed=1)[0]
    expected, inside, forked = answer(scorer, pixels), threading.Event(), threading.Event()

    def linger(*_):
        if threading.current_thread() is other:
            inside.set()
            forked.wait(150)

    scorer.model.stem.register_forward_hook(linger)
    (other := threading.Thread(target=scorer, args=[pixels])).start()
    try:
        assert inside.wait(30)
        assert in_a_child(lambda: int(answer(scorer, pixels) != expected)) == 0
    finally:
        forked.set()
        other.join()


@needs_linux
def test_a_fork_waits_for_a_lock_that_another_thread_holds():
    lock, held = fork_safe_lock(), threading.Event()

    def hold():
        with lock:
            held.set()
            time.sleep(0.2)

    (other := threading.Thread(target=hold)).start()
    assert held.wait(30)
    assert in_a_child(lambda: int(not lock.acquire(blocking=False))) == 0
    other.join()


@needs_linux
@pytest.mark.parametrize("calls", [1500, pytest.param(100_000, marks=pytest.mark.slow)])
def test_memory_does_not_grow(calls):
    scorer, inputs = fitted(), [images(1 + seed, seed)[0] for seed in range(4)]

    def after(count):
        for call in range(count):
            answer(scorer, inputs[call % 4])
        gc.collect()
        return status_bytes("RssAnon"), sys.getallocatedblocks()

    (memory, objects), (later_memory, later_objects) = after(200), after(calls)
    print(f"{calls} calls added {later_memory - memory} bytes and {later_objects - objects} Python objects")
    assert later_memory - memory < 1 << 20
    assert later_objects - objects < 1000
