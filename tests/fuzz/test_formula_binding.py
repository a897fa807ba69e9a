"""The raw kernel of formulas, which must refuse or survive any program."""

from contextlib import suppress

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from trajkern.ops import _cpu
from trajkern.ops.formula.trace import trace

VALUES = [0, -1, 0.5, 2, 1e38, 1e-45, np.nan, np.inf, -np.inf]


@given(data=st.data(), batch=st.integers(0, 3), width=st.integers(2, 40), seed=st.integers(0, 99))
def test_a_changed_program(data, batch, width, seed):
    random, table = np.random.default_rng(seed), torch.ones(3, width)
    x = torch.from_numpy(random.choice(VALUES, (batch, width))).float()

    def formula(x):
        rank = torch.searchsorted(torch.arange(5.0), x[:, 1], right=True)
        top = (x * table.index_select(0, x[:, 0])).topk(width - 1, sorted=False).values
        return torch.stack([top.logsumexp(1), x.sqrt().sum(1)], 1), rank, x[:, 0] <= 0

    program = trace(formula, [x], x.device)
    outputs = [torch.empty(batch, *shape, dtype=dtype) for shape, dtype in program.outputs]
    arrays, code = tuple(tensor.numpy() for tensor in (x, *outputs, *program.tables)), program.code.numpy()
    _cpu.run_formula(code, program.constants.numpy(), program.scratch_size, arrays, batch, 2)
    assert torch.equal(outputs[2], x[:, 0] <= 0)
    numbers = st.integers(-3, 25) | st.integers(-(2**31), 2**31 - 1)
    for _ in range(20):
        changed = code.copy()
        changed.flat[data.draw(st.integers(0, code.size - 1))] = data.draw(numbers)
        with suppress(ValueError):
            _cpu.run_formula(changed, program.constants.numpy(), program.scratch_size, arrays, batch, 2)
