"""Units that are dead, but not exactly 0, change no Mahalanobis score."""

import pytest
import torch
from torch.nn.functional import silu

from trajkern import Activations, create_detector

DEAD = {
    "silu": lambda z: silu(4 * z - 45),
    "decayed weights": lambda z: 1e-20 * z.relu(),
    "rounding": lambda z: (z + 0.1) - z - 0.1,
}


def activations(seed, dead):
    z, labels = torch.randn(600, 64, generator=torch.Generator().manual_seed(seed)), torch.arange(600) % 3
    return Activations(torch.cat([z[:, :56] + labels[:, None], dead(z[:, 56:])], 1), labels=labels)


@pytest.mark.parametrize("kind", DEAD)
@pytest.mark.parametrize("name", ["mds", "mdspp", "rmds"])
def test_dead_units_count_as_zeros_do(name, kind):
    def scores(dead):
        with pytest.warns(UserWarning, match="rank 56 in 64 dimensions"):
            return create_detector(name).fit(activations(0, dead)).score(activations(1, dead))

    torch.testing.assert_close(scores(DEAD[kind]), scores(torch.zeros_like), rtol=1e-3, atol=1e-3)
