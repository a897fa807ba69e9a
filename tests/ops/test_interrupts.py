"""A signal's handler runs while a CPU kernel is at work, and can stop it."""

import signal
from contextlib import contextmanager

import pytest
import torch
from oracles import draw, linear_predictor, predictor, surprise_on

from trajkern.ops import KnnBank, LinearSurprise, Mahalanobis, backend

pytestmark = pytest.mark.skipif(not backend.cpu_targets(), reason="the CPU kernels are not built")


@pytest.fixture(autouse=True)
def slowest_kernels(monkeypatch):
    monkeypatch.setenv(backend.VARIABLE, "portable")


@contextmanager
def signalled(handler):
    """Sends a signal after each 20 ms of the process's CPU time, which does not depend on the machine's load."""
    before = signal.signal(signal.SIGVTALRM, lambda _, frame: handler(frame))
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.02, 0.02)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)


def stopping_at_the_third_call_from_one_place():
    """Python merges the signals that come during one instruction, so only a kernel that polls gets this far."""
    places = []

    def handler(frame):
        places.append((frame.f_code, frame.f_lasti))
        if places[-3:] == 3 * places[-1:] and "ops" in frame.f_code.co_filename:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            raise KeyboardInterrupt

    return handler


def knn():
    bank = KnnBank(draw(30_000, 100))
    return lambda x: bank.topk(x, 3), draw(60_000, 100, seed=1)


def mahalanobis():
    op = Mahalanobis(draw(30_000, 100), torch.eye(100))
    return op.nearest, draw(60_000, 100, seed=1)


def surprise():
    op = surprise_on(torch.device("cpu"), predictor(2, 3, 32, 8192))
    return lambda x: op(x, torch.zeros(len(x), dtype=torch.int64)), draw(60_000, 3, 32)


def linear_surprise():
    op = LinearSurprise(**linear_predictor(2, [2048, 2048]))
    return lambda x: op(x, torch.zeros(len(x), dtype=torch.int64)), draw(10, 4096).repeat(1000, 1)


@pytest.mark.parametrize(("make", "count"), [(knn, 1), (knn, 2), (mahalanobis, 2), (surprise, 2), (linear_surprise, 1)])
def test_a_long_call_stops_and_the_op_still_works(make, count, threads):
    threads(count)
    call, x = make()
    before = call(x[:20])
    with signalled(stopping_at_the_third_call_from_one_place()), pytest.raises(KeyboardInterrupt):
        call(x)
    torch.testing.assert_close(call(x[:20]), before, rtol=0, atol=0)


def test_a_handler_may_search_the_bank_that_it_interrupts(threads):
    threads(2)
    call, x = knn()
    expected, inner = call(x[:1000]), []

    def handler(frame):
        if not inner or inner[-1] is not None:  # a handler can itself be interrupted
            inner.append(None)
            inner[-1] = call(x[:2])

    with signalled(handler):
        outer = call(x[:1000])
    torch.testing.assert_close(outer, expected, rtol=0, atol=0)
    torch.testing.assert_close(inner, [[part[:2] for part in expected]] * max(1, len(inner)), rtol=0, atol=0)


def test_packing_that_was_stopped_can_be_done_again():
    def stop(frame):
        if frame.f_code.co_filename.endswith("index.py"):
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            raise KeyboardInterrupt

    bank = KnnBank(draw(30_000, 128))
    before = bank.topk(bank.rows[:5], 3)
    with signalled(stop), pytest.raises(KeyboardInterrupt):
        bank.pack()
    torch.testing.assert_close(bank.pack().topk(bank.rows[:5], 3), before, rtol=0, atol=0)
