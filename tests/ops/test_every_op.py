import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from calls import NAMES, build, inputs, same

pytestmark = pytest.mark.parametrize("name", NAMES)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_dtypes(device, name, dtype):
    _, call = build(name, device)
    x = inputs(3, device).to(dtype)
    torch.testing.assert_close(call(x), call(x.float()), rtol=2e-5, atol=0)


def test_strided_misaligned_and_tracked_inputs(device, name):
    _, call = build(name, device)
    x = inputs(3, device)
    misaligned = torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x)
    assert same(call(x.T.contiguous().T), call(x))
    assert same(call(x.clone().requires_grad_()), call(x))
    torch.testing.assert_close(call(misaligned), call(x), rtol=2e-6, atol=0)


@pytest.mark.only("reference", "cpu")
def test_numpy_inputs(device, name):
    _, call = build(name, device)
    x = inputs(3, device)
    frozen = x.numpy().copy()
    frozen.flags.writeable = False
    for array in (x.numpy(), frozen, x.numpy().astype(">f4"), x.flip(0).numpy()[::-1]):
        assert same(call(array), call(x))


def test_an_empty_batch_gives_empty_results(device, name):
    _, call = build(name, device)
    for empty, full in zip(call(inputs(0, device)), call(inputs(1, device)), strict=True):
        assert (empty.shape, empty.dtype, empty.device) == ((0, *full.shape[1:]), full.dtype, device)


def test_tf32_autocast_and_the_default_dtype_change_nothing(device, name):
    expected = build(name, device)[1](inputs(3, device))
    x = inputs(3, device)
    op, call = build(name, device)
    torch.set_float32_matmul_precision("medium")
    torch.set_default_dtype(torch.float64)
    try:
        with torch.autocast(device.type, torch.bfloat16):
            op._kernels.clear()
            assert same(call(x), expected)
    finally:
        torch.set_default_dtype(torch.float32)
        torch.set_float32_matmul_precision("highest")


def test_copies_answer_alike(device, name):
    op, call = build(name, device)
    x = inputs(3, device)
    expected = call(x)
    for twin in (type(op).from_state_dict(op.state_dict()), copy.deepcopy(op), pickle.loads(pickle.dumps(op))):
        op.__dict__ = twin.__dict__
        assert same(call(x), expected)


@pytest.mark.only("cpu")
def test_a_score_depends_on_neither_the_batch_nor_the_threads(device, name, threads):
    x = inputs(1024, device)
    threads(1)
    together = build(name, device, rows=20_000)[1](x)
    for count in (1, 2, 3):
        threads(count)
        _, call = build(name, device, rows=20_000)
        assert same(call(x), together)
        for part in (slice(0, 1), slice(517, 518), slice(1000, 1007)):
            assert same(call(x[part]), [result[part] for result in together])


@pytest.mark.large
def test_calls_from_several_threads(device, name):
    _, call = build(name, device)
    batches = inputs(16 * 40, device).split(40)
    with ThreadPoolExecutor(4) as pool:
        assert all(map(same, pool.map(call, batches), list(map(call, batches))))


@pytest.mark.only("cpu")
def test_sending_an_op_to_another_process_leaves_it_whole(device, name):
    op, call = build(name, device)
    expected, addresses = call(inputs(3, device)), [tensor.data_ptr() for tensor in op.state_dict().values()]
    for sent in (op, op.state_dict()):
        ForkingPickler.loads(ForkingPickler.dumps(sent))
    assert [tensor.data_ptr() for tensor in op.state_dict().values()] == addresses
    assert same(call(inputs(3, device)), expected)
