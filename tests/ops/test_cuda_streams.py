"""Streams, host waits and graphs, on a GPU or the stand-in for one."""

import types

import pytest
import stand_in
import torch
from calls import NAMES, build, inputs, same

pytestmark = [pytest.mark.only("cuda"), pytest.mark.parametrize("name", NAMES)]


@pytest.fixture(params=[1, 200, 1100])
def batch(request, name):
    """The emulator is slow at kNN, so there it gets 1, 4 and 18 queries."""
    return 1 + request.param // 64 if name == "knn" and stand_in.is_installed() else request.param


def test_scoring_never_waits_for_the_host(device, name, batch):
    _, call = build(name, device)
    x = inputs(batch, device)
    expected = call(x)
    torch.cuda._sleep(200_000_000)
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = call(x)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not torch.cuda.current_stream().query()
    assert same(results, expected)


def test_work_is_queued_on_the_current_stream(device, name):
    _, call = build(name, device)
    x = inputs(20, device)
    expected, late = call(x), torch.zeros_like(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        results = call(late.copy_(x))
    torch.cuda.synchronize()
    assert same(results, expected)


def test_a_captured_graph_replays_on_new_input(device, name, batch):
    _, call = build(name, device)
    first, second = inputs(2 * batch, device).split(batch)
    graph, slot = torch.cuda.CUDAGraph(), first.clone()
    with torch.cuda.graph(graph):
        results = call(slot)
    for x in (second, first):
        slot.copy_(x)
        graph.replay()
        assert same(results, call(x))


@pytest.mark.parametrize("kernels", ["cuda", "fallback", "reference"])
def test_the_allocator_is_told_once_of_each_stream_that_reads_the_packed_tensors(device, name, kernels, monkeypatch):
    monkeypatch.setenv("TRAJKERN_BACKEND", kernels)
    op, call = build(name, device)
    x, stream, recorded = inputs(2, device), torch.cuda.Stream(), []
    call(x)
    torch.cuda.synchronize()
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, on: recorded.append((tensor.data_ptr(), on)))
    with torch.cuda.stream(stream):
        call(x)
        first = list(recorded)
        call(x)
    torch.cuda.synchronize()
    assert recorded == first
    assert {on for _, on in recorded} == {stream}
    assert {address for address, _ in recorded} >= {tensor.data_ptr() for tensor in tensors_of(op._kernel(device))}


def tensors_of(kernel):
    """Every CUDA tensor that a kernel keeps, found without the help of its own list."""
    found, seen, left = [], set(), [kernel]
    while left:
        if id(value := left.pop()) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, torch.Tensor):
            found += [value] if value.is_cuda else []
        elif isinstance(value, types.FunctionType):
            left += [cell.cell_contents for cell in value.__closure__ or ()]
        elif isinstance(value, list | tuple):
            left += value
        elif type(value).__module__.startswith("trajkern"):
            left += getattr(value, "__dict__", {}).values()
    assert found
    return found


def test_an_op_follows_its_input_and_moves(device, name, monkeypatch):
    monkeypatch.delenv("TRAJKERN_BACKEND")
    op, call = build(name, torch.device("cpu"))
    on_cpu, on_gpu = call(inputs(9, "cpu")), call(inputs(9, device))
    assert all(result.device == device for result in on_gpu)
    torch.testing.assert_close(on_gpu, on_cpu, rtol=1e-4, atol=0, check_device=False)
    assert op.to(device).device == device
    assert same(call(inputs(9, device)), on_gpu)
