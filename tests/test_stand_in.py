"""The stand-in refuses and counts what it should. The tests that use only torch also run on a GPU, which checks it."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import stand_in
import torch

from trajkern.ops import KnnBank

pytestmark = pytest.mark.gpu
only_stand_in = pytest.mark.skipif(not stand_in.is_installed(), reason="a real GPU does not keep these records")

GPU = torch.device("cuda", 0)
MIXED = {
    "add": lambda there, here: there + here,
    "in place": lambda there, here: here.add_(there),
    "matmul": lambda there, here: there @ here,
    "cat": lambda there, here: torch.cat([there, here]),
    "layer": lambda there, here: torch.nn.Linear(3, 3)(there),
    "index": lambda there, here: here[there.long()],
}
WAITING = {
    "item": lambda x: x.sum().item(),
    "if": lambda x: bool(x[0]),
    "tolist": lambda x: x.tolist(),
    "to the host": lambda x: x.cpu(),
    "from the host": lambda x: torch.tensor([1.0, 2.0], device=x.device),
    "mask": lambda x: x[x > 0],
    "nonzero": lambda x: x.nonzero(),
    "list of indices": lambda x: x[[0, 2]],
}


@pytest.fixture
def x():
    return torch.arange(3.0, device=GPU)


@pytest.fixture
def _waits_are_errors(x):
    torch.cuda.set_sync_debug_mode("error")
    yield
    torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("name", MIXED)
def test_host_and_device_tensors_do_not_mix(x, name):
    with pytest.raises(RuntimeError, match="device"):
        MIXED[name](x, torch.arange(3.0))


def test_a_host_number_mixes_and_numpy_is_refused(x):
    assert (x * torch.tensor(2.0)).device == GPU
    with pytest.raises(TypeError, match="cuda:0 device type tensor to numpy"):
        x.numpy()


def test_views_gradients_and_other_threads_stay_on_the_device(x):
    layer = torch.nn.Linear(3, 2).to(GPU)
    layer(x).sum().backward()
    with ThreadPoolExecutor(1) as pool:
        in_thread = pool.submit(lambda: (x + 1).device).result()
    assert {x[1:].device, layer.weight.grad.device, in_thread} == {GPU}


def test_a_copy_to_the_host_has_its_own_memory(x):
    x.cpu().zero_()
    assert x.tolist() == [0, 1, 2]


@pytest.mark.usefixtures("_waits_are_errors")
@pytest.mark.parametrize("name", WAITING)
def test_sync_debug_mode_refuses_a_wait(x, name):
    assert x.where(x > 0, 1).sort().values.device == GPU
    with pytest.raises(RuntimeError, match="synchroniz"):
        WAITING[name](x)


def test_a_graph_replays_the_operators_without_the_python(x):
    graph, factors = torch.cuda.CUDAGraph(), [2]
    with torch.cuda.graph(graph):
        y = x * factors[0] + 1
    factors[0] = 5
    x.fill_(10)
    graph.replay()
    assert y.tolist() == [21, 21, 21]


@only_stand_in
def test_a_wait_cannot_be_captured(x):
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="stream is capturing"):
        x.sum().item()


@only_stand_in
def test_the_two_devices_do_not_mix(x):
    with torch.cuda.device(1):
        other = x.to("cuda")
    assert other.device == torch.device("cuda", 1)
    with pytest.raises(RuntimeError, match="cuda:0 and cuda:1"):
        x + other


@only_stand_in
@pytest.mark.parametrize("name", WAITING)
def test_each_wait_is_counted_once(x, name):
    with stand_in.host_waits() as waits:
        WAITING[name](x.relu() + torch.ones(3).to(GPU, non_blocking=True))
        WAITING[name](torch.arange(3.0))
    assert len(waits) == 1, waits


@only_stand_in
def test_streams_are_recorded_for_launches_and_tensors():
    rows, stream = torch.eye(4, device=GPU), torch.cuda.Stream()
    bank = KnnBank(rows)
    with stand_in.launches() as launches, torch.cuda.stream(stream):
        bank.topk(rows[:1], 1)
    assert {launch.stream for launch in launches} == {stream}

    values = torch.ones(3, device=GPU)
    assert not stand_in.recorded_streams(values)
    values[1:].record_stream(stream)
    assert stand_in.recorded_streams(values) == {stream}


@only_stand_in
def test_a_launch_is_refused_host_memory_and_the_wrong_stream(monkeypatch):
    from trajkern.ops import cuda
    from trajkern.ops.knn import cuda as knn_cuda

    rows = torch.eye(4, device=GPU)
    kernel = knn_cuda.CudaKnn(rows)
    with pytest.raises(RuntimeError, match="got memory on cpu and cuda:0"):
        kernel(torch.eye(4), 1, True)
    monkeypatch.setattr(cuda, "current_stream", lambda index: 0)
    with torch.cuda.stream(torch.cuda.Stream()), pytest.raises(RuntimeError, match="not launched on the current"):
        kernel(rows, 1, True)
