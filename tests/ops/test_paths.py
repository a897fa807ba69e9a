import copy
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracles import draw

from trajkern.ops.paths import MeanOver, PathProjector, StateBuffer

pytestmark = pytest.mark.only("reference", "cpu")

LAYOUTS = {
    "channels first": lambda x: (x, (2, 3)),
    "channels last in memory": lambda x: (x.contiguous(memory_format=torch.channels_last), (2, 3)),
    "channels last": lambda x: (x.permute(0, 2, 3, 1).contiguous(), (1, 2)),
    "tokens": lambda x: (x.flatten(2).mT.contiguous(), (1,)),
    "tokens before the batch": lambda x: (x.flatten(2).permute(2, 0, 1).contiguous(), (0,)),
    "strided": lambda x: (x[:, :, ::2], (2, 3)),
    "bfloat16": lambda x: (x.bfloat16(), (2, 3)),
}


@given(shape=st.tuples(st.integers(0, 3), st.integers(1, 70), st.integers(1, 60), st.integers(1, 30)))
def test_the_mean_in_any_layout(device, shape):
    for arrange in LAYOUTS.values():
        x, axes = arrange(3 + draw(*shape))
        torch.testing.assert_close(MeanOver(axes)(x), x.double().mean(axes).float(), rtol=2e-6, atol=1e-6)
        buffer = StateBuffer(shape[0], [3, shape[1], 2], x.device)
        buffer.tensor.zero_()
        assert MeanOver(axes).into(x, buffer, 1) is buffer.states[1]
        assert torch.equal(buffer.tensor, torch.nn.functional.pad(MeanOver(axes)(x), (3, 2)))
        assert torch.equal(MeanOver(axes).into(x, StateBuffer(4, [shape[1]], x.device), 0), buffer.states[1])


@pytest.mark.only("cpu")
@pytest.mark.parametrize(("step", "first", "width"), [(1, -1, 4), (1, 5, 4), (1, 0, 9), (2, 0, 4)])
def test_means_that_would_leave_the_buffer_are_refused(device, step, first, width):
    buffer = torch.zeros(2, 8)
    with pytest.raises(ValueError, match=r"do not fit|layout"):
        MeanOver((2, 3)).native_into(draw(2, 4, 3, 3).numpy(), buffer.numpy()[:, ::step], first, width, 1)
    assert not buffer.any()


def exact_path(states, matrices, unit_states):
    by_width = {len(matrix): matrix.double() for matrix in matrices}
    states = [torch.nn.functional.normalize(x.double(), eps=1e-300) if unit_states else x.double() for x in states]
    return torch.stack([state @ by_width[state.shape[1]] for state in states], 1).float()


@given(batch=st.integers(0, 90), width=st.integers(1, 70), columns=st.integers(1, 70), unit_states=st.booleans())
def test_a_projected_path(device, batch, width, columns, unit_states):
    states = [draw(batch, size, seed=seed) for seed, size in enumerate([width, width, 2 * width, 300, 300, 300])]
    matrices = [draw(size, columns) / size**0.5 for size in (width, 2 * width, 300)]
    path = PathProjector()(states, matrices, unit_states=unit_states)
    torch.testing.assert_close(path, exact_path(states, matrices, unit_states), rtol=0, atol=2e-5)


def test_unit_states_of_any_length(device):
    lengths = torch.tensor([0, 1e-30, 1, 1e30, math.nan])[:, None]
    states, matrices = [lengths * draw(5, 40), lengths * draw(5, 9)], [draw(40, 8), draw(9, 8)]
    path = PathProjector()(states, matrices, unit_states=True)
    torch.testing.assert_close(path, exact_path(states, matrices, True), rtol=0, atol=1e-5, equal_nan=True)


@pytest.mark.only("cpu")
def test_neither_the_batch_nor_the_threads_matter(device, threads):
    maps, matrices = draw(200, 64, 9, 9), [draw(64, 50), draw(81, 50)]

    def path(x, projector):
        return projector([MeanOver((2, 3))(x), MeanOver((1,))(x.flatten(2))], matrices, unit_states=True)

    threads(1)
    together = path(maps, projector := PathProjector())
    threads(3)
    assert torch.equal(path(maps, copy.deepcopy(projector)), together)
    assert torch.equal(path(maps[117:118], projector), together[117:118])
